"""Keeps later draft steps from attending, after a rejection, to what a block's last owner left.

On the stock host their lengths still count the rejected tokens, because attention takes them from
CPU memory. The right lengths are used where they cost no wait, and where a seed depends on the
drafts. Elsewhere the steps write behind the rejected tokens, so all they see is the request's own.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm_ascend.attention.utils import AscendCommonAttentionMetadata
from vllm_ascend.spec_decode.llm_base_proposer import AscendSpecDecodeBaseProposer

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import Stock, override, set_existing_attrs
from ascend_spec.hosts.planning.common import uses_context_parallelism
from ascend_spec.hosts.worker.state import WorkerWrapper
from ascend_spec.ops.torch_backend.forms import quotient, store

_NO_SLOT = -1
_DEVICE_IS_RIGHT = traits.DISCOUNTS_REJECTED_TOKENS_ON_DEVICE.holds()


class OwnDraftKv(WorkerWrapper):
    HOST = AscendSpecDecodeBaseProposer
    _rejected: tuple[Tensor, Tensor | None] | None = None  # On the device, and in CPU memory.
    _later_slots: Tensor | None = None  # [B, K - 1]

    @override
    def _propose(self, stock: Stock, *args: Any, **kwargs: Any) -> Tensor:
        try:
            return stock(*args, **kwargs)
        finally:
            self._rejected = self._later_slots = None

    @override
    def set_inputs_first_pass(
        self, stock: Stock, *, num_rejected_tokens_gpu: Tensor | None, **kw: Any
    ) -> Any:
        rejected, runner = num_rejected_tokens_gpu, self.host.runner
        inputs = stock(num_rejected_tokens_gpu=rejected, **kw)
        has_later_steps = self.host.num_speculative_tokens > 1 and not self.host.parallel_drafting
        if rejected is None or not has_later_steps or self._has_a_layout_of_its_own():
            return inputs
        num_reqs = runner.input_batch.num_reqs
        rejected = rejected[:num_reqs]
        if not runner._needs_seq_lens_cpu_sync:
            self._rejected = rejected, None
        elif not runner.use_async_scheduling:  # The runner has read this step's tokens.
            known = torch.from_numpy(runner.input_batch.num_tokens_no_spec[:num_reqs])
            on_cpu = (runner.optimistic_seq_lens_cpu[:num_reqs] + 1 - known).clamp(min=0)
            self._rejected = rejected, on_cpu
        elif self.state.drafts_shape_a_seeded_text:
            self._rejected = rejected, rejected.cpu()
        else:
            self._write_behind_the_rejected(inputs[2], num_reqs)
        return inputs

    @override
    def attn_update_stack_num_spec_norm(
        self, stock: Stock, draft_index: int, *args: Any, **kwargs: Any
    ) -> Any:
        if (rejected := self._rejected) is not None:
            # Each step starts from the lengths of the one before, whose place here varies.
            args = tuple(
                _shortened(arg, *rejected)
                if isinstance(arg, AscendCommonAttentionMetadata)
                else arg
                for arg in args
            )
            self._rejected = None
        metadata = stock(draft_index, *args, **kwargs)
        if (slots := self._later_slots) is not None:
            self.host.slot_mapping_group[draft_index][: len(slots)] = slots[:, draft_index - 1]
        return metadata

    def _has_a_layout_of_its_own(self) -> bool:
        config = self.host.vllm_config
        has_window = config.additional_config.get("draft_window_size") is not None
        return bool(has_window or self.host.use_compress or uses_context_parallelism(config))

    def _write_behind_the_rejected(self, batch: AscendCommonAttentionMetadata, reqs: int) -> None:
        host, lengths = self.host, batch.seq_lens[:reqs, None]
        steps = host.arange[: host.num_speculative_tokens - 1]
        self._later_slots = self._slots_of(batch, lengths + steps)
        if host.needs_extra_input_slots:  # A draft model's first pass skips the rejected tokens.
            starts = batch.query_start_loc[: reqs + 1, None]
            back = host.arange[1 : host.runner.num_spec_tokens + 1].minimum(starts.diff(dim=0))
            slots = self._slots_of(batch, lengths - back).to(batch.slot_mapping.dtype)
            store(batch.slot_mapping, starts[1:] - back, slots)

    def _slots_of(self, batch: AscendCommonAttentionMetadata, positions: Tensor) -> Tensor:
        block_size = self.host.kernel_block_size if self.host.has_gdn else self.host.block_size
        inside = positions.int().clamp(max=self.host.max_model_len - 1)
        blocks = batch.block_table_tensor.gather(1, quotient(inside, block_size, torch.int64))
        slots = blocks * block_size + inside % block_size  # In int32, like the table.
        return slots.masked_fill_(inside < positions, _NO_SLOT)


def _shortened(
    batch: AscendCommonAttentionMetadata, on_device: Tensor, on_cpu: Tensor | None
) -> AscendCommonAttentionMetadata:
    def less(lengths: Tensor | None, rejected: Tensor | None) -> Tensor | None:
        if lengths is None or rejected is None:
            return lengths
        return lengths - pad(rejected.to(lengths.dtype), (0, len(lengths) - len(rejected)))

    shortened: AscendCommonAttentionMetadata = copy.copy(batch)
    set_existing_attrs(
        shortened,
        seq_lens=batch.seq_lens if _DEVICE_IS_RIGHT else less(batch.seq_lens, on_device),
        seq_lens_cpu=less(batch.seq_lens_cpu, on_cpu),
        _seq_lens_cpu=less(batch._seq_lens_cpu, on_cpu),
    )
    return shortened
