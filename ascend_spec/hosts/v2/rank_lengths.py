"""Runs a schedule on the data-parallel ranks of a MoE model.

Each rank may verify a length of its own, since all make the same drafter passes. Ranks that meet
at each step also vote, because they keep their full graphs only while they verify alike.
"""

from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.distributed import get_dp_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.dp_utils import should_skip_dp_coordination
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm_ascend.worker.v2.model_runner import NPUModelRunner

from ascend_spec.hosts.messages import LengthVote
from ascend_spec.hosts.patching import Stock, Wrapper, override, set_existing_attrs
from ascend_spec.hosts.worker.state import WorkerWrapper
from ascend_spec.hosts.worker.votes import count_votes, exchange_votes
from ascend_spec.policy.schedule import Shape

# Rows of the tensor that the host all-reduces.
_TOKENS, _GRAPH_MODE, _ROWS_PER_REQ, _MOST_ROWS_PER_REQ = range(4)


class SharedLength(WorkerWrapper):
    HOST = NPUModelRunner
    drafted: Shape | None = None  # At the end of this step, if the busy ranks have said.

    def attach(self) -> None:
        super().attach()
        if self.host.speculator is not None:
            _SamePasses(self.host.speculator, self).attach()

    @override
    def gather_batch_req_state(
        self, stock: Stock, scheduler_output: SchedulerOutput, dummy_run: bool
    ) -> Any:
        """Prepares the vote, as the host's all-reduce comes next."""
        state, rows_per_req = gathered = stock(scheduler_output, dummy_run)
        config, vote = self.state.step_config, LengthVote((rows_per_req or 0) - 1)
        if state is not None and config.shape is not None and config.proposed is not None:
            vote = LengthVote(vote.verified, config.shape, config.proposed)
        if should_skip_dp_coordination():
            self._follow([vote])
        else:
            self._vote_in_the_next_all_reduce(vote)
        return gathered

    def _vote_in_the_next_all_reduce(self, vote: LengthVote) -> None:
        group = get_dp_group()
        all_reduce = group.cpu_all_reduce_

        def with_votes(by_rank: Tensor) -> Tensor:
            set_existing_attrs(group, cpu_all_reduce_=all_reduce)
            votes = exchange_votes(by_rank, vote, self.host.dp_rank, all_reduce)
            # Under fault tolerance, a rank that has failed leaves its column empty.
            live = {rank: votes[rank] for rank in by_rank[_TOKENS].nonzero()[:, 0].tolist()}
            _fit_idle_ranks(by_rank, live)
            self._follow(list(live.values()))
            return by_rank

        set_existing_attrs(group, cpu_all_reduce_=with_votes)

    def _follow(self, votes: list[LengthVote]) -> None:
        self.drafted = None
        if shapes := count_votes(votes, self.state.plan.auto_length):
            self.drafted, agreed = shapes
            self.state.draft_instead(self.drafted)
            self.state.reporter.note_agreed(agreed)


def _fit_idle_ranks(by_rank: Tensor, votes: dict[int, LengthVote]) -> None:
    """Gives an idle rank's dummy request the busy ranks' length, so that all can replay a graph."""
    idle = [rank for rank, vote in votes.items() if not vote.is_busy]
    verified = {vote.verified for vote in votes.values() if vote.is_busy}
    is_full = by_rank[_GRAPH_MODE, list(votes)].min() == CUDAGraphMode.FULL.value
    if idle and is_full and len(verified) == 1 and (rows := verified.pop() + 1):
        for row in (_TOKENS, _ROWS_PER_REQ, _MOST_ROWS_PER_REQ):
            by_rank[row, idle] = rows


class _SamePasses(Wrapper):
    """Makes the drafter's passes follow the vote. The host then drops this rank's surplus."""

    HOST = BaseSpeculator

    def __init__(self, host: Any, shared: SharedLength) -> None:
        super().__init__(host)
        self._shared = shared

    @override
    def propose(
        self, stock: Stock, *args: Any, num_speculative_tokens: int | None = None, **kwargs: Any
    ) -> Tensor:
        drafted, sync = self._shared.drafted, kwargs.get("dp_sync_state")
        length = None if drafted is None else drafted.length
        if num_speculative_tokens == 0 and sync is not None and sync.skip_drafts:
            length = 0  # The host has found that no rank can use any.
        if not (self._shared.state.plan.extends_drafter or length in (0, 1)):
            length = None  # One of its graphs may hold all passes after the first.
        return stock(*args, num_speculative_tokens=length, **kwargs)
