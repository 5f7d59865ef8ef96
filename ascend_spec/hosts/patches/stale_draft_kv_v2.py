"""Keeps later draft steps from attending, after a rejection, to what a block's last owner left.

GQA and MLA take their lengths from CPU memory, where they still count the rejected tokens. Where a
seed depends on the drafts, the right lengths are waited for. Elsewhere the steps write behind the
rejected tokens, so that all they attend to is the request's own. The first pass, too, leaves an
earlier step's id and position in the place of each rejected token.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator
from vllm_ascend.device.device_config import is_310p
from vllm_ascend.worker.v2.input_batch import AscendInputBatch

from ascend_spec.hosts.patching import Stock, override, set_existing_attrs
from ascend_spec.hosts.worker.state import WorkerWrapper


class OwnDraftKv(WorkerWrapper):
    HOST = AutoRegressiveSpeculator

    def fits(self) -> bool:
        """Leaves out 310P and context parallelism, which lay out the cache in their own ways."""
        return not (is_310p() or self.host.dcp_size > 1)

    def attach(self) -> None:
        # How far behind its position each request writes. A captured drafter reads this buffer.
        self._shifts = torch.zeros_like(self.host.input_buffers.positions)
        super().attach()

    @override
    def propose(self, stock: Stock, input_batch: AscendInputBatch, *args: Any, **kw: Any) -> Tensor:
        count = input_batch.num_tokens
        if input_batch.num_draft_tokens:  # The host overwrites all but the rejected.
            self.host.input_buffers.input_ids[:count] = input_batch.input_ids[:count]
            self.host.input_buffers.positions[:count] = input_batch.positions[:count]
        return stock(input_batch, *args, **kw)

    @override
    def _run_multi_step_decode(
        self,
        stock: Stock,
        input_batch: AscendInputBatch,
        num_rejected: Tensor,
        num_reqs: int,
        skip_attn: bool,
        dp_sync_state: Any,
        seq_lens_cpu_upper_bound: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        def run(rejected: Tensor, bounds: Tensor) -> None:
            stock(
                input_batch, rejected, num_reqs, skip_attn, dp_sync_state, bounds, *args, **kwargs
            )

        self._shifts.zero_()
        if skip_attn or not input_batch.num_draft_tokens or self._reads_lengths_on_device():
            return run(num_rejected, seq_lens_cpu_upper_bound)
        if not self.state.drafts_shape_a_seeded_text:
            self._shifts[:num_reqs] = num_rejected[:num_reqs]
            return run(torch.zeros_like(num_rejected), seq_lens_cpu_upper_bound)
        rejected, lengths = num_rejected[:num_reqs].cpu(), input_batch.seq_lens_np[:num_reqs]
        lengths -= rejected.numpy()
        try:
            return run(num_rejected, seq_lens_cpu_upper_bound[:num_reqs] - rejected)
        finally:
            lengths += rejected.numpy()

    @override
    def _multi_step_decode(
        self, stock: Stock, num_reqs: int, skip_attn: bool, *args: Any, **kwargs: Any
    ) -> None:
        if skip_attn:  # A profiling run, before there is a cache.
            return stock(num_reqs, skip_attn, *args, **kwargs)
        tables, last = self.host.block_tables, self.host.max_model_len - 1
        slots_of = tables.compute_slot_mappings

        def shifted(requests: Tensor, starts: Tensor, positions: Tensor, *rest: Any) -> Tensor:
            behind = (positions + self._shifts[: len(positions)]).clamp_(max=last)
            return slots_of(requests, starts, behind, *rest)

        set_existing_attrs(tables, compute_slot_mappings=shifted)
        try:
            return stock(num_reqs, skip_attn, *args, **kwargs)
        finally:
            set_existing_attrs(tables, compute_slot_mappings=slots_of)

    def _reads_lengths_on_device(self) -> bool:
        speculator = self.host
        builders = (
            group.get_metadata_builder() for kind in speculator.attn_groups for group in kind
        )
        return (
            speculator.supports_decode_metadata_update
            or getattr(speculator, "attn_architecture", "GQA") not in ("GQA", "MLA")
            or any(getattr(builder, "flashmla_state", None) for builder in builders)
        )
