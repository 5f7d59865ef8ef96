"""Lays out the kernels' arguments and launches them."""

import math
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from ascend_spec.ops.interface import Batch, Contexts, DraftDistributions, Edits, VerifyResult
from ascend_spec.ops.native import Job, NativeRows, is_native
from ascend_spec.ops.noise import MAX_DRAFTS, MAX_VOCAB
from ascend_spec.ops.torch_backend.rows import RowParams, RowTable
from ascend_spec.ops.torch_backend.stats import row_stats as torch_row_stats
from ascend_spec.ops.triton_backend import common, lookup, row_stats, search
from ascend_spec.ops.triton_backend.arguments import Args, KernelArgs, LookupArgs, MaskArgs
from ascend_spec.ops.triton_backend.drafting import draft_kernel, draft_scan_kernel
from ascend_spec.ops.triton_backend.edits import mask_kernel
from ascend_spec.ops.triton_backend.filter import WALKED_TOP_K, filter_kernel
from ascend_spec.ops.triton_backend.finish import finish_kernel
from ascend_spec.ops.triton_backend.launcher import Launcher
from ascend_spec.ops.triton_backend.noise import NOISE_CHUNK
from ascend_spec.ops.triton_backend.pick import pick_kernel
from ascend_spec.ops.triton_backend.recovery import recover_kernel, surplus_kernel
from ascend_spec.ops.triton_backend.scan import edited_scan_kernel, scan_kernel
from ascend_spec.ops.triton_backend.score import score_kernel

_SPARE_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}
_PROGRAMS_PER_SM = 8


class TritonBackend:
    """Implements `Backend` with fused Triton kernels."""

    name = "triton"

    def __init__(
        self,
        device: torch.device,
        programs: int | None = None,
        *,
        direct_launch: bool = True,
        native: NativeRows | None = None,
    ) -> None:
        """Shares each kernel's work among `programs`, by default as many as can run at once.

        Without `direct_launch`, Triton's own launcher is used. `native` names the jobs that
        torch's operators do in the kernels' place.
        """
        self._programs = programs or _parallel_programs(device)
        self._launcher, self._native = Launcher(direct_launch), native or {}

    def summarise(self, logits: Tensor, batch: Batch) -> Tensor:
        (num_reqs, rows_per_req, vocab), searches = logits.shape, _searches(batch)
        args = _arguments(logits.reshape(-1, vocab), rows_per_req, batch, searches)
        args.flags &= ~common.COUPLED.value
        args.drafts = torch.full_like(logits[..., 0], -1, dtype=torch.int32).contiguous()
        self._scan(args)
        self._filter(args, searches)
        self._launch(score_kernel, args.num_rows, args)
        return args.row_stats.view(num_reqs, rows_per_req, -1)[..., :3]

    def sample_draft(
        self,
        logits: Tensor,
        batch: Batch,
        step: int | Tensor,
        q: DraftDistributions | None = None,
        *,
        coupled: Tensor | None = None,
        filler: int = -1,
    ) -> Tensor:
        may_skip_filter = batch.hints.may_skip_filter
        searches = 0 if may_skip_filter is True else _searches(batch)
        args = _arguments(logits, 1, batch, searches, coupled, q)
        steps = step if isinstance(step, Tensor) else _steps(logits.device)[step]
        args.steps = steps.long().contiguous()
        if args.steps.numel() == 1:
            args.flags |= common.SHARED_STEP.value
        if isinstance(may_skip_filter, Tensor):
            args.may_skip_filter = may_skip_filter.contiguous()
            args.flags |= common.SOME_MAY_SKIP.value
        elif may_skip_filter:
            args.flags |= common.ALL_MAY_SKIP.value
        args.draws_per_req, args.filler = 1, filler
        args.token_ids = torch.empty_like(args.seeds)
        self._launch(draft_scan_kernel, _scan_items(args), args)
        self._filter(args, searches)
        self._launch(draft_kernel, args.num_reqs, args)
        return args.token_ids

    def verify(
        self,
        logits: Tensor,
        cu_num_logits: Tensor | None,
        draft_token_ids: Tensor,
        batch: Batch,
        q: DraftDistributions | None,
        *,
        edits: Edits | None = None,
        coupled: Tensor | None = None,
        filler: int = -1,
        token_dtype: torch.dtype = torch.int64,
        repeatable: bool = True,
    ) -> VerifyResult:
        num_reqs, max_drafts = draft_token_ids.shape
        job = _job_of(batch, repeatable) if self._native and edits is None else None
        by_torch = job is not None and is_native(self._native, job, len(logits))
        searches = 0 if by_torch else _searches(batch)
        args = _arguments(logits, max_drafts + 1, batch, searches, coupled, q)
        if cu_num_logits is not None:
            args.bounds = cu_num_logits.long().contiguous()
            args.flags |= common.RAGGED.value
        if max_drafts:
            if draft_token_ids.dtype != torch.int32:
                draft_token_ids = draft_token_ids.clamp(-1, MAX_VOCAB).int()
            args.drafts = draft_token_ids.contiguous()
        if edits is not None:
            args.edits = edits.table
            args.flags |= common.EDITED.value
            if edits.copies is not None:
                args.copies = edits.copies
            if edits.histories is not None:
                args.counts, args.prompts = edits.histories.counts, edits.histories.prompts

        if batch.hints.all_greedy:
            if by_torch:
                args.max_logits, args.argmaxes = logits.max(1)
                args.flags |= common.HAS_ARGMAX.value
            else:
                self._scan(args)
            return self._finish(args, filler, token_dtype)

        rows, all_coupled = num_reqs * args.rows_per_req, batch.method == "coupled"
        has_coupled = all_coupled or coupled is not None
        args.draws_per_req = args.rows_per_req if has_coupled else 1
        self._scan(args)
        if by_torch:
            params = RowParams.of(batch, RowTable(logits, cu_num_logits, num_reqs, max_drafts + 1))
            stats = torch_row_stats(logits, params)  # Only its `max_logit` surely shows NaN.
            args.row_stats[:, :3] = stats._replace(finite_max=stats.max_logit).summaries()
        else:
            self._filter(args, searches)
        if has_coupled:
            self._launch(pick_kernel, rows, args)
        if all_coupled:
            return self._finish(args, filler, token_dtype)
        self._launch(score_kernel, rows, args)
        if batch.method == "block" and min(args.q_depth, max_drafts) > 1:
            self._launch(surplus_kernel, _num_pieces(args, common.SPAN), args)
        result = self._finish(args, filler, token_dtype)
        self._launch(recover_kernel, num_reqs, args)
        return result

    def mask(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        (num_masks, words), vocab = allowed.shape, logits.shape[1]
        args = MaskArgs(
            logits=logits,
            row_stride=logits.stride(0),
            vocab=vocab,
            rows=rows.long(),
            num_masks=num_masks,
            allowed=allowed.contiguous(),
            words=words,
        )
        self._launch(mask_kernel, num_masks * math.ceil(vocab / common.SPAN.value), args)

    def look_up(
        self,
        contexts: Contexts,
        slots: Tensor,
        token_ids: Tensor,
        drafts: Tensor,
        num_lookups: int,
        may_replace: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        (num_reqs, num_own), spans = drafts.shape, contexts.ring_size // lookup.SPAN.value
        num_searches = bool(num_lookups) + (may_replace is not None)
        args = LookupArgs(
            tokens=contexts.tokens,
            lengths=contexts.lengths,
            ring_size=contexts.ring_size,
            window=contexts.window,
            slots=slots,
            num_reqs=num_reqs,
            token_ids=token_ids.contiguous(),
            rows_per_req=token_ids.shape[1],
            drafts=drafts if num_own else slots,  # An empty tensor may have no address.
            request_stride=drafts.stride(0),
            draft_stride=drafts.stride(1),
            num_own=num_own if num_searches else 0,
        )
        self._launch(lookup.extend_kernel, num_reqs, args)
        if not num_searches:
            return drafts, None
        args.first_search = (lookup.AFTER_DRAFTS if num_lookups else lookup.BEFORE_DRAFTS).value
        args.num_searches, args.num_lookups = num_searches, num_lookups
        args.scores = contexts.tokens.new_empty(num_reqs, 2, spans)
        args.found = drafts.new_empty(num_reqs, num_own + num_lookups)
        args.replaced = contexts.lengths.new_empty(num_reqs)
        args.may_replace = args.replaced if may_replace is None else may_replace
        self._launch(lookup.match_kernel, spans * num_searches * num_reqs, args)
        self._launch(lookup.copy_kernel, num_reqs, args)
        return args.found, None if may_replace is None else args.replaced

    def _scan(self, args: KernelArgs) -> None:
        self._launch(scan_kernel, _scan_items(args), args)
        if args.flags & common.EDITED.value:
            self._launch(edited_scan_kernel, _num_pieces(args, common.SPAN), args)

    def _filter(self, args: KernelArgs, searches: int) -> None:
        """Finds the thresholds, if there are filters, in at most so many `searches`."""
        if not args.flags & common.FILTERED.value:
            return
        rows, parts = args.num_reqs * args.rows_per_req, search.parts_of(args.vocab)
        passes = search.passes(0 if args.flags & common.EDITED.value else args.SPARE_BITS)
        for done in range(max(searches, 1)):
            args.searches_done, args.searches_left, args.side = done, searches - done, passes % 2
            self._launch(filter_kernel, rows, args)
            for later in reversed(range(passes if searches else 0)):
                args.side, args.max_stride = later % 2, search.MOST_PIVOTS**later
                self._launch(search.search_kernel, rows * parts, args)

    def _finish(self, args: KernelArgs, filler: int, token_dtype: torch.dtype) -> VerifyResult:
        num_reqs, seeds = args.num_reqs, args.seeds
        token_ids = seeds.new_empty(num_reqs, args.rows_per_req, dtype=token_dtype)
        num_accepted, failed = torch.empty_like(seeds), torch.empty_like(seeds, dtype=torch.bool)
        faults = torch.empty_like(seeds, dtype=torch.int32)
        args.token_ids, args.num_accepted, args.faults = token_ids, num_accepted, faults
        args.failed, args.filler = failed.view(torch.int8), filler
        self._launch(finish_kernel, num_reqs, args)
        return VerifyResult(token_ids, num_accepted, failed, faults)

    def _launch(self, kernel: Any, items: int, args: Args) -> None:
        self._launcher(kernel, min(items, self._programs), args)


def _searches(batch: Batch) -> int:
    """Returns how many searches a row may need: one for min-p with top-k, and one for top-p."""
    hints, walked = batch.hints, WALKED_TOP_K.value
    if batch.top_k is not None and (hints.max_top_k or math.inf) <= walked:
        return 0
    deep_top_k = batch.top_k is not None and (hints.top_k_ceiling or math.inf) > walked
    return (deep_top_k or batch.min_p is not None) + (batch.top_p is not None)


def _job_of(batch: Batch, repeatable: bool) -> Job | None:
    """Returns the part of a verification that torch's operators may do."""
    if batch.hints.all_greedy:
        return "argmax"
    if repeatable or (batch.top_k is None and batch.top_p is None):
        return None
    return "deep cut" if _searches(batch) else "small top-k" if batch.hints.max_top_k else None


def _num_pieces(args: KernelArgs, width: Any) -> int:
    """Returns how many pieces all rows have together, if every request has its most rows."""
    return args.num_reqs * args.rows_per_req * math.ceil(args.vocab / width.value)


def _scan_items(args: KernelArgs) -> int:
    noise_chunks = math.ceil(
        (args.vocab / common.TILE.value + common.TILE.value) / NOISE_CHUNK.value
    )
    return _num_pieces(args, common.SCAN_WIDTH) + args.num_reqs * args.draws_per_req * noise_chunks


def _arguments(
    logits: Tensor,
    rows_per_req: int,
    batch: Batch,
    searches: int,
    coupled: Tensor | None = None,
    q: DraftDistributions | None = None,
) -> KernelArgs:
    """Returns the arguments for a call without drafts or edits, and allocates its statistics."""
    row_stride, stride = logits.stride()
    num_rows, vocab = logits.shape
    if stride != 1:
        logits, row_stride = logits.contiguous(), vocab
    temperatures, seeds = batch.temperature.contiguous(), batch.seeds.contiguous()
    stats_stride = _stats_stride(vocab, searches > 0)
    unread_int64, unread_int32, unread_float32 = _placeholders(logits.device)
    args = KernelArgs(
        logits=logits,
        row_stride=row_stride,
        vocab=vocab,
        num_rows=num_rows,
        num_reqs=seeds.shape[0],
        rows_per_req=rows_per_req,
        flags=_RULE_FLAGS[batch.method] | batch.hints.all_greedy * common.ALL_GREEDY.value,
        temperatures=temperatures,
        seeds=seeds,
        positions=batch.positions.contiguous(),
        row_stats=temperatures.new_empty(num_rows, stats_stride),
        stats_stride=stats_stride,
        SPARE_BITS=_SPARE_BITS[logits.dtype],
        # Without their flags, these are loaded for every request and then ignored,
        top_ks=seeds,
        top_ps=temperatures,
        min_ps=temperatures,
        may_skip_filter=seeds,
        coupled=seeds,
        # and these are never loaded.
        bounds=unread_int64,
        drafts=unread_int32,
        edits=unread_float32,
        copies=unread_float32,
        counts=unread_int32,
        prompts=unread_int32,
        q_logits=logits,
        q_summaries=unread_float32,
        q_slots=unread_int64,
        max_logits=logits,
        argmaxes=unread_int64,
    )
    if batch.top_k is not None:
        args.top_ks, args.max_top_k = batch.top_k.long().contiguous(), batch.hints.max_top_k or 0
        args.flags |= common.HAS_TOP_K.value
    if batch.top_p is not None:
        args.top_ps = batch.top_p.contiguous()
        args.flags |= common.HAS_TOP_P.value
    if batch.min_p is not None:
        args.min_ps = batch.min_p.contiguous()
        args.flags |= common.HAS_MIN_P.value
    if coupled is not None:
        args.coupled = coupled.contiguous()
        args.flags |= common.SOME_COUPLED.value
    if searches:
        args.flags |= common.SEARCHED.value
    if q is not None:
        args.q_logits, args.q_depth = q.logits.contiguous(), q.logits.shape[1]
        args.q_summaries, args.q_slots = q.summaries.contiguous(), q.slots.long().contiguous()
    return args


_RULE_FLAGS = {"standard": 0, "block": common.BLOCK.value, "coupled": common.COUPLED.value}


@cache
def _stats_stride(vocab: int, is_searched: bool) -> int:
    of_a_search = is_searched * search.parts_of(vocab) * search.SUMS_PER_PART.value
    return row_stats.stride_for(vocab, of_a_search)


@cache
def _steps(device: torch.device) -> tuple[Tensor, ...]:
    """Returns each draft step as a tensor, so that an int takes no launch and no other binary."""
    return torch.tensor(range(MAX_DRAFTS), device=device).split(1)


@cache
def _placeholders(device: torch.device) -> tuple[Tensor, ...]:
    """Returns an int64, an int32 and an fp32 tensor, to pass for pointers that are not read."""
    dtypes = torch.int64, torch.int32, torch.float32
    return tuple(torch.empty(1, dtype=dtype, device=device) for dtype in dtypes)


def _parallel_programs(device: torch.device) -> int:
    if device.type == "npu":
        index = torch.get_device_module(device).current_device()
        properties = triton.runtime.driver.active.utils.get_device_properties(index)
        return int(properties["num_vectorcore"])
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count * _PROGRAMS_PER_SM
    return 3  # The interpreter runs them in turn; more than one exercises the striding.
