"""One draft length for the data-parallel ranks of a MoE model, whose passes must match.

Their votes ride in the graph modes that the host all-reduces at every step. The result goes back
to the schedulers, which order it a step or two later. Until all do, ranks draft the longest that
any was ordered, and run without full graphs if they verify different lengths.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm_ascend.utils import should_skip_allreduce_across_dp_group
from vllm_ascend.worker import model_runner_v1

from ascend_spec.hosts.patching import override, write
from ascend_spec.hosts.plan import Plan
from ascend_spec.hosts.v1.length_graphs import GraphsByLength
from ascend_spec.options import ConfigError


class SharesItsLength(GraphsByLength):
    def attach(self, plan: Plan) -> None:
        if plan.ranks_share_a_length and should_skip_allreduce_across_dp_group(self.vllm_config):
            raise ConfigError(
                "draft_len_schedule cannot work on a decode node whose data-parallel ranks skip "
                "their all-reduce, as they do under MC2: they could not agree on a length. "
                "Remove it."
            )
        super().attach(plan)
        self._ballot = [None, *sorted({*plan.lengths, self.num_spec_tokens})]
        self._last_drafted = self.num_spec_tokens
        self._agreed_len: int | None = None
        self._is_busy = False

    @contextmanager
    def idle_step(self) -> Iterator[None]:
        """Its peers verify what all drafted at the last step."""
        self._verify_at(self._last_drafted)
        yield
        self._end_step()

    def _end_step(self) -> None:
        super()._end_step()
        self._is_busy = False

    @override
    def _prepare_inputs(self, scheduler_output: Any, num_scheduled_tokens: np.ndarray) -> Any:
        self._is_busy = True
        return super()._prepare_inputs(scheduler_output, num_scheduled_tokens)

    @override
    def _sync_metadata_across_dp(
        self,
        num_tokens: int,
        is_draft_model: bool = False,
        cudagraph_mode: CUDAGraphMode = CUDAGraphMode.NONE,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, Tensor | None, CUDAGraphMode]:
        meet = super()._sync_metadata_across_dp
        if is_draft_model or not self._plan.ranks_share_a_length:
            return meet(num_tokens, is_draft_model, cudagraph_mode, *args, **kwargs)
        orders, packed = self._orders, cudagraph_mode.value
        wishes = (orders.draft_len, orders.proposed_len) if self._is_busy else (None, None)
        for vote in (self.uniform_decode_query_len - 1, *wishes):
            packed = packed * len(self._ballot) + self._ballot.index(vote)
        common_mode = model_runner_v1._post_process_cudagraph_mode
        write(model_runner_v1, _post_process_cudagraph_mode=self._count_the_votes)
        try:
            return meet(num_tokens, False, SimpleNamespace(value=packed), *args, **kwargs)
        finally:
            write(model_runner_v1, _post_process_cudagraph_mode=common_mode)

    def _count_the_votes(self, reduced: Tensor) -> int:
        """Takes the place of the host's reading of [tokens or mode, ranks]. Returns the mode."""
        by_rank, base = reduced[1].tolist(), len(self._ballot)
        verified, ordered, proposed = (
            [self._ballot[packed // unit % base] for packed in by_rank]
            for unit in (base**2, base, 1)
        )
        self._agree([*_cast(ordered)], [*_cast(proposed)])
        mode = min(by_rank) // base**3
        is_mixed = mode == CUDAGraphMode.FULL.value and len(set(verified)) > 1
        return CUDAGraphMode.NONE.value if is_mixed else mode

    def _agree(self, ordered: list[int], proposed: list[int]) -> None:
        """Both are of the busy ranks. Under "auto" the first leads, so that its probes can run."""
        if ordered:
            self._last_drafted = max(ordered)
            self._draft(self._last_drafted)
            self._agreed_len = proposed[0] if self._plan.auto_length else min(proposed)


def _cast(votes: list[int | None]) -> Iterator[int]:
    return (vote for vote in votes if vote is not None)
