"""Lays out the kernels' arguments and launches them. No other device work happens here."""

from typing import Any

import torch
import triton
from torch import Tensor

from ascend_spec.ops.interface import Batch, DraftDistributions, VerifyResult
from ascend_spec.ops.noise import TILE
from ascend_spec.ops.triton_backend import common
from ascend_spec.ops.triton_backend.filter import filter_kernel
from ascend_spec.ops.triton_backend.finish import finish_kernel
from ascend_spec.ops.triton_backend.pick import pick_kernel
from ascend_spec.ops.triton_backend.recovery import recovered_tokens_kernel, residual_kernel
from ascend_spec.ops.triton_backend.scan import scan_kernel

# A row's tiles are one vector. At twice this width the filter overflows a 910B core's buffer.
_TILES = 2048
MAX_VOCAB = _TILES * TILE

_SPARE_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}
_PROGRAMS_PER_SM = 8


class TritonBackend:
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        self._programs = _parallel_programs(device)

    def summarise(self, logits: Tensor, batch: Batch) -> Tensor:
        size, width, vocab = logits.shape
        args = _arguments(logits.reshape(-1, vocab), width, batch)
        self._write_records(args)
        return args["records"].view(size, width, -1)[..., :3]

    def sample_draft(
        self, logits: Tensor, batch: Batch, step: int | Tensor
    ) -> tuple[Tensor, Tensor]:
        args = _arguments(logits, 1, batch)
        args.update(shared_step=step, flags=args["flags"] | common.DRAFTING.value)
        if isinstance(step, Tensor):
            args.update(steps=step.long().expand(len(batch)).contiguous(), shared_step=-1)
        self._write_records(args)
        return self._finish(args).token_ids[:, 0], args["records"][:, :3]

    def verify(
        self,
        logits: Tensor,
        cu_num_logits: Tensor | None,
        draft_token_ids: Tensor,
        batch: Batch,
        q: DraftDistributions | None,
    ) -> VerifyResult:
        size, max_drafts = draft_token_ids.shape
        args = _arguments(logits, max_drafts + 1, batch)
        if cu_num_logits is not None:
            args["bounds"] = cu_num_logits.long().contiguous()
            args["flags"] |= common.RAGGED.value
        if max_drafts:
            if draft_token_ids.dtype != torch.int32:
                draft_token_ids = draft_token_ids.clamp(-1, MAX_VOCAB).int()
            args.update(drafts=draft_token_ids.contiguous(), max_drafts=max_drafts)

        spans = size * args["width"] * args["spans"]
        if batch.hints.all_greedy:
            self._launch(scan_kernel, spans, args)
        elif q is None or not max_drafts or batch.method == "coupled":
            self._write_records(args)
        else:
            args.update(
                q_logits=q.logits.contiguous(),
                q_summaries=q.summaries.contiguous(),
                q_slots=q.slots.long().contiguous(),
                q_depth=q.logits.shape[1],
                flags=args["flags"] | common.HAS_Q.value,
            )
            self._write_records(args)
            self._launch(residual_kernel, spans, args)
            self._launch(recovered_tokens_kernel, size, args)
        return self._finish(args)

    def _write_records(self, args: dict[str, Any]) -> None:
        rows = args["size"] * args["width"]
        self._launch(scan_kernel, rows * args["spans"], args)
        if args["flags"] & common.FILTERED.value:
            self._launch(filter_kernel, rows, args)
        self._launch(pick_kernel, rows, args)

    def _finish(self, args: dict[str, Any]) -> VerifyResult:
        size, empty = args["size"], args["seeds"].new_empty
        failed = empty(size, dtype=torch.bool)
        outputs = {
            "token_ids": empty(size, args["width"]),
            "num_accepted": empty(size),
            "failed": failed.view(torch.int8),
            "faults": empty(size, dtype=torch.int32),
        }
        self._launch(finish_kernel, size, args | outputs)
        return VerifyResult(
            outputs["token_ids"], outputs["num_accepted"], failed, outputs["faults"]
        )

    def _launch(self, kernel: Any, items: int, args: dict[str, Any]) -> None:
        kernel[(min(items, self._programs),)](*(args[name] for name in kernel.arg_names))


def _arguments(logits: Tensor, width: int, batch: Batch) -> dict[str, Any]:
    """By the kernels' parameter names. An unused pointer gets any tensor of its dtype."""
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    num_rows, vocab = logits.shape
    if vocab > MAX_VOCAB:
        raise ValueError(f"the Triton back end takes {MAX_VOCAB:,} tokens at most, got {vocab:,}")
    spans = triton.cdiv(vocab, common.SPAN.value)
    num_tiles = spans * common.SPAN_TILES.value
    temperatures, seeds = batch.temperature.contiguous(), batch.seeds.contiguous()
    tile_peaks, tile_masses = logits.new_empty(2, num_rows, num_tiles, dtype=torch.float32)
    records = logits.new_empty(num_rows, common.RECORD.value, dtype=torch.float32)
    flags = {
        common.ALL_GREEDY.value: batch.hints.all_greedy,
        common.HAS_TOP_K.value: batch.top_k is not None,
        common.HAS_TOP_P.value: batch.top_p is not None,
        common.HAS_MIN_P.value: batch.min_p is not None,
        common.BLOCK.value: batch.method == "block",
        common.COUPLED.value: batch.method == "coupled",
    }
    return {
        "logits": logits,
        "row_stride": logits.stride(0),
        "vocab": vocab,
        "num_rows": num_rows,
        "size": len(batch),
        "width": width,
        "bounds": seeds,
        "temperatures": temperatures,
        "seeds": seeds,
        "positions": batch.positions.contiguous(),
        "top_ks": seeds if batch.top_k is None else batch.top_k.long().contiguous(),
        "top_ps": temperatures if batch.top_p is None else batch.top_p.contiguous(),
        "min_ps": temperatures if batch.min_p is None else batch.min_p.contiguous(),
        "max_top_k": 0 if batch.top_k is None else batch.hints.max_top_k or 0,
        "drafts": records.view(torch.int32),
        "max_drafts": 0,
        "q_logits": logits,
        "q_summaries": records,
        "q_slots": seeds,
        "q_depth": 0,
        "tile_peaks": tile_peaks,
        "tile_masses": tile_masses,
        "spans": spans,
        "num_tiles": num_tiles,
        "records": records,
        "steps": seeds,
        "shared_step": 0,
        "flags": sum(flag for flag, is_set in flags.items() if is_set),
        "TILES": _TILES,
        "SPARE_BITS": _SPARE_BITS[logits.dtype],
    }


def _parallel_programs(device: torch.device) -> int:
    if device.type == "npu":
        index = torch.get_device_module(device).current_device()
        properties = triton.runtime.driver.active.utils.get_device_properties(index)
        return int(properties["num_vectorcore"])
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count * _PROGRAMS_PER_SM
    return 3  # The interpreter runs them in turn; more than one exercises the striding.
