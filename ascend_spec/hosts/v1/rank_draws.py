"""Makes the data-parallel ranks of a MoE model replay the drafter's draw only if one needs it."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor
from vllm_ascend.worker import model_runner_v1
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

from ascend_spec.hosts.patching import Stock, override, set_existing_attrs
from ascend_spec.hosts.v1.proposer import SpecProposer
from ascend_spec.hosts.worker.state import SpecState, WorkerWrapper
from ascend_spec.hosts.worker.votes import any_rank_draws


class SharedDraw(WorkerWrapper):
    HOST = NPUModelRunner

    def __init__(self, runner: Any, state: SpecState, proposer: SpecProposer) -> None:
        super().__init__(runner, state)
        self._proposer = proposer

    @override
    def _sync_metadata_across_dp(
        self, stock: Stock, num_tokens: int, is_draft_model: bool = False, *args: Any, **kw: Any
    ) -> Any:
        """Votes in the drafter's all-reduce. Ranks that skip it replay unlike graphs anyway."""
        if not (is_draft_model and self.state.ranks_vote_on_draws):
            return stock(num_tokens, is_draft_model, *args, **kw)
        sampler, theirs = self.state.draft_sampler, model_runner_v1.dist
        draws = sampler is not None and sampler.draws

        def with_the_vote(by_rank: Tensor, group: dist.ProcessGroup) -> None:
            all_reduce = partial(dist.all_reduce, group=group)
            is_argmax = not any_rank_draws(by_rank, draws, self.host.dp_rank, all_reduce)
            self._proposer.use_graphs(is_argmax)

        set_existing_attrs(model_runner_v1, dist=SimpleNamespace(all_reduce=with_the_vote))
        try:
            return stock(num_tokens, True, *args, **kw)
        finally:
            set_existing_attrs(model_runner_v1, dist=theirs)
