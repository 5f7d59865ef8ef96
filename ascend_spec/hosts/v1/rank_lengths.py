"""Finds one draft length for the data-parallel ranks of a MoE model, whose passes must match.

The ranks vote at every step. The result goes back to the schedulers, which order it a step or two
later. Until all do, ranks draft the longest that any was ordered, and run without full graphs if
they verify different lengths.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm_ascend.utils import should_skip_allreduce_across_dp_group
from vllm_ascend.worker import model_runner_v1
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner
from vllm_ascend.worker.worker import NPUWorker

from ascend_spec.hosts.attach.patching import Stock, Wrapper, override, write
from ascend_spec.hosts.messages import LengthVote
from ascend_spec.hosts.v1.length_graphs import LengthGraphs
from ascend_spec.hosts.worker.state import SpecState
from ascend_spec.options import ConfigError

_GRAPH_MODES = 1  # Their row in the host's tensor, of which it takes the lowest.


class SharedLength(Wrapper):
    HOST = NPUModelRunner
    plugin: SpecState

    def __init__(self, runner: Any, state: SpecState, graphs: LengthGraphs, worker: Any) -> None:
        super().__init__(runner, state)
        if should_skip_allreduce_across_dp_group(runner.vllm_config):
            raise ConfigError(
                "draft_len_schedule cannot work on a decode node whose data-parallel ranks skip "
                "their all-reduce, as they do under MC2: they could not agree on a length. "
                "Remove it."
            )
        self.graphs, self.last_drafted, self._is_busy = graphs, runner.num_spec_tokens, False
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
        write(model_runner_v1, dist=SimpleNamespace(all_reduce=self._all_reduce_with_votes))
        try:
            return stock(num_tokens, False, *args, **kw)
        finally:
            write(model_runner_v1, dist=theirs)
            self._is_busy = False

    def _all_reduce_with_votes(self, by_rank: Tensor, group: dist.ProcessGroup) -> None:
        """Stands for the host's all-reduce of [tokens or graph mode, ranks], with further rows."""
        config, vote = self.plugin.step_config, LengthVote(self.host.uniform_decode_query_len - 1)
        if self._is_busy and config.draft_len is not None and config.proposed_len is not None:
            vote = LengthVote(vote.verified, config.draft_len, config.proposed_len)
        widened = torch.cat([by_rank, by_rank.new_zeros(len(vote), by_rank.shape[1])])
        widened[len(by_rank) :, self.host.dp_rank] = by_rank.new_tensor(vote)
        dist.all_reduce(widened, group=group)
        by_rank.copy_(widened[: len(by_rank)])
        rows = widened.tolist()
        votes = [LengthVote(*column) for column in zip(*rows[len(by_rank) :], strict=True)]
        is_full = min(rows[_GRAPH_MODES]) == CUDAGraphMode.FULL.value
        if is_full and len({vote.verified for vote in votes}) > 1:
            by_rank[_GRAPH_MODES] = CUDAGraphMode.NONE.value
        if lengths := count_votes(votes, self.plugin.plan.auto_length):
            self.last_drafted, agreed = lengths
            self.graphs.draft(self.last_drafted)
            self.plugin.reporter.note_agreed_len(agreed)


def count_votes(votes: Sequence[LengthVote], is_auto: bool) -> tuple[int, int] | None:
    """Returns the length to draft now and that to order next, or None if all ranks are idle."""
    if not (busy := [vote for vote in votes if vote.ordered >= 0]):
        return None
    # Under "auto" the first busy rank leads, so that its probes can run.
    proposed = busy[0].proposed if is_auto else min(vote.proposed for vote in busy)
    return max(vote.ordered for vote in busy), proposed


class _IdleSteps(Wrapper):
    HOST = NPUWorker
    plugin: SharedLength

    @override
    def execute_dummy_batch(self, stock: Stock) -> None:
        """Runs at the length that the busy ranks verify, which all drafted at the last step."""
        self.plugin.graphs.verify_at(self.plugin.last_drafted)
        stock()
        self.plugin.graphs.end_step()
