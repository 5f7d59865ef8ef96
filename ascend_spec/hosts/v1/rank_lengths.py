"""Runs a schedule on the data-parallel ranks of a MoE model, whose passes must match."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm_ascend.worker import model_runner_v1
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner
from vllm_ascend.worker.worker import NPUWorker

from ascend_spec.hosts.messages import LengthVote
from ascend_spec.hosts.patching import Stock, Wrapper, override, set_existing_attrs
from ascend_spec.hosts.v1.length_graphs import LengthGraphs
from ascend_spec.hosts.worker.state import SpecState, WorkerWrapper
from ascend_spec.hosts.worker.votes import count_votes, exchange_votes

_GRAPH_MODES = 1  # Their row in the host's tensor, of which it takes the lowest.


class SharedLength(WorkerWrapper):
    HOST = NPUModelRunner

    def __init__(self, runner: Any, state: SpecState, graphs: LengthGraphs, worker: Any) -> None:
        super().__init__(runner, state)
        self.graphs, self.last_drafted, self._is_busy = graphs, state.plan.shape_of(), False
        _IdleSteps(worker, self).attach()

    @override
    def _prepare_inputs(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        self._is_busy = True
        return stock(*args, **kwargs)

    @override
    def _sync_metadata_across_dp(
        self, stock: Stock, num_tokens: int, is_draft_model: bool = False, *args: Any, **kw: Any
    ) -> Any:
        if is_draft_model:
            return stock(num_tokens, True, *args, **kw)
        theirs = model_runner_v1.dist
        voting = SimpleNamespace(all_reduce=self._all_reduce_with_votes)
        set_existing_attrs(model_runner_v1, dist=voting)
        try:
            return stock(num_tokens, False, *args, **kw)
        finally:
            set_existing_attrs(model_runner_v1, dist=theirs)
            self._is_busy = False

    def _all_reduce_with_votes(self, by_rank: Tensor, group: dist.ProcessGroup) -> None:
        """Stands for the host's all-reduce of [tokens or graph mode, ranks], with further rows."""
        config, vote = self.state.step_config, LengthVote(self.host.uniform_decode_query_len - 1)
        if self._is_busy and config.shape is not None and config.proposed is not None:
            vote = LengthVote(vote.verified, config.shape, config.proposed)
        votes = exchange_votes(
            by_rank, vote, self.host.dp_rank, partial(dist.all_reduce, group=group)
        )
        is_full = by_rank[_GRAPH_MODES].min() == CUDAGraphMode.FULL.value
        if is_full and len({vote.verified for vote in votes}) > 1:
            by_rank[_GRAPH_MODES] = CUDAGraphMode.NONE.value
        if shapes := count_votes(votes, self.state.plan.auto_length):
            self.last_drafted, agreed = shapes
            self.graphs.draft(self.last_drafted)
            self.state.reporter.note_agreed(agreed)


class _IdleSteps(Wrapper):
    HOST = NPUWorker

    def __init__(self, host: Any, shared: SharedLength) -> None:
        super().__init__(host)
        self._shared = shared

    @override
    def execute_dummy_batch(self, stock: Stock) -> None:
        """Runs at the length that the busy ranks verify, which all drafted at the last step."""
        self._shared.graphs.verify_at(self._shared.last_drafted.length)
        stock()
        self._shared.graphs.end_step()
