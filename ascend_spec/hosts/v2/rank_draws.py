"""Makes the data-parallel ranks of a MoE model replay the drafter's draw only if one needs it."""

from typing import Any

from torch import Tensor
from vllm.distributed import get_dp_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.dp_utils import should_skip_dp_coordination
from vllm_ascend.worker.v2.model_runner import NPUModelRunner

from ascend_spec.hosts.patching import Stock, override, set_existing_attrs
from ascend_spec.hosts.worker.state import WorkerWrapper
from ascend_spec.hosts.worker.votes import any_rank_draws
from ascend_spec.ops.interface import GREEDY_BELOW


class SharedDraw(WorkerWrapper):
    HOST = NPUModelRunner

    @override
    def gather_batch_req_state(
        self, stock: Stock, scheduler_output: SchedulerOutput, dummy_run: bool
    ) -> Any:
        """Votes in the next all-reduce. Ranks that skip it replay unlike graphs anyway."""
        batch, _ = gathered = stock(scheduler_output, dummy_run)
        self.state.note_vote_on_draws(None)
        if not self.state.ranks_vote_on_draws or should_skip_dp_coordination():
            return gathered
        sampler, group, draws = self.state.draft_sampler, get_dp_group(), False
        if batch is not None and sampler is not None and sampler.is_wanted:
            temperatures = self.host.sampler.sampling_states.temperature.np[batch.idx_mapping_np]
            draws = bool((temperatures >= GREEDY_BELOW).any())
        all_reduce = group.cpu_all_reduce_

        def with_the_vote(by_rank: Tensor) -> Tensor:
            set_existing_attrs(group, cpu_all_reduce_=all_reduce)
            rank = self.host.dp_rank
            self.state.note_vote_on_draws(any_rank_draws(by_rank, draws, rank, all_reduce))
            return by_rank

        set_existing_attrs(group, cpu_all_reduce_=with_the_vote)
        return gathered
