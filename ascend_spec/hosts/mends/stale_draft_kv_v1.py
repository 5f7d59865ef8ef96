"""After a rejection, later draft steps attend to what a block's last owner left in it.

Their lengths still count the rejected tokens, because attention takes them from host memory. The
right lengths are used where they cost no wait, and where a seed depends on the drafts. Elsewhere
the steps write behind the rejected tokens, so that all they attend to is the request's own.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm_ascend.attention.utils import AscendCommonAttentionMetadata

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import Mixin, override, write
from ascend_spec.hosts.plan import uses_context_parallelism

_NO_SLOT = -1
_DEVICE_IS_RIGHT = traits.DISCOUNTS_REJECTED_TOKENS_ON_DEVICE.holds()


class OwnDraftKv(Mixin):
    HOST = "vllm_ascend.spec_decode.llm_base_proposer:AscendSpecDecodeBaseProposer"
    _rejected: tuple[Tensor, Tensor | None] | None = None  # On the device, and in host memory.
    _later_slots: Tensor | None = None  # [B, K - 1]

    def drafts_shape_a_seeded_text(self) -> bool:
        raise NotImplementedError

    @override
    def _propose(self, *args: Any, **kwargs: Any) -> Tensor:
        try:
            return super()._propose(*args, **kwargs)
        finally:
            self._rejected = self._later_slots = None

    @override
    def set_inputs_first_pass(self, *, num_rejected_tokens_gpu: Tensor | None, **kw: Any) -> Any:
        rejected, runner = num_rejected_tokens_gpu, self.runner
        inputs = super().set_inputs_first_pass(num_rejected_tokens_gpu=rejected, **kw)
        has_later_steps = self.num_speculative_tokens > 1 and not self.parallel_drafting
        if rejected is None or not has_later_steps or self._has_a_layout_of_its_own():
            return inputs
        size = runner.input_batch.num_reqs
        rejected = rejected[:size]
        if not runner._needs_seq_lens_cpu_sync:
            self._rejected = rejected, None
        elif not runner.use_async_scheduling:  # The runner has read this step's tokens.
            known = torch.from_numpy(runner.input_batch.num_tokens_no_spec[:size])
            self._rejected = rejected, (runner.optimistic_seq_lens_cpu[:size] + 1 - known).relu()
        elif self.drafts_shape_a_seeded_text():
            self._rejected = rejected, rejected.cpu()
        else:
            self._write_behind_the_rejected(inputs[2], size)
        return inputs

    @override
    def attn_update_stack_num_spec_norm(self, draft_index: int, *args: Any, **kwargs: Any) -> Any:
        if (rejected := self._rejected) is not None:
            # Each step starts from the lengths of the one before, whose place here varies.
            args = tuple(
                _shortened(arg, *rejected)
                if isinstance(arg, AscendCommonAttentionMetadata)
                else arg
                for arg in args
            )
            self._rejected = None
        metadata = super().attn_update_stack_num_spec_norm(draft_index, *args, **kwargs)
        if (slots := self._later_slots) is not None:
            self.slot_mapping_group[draft_index][: len(slots)] = slots[:, draft_index - 1]
        return metadata

    def _has_a_layout_of_its_own(self) -> bool:
        has_window = self.vllm_config.additional_config.get("draft_window_size") is not None
        return bool(has_window or self.use_compress or uses_context_parallelism(self.vllm_config))

    def _write_behind_the_rejected(self, batch: AscendCommonAttentionMetadata, size: int) -> None:
        lengths, steps = batch.seq_lens[:size, None], self.arange[: self.num_speculative_tokens - 1]
        self._later_slots = self._slots_of(batch, lengths + steps)
        if self.needs_extra_input_slots:  # A draft model's first pass skips the rejected tokens.
            starts = batch.query_start_loc[: size + 1, None]
            back = self.arange[1 : self.runner.num_spec_tokens + 1].minimum(starts.diff(dim=0))
            slots = self._slots_of(batch, lengths - back).to(batch.slot_mapping.dtype)
            batch.slot_mapping[(starts[1:] - back).long()] = slots

    def _slots_of(self, batch: AscendCommonAttentionMetadata, positions: Tensor) -> Tensor:
        block_size = self.kernel_block_size if self.has_gdn else self.block_size
        inside = positions.long().clamp(max=self.max_model_len - 1)
        blocks = batch.block_table_tensor.gather(1, inside // block_size)
        return (blocks * block_size + inside % block_size).masked_fill_(
            inside < positions, _NO_SLOT
        )


def _shortened(
    batch: AscendCommonAttentionMetadata, on_device: Tensor, on_host: Tensor | None
) -> AscendCommonAttentionMetadata:
    def less(lengths: Tensor | None, rejected: Tensor | None) -> Tensor | None:
        if lengths is None or rejected is None:
            return lengths
        return lengths - pad(rejected.to(lengths.dtype), (0, len(lengths) - len(rejected)))

    shortened: AscendCommonAttentionMetadata = copy.copy(batch)
    write(
        shortened,
        seq_lens=batch.seq_lens if _DEVICE_IS_RIGHT else less(batch.seq_lens, on_device),
        seq_lens_cpu=less(batch.seq_lens_cpu, on_host),
        _seq_lens_cpu=less(batch._seq_lens_cpu, on_host),
    )
    return shortened
