"""Lets the data-parallel ranks of a MoE model vote, in an all-reduce that the host makes anyway.

The agreed draft length goes back to the schedulers, which order it a step or two later. Until all
do, ranks draft the longest that any was ordered, and have no full graphs if they verify different
lengths. Whether any rank draws its drafts counts at once.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from vllm.distributed import get_dp_group

from ascend_spec.hosts.messages import LengthVote
from ascend_spec.options import KEY
from ascend_spec.policy.schedule import Shape

AllReduce = Callable[[Tensor], object]


def exchange(
    by_rank: Tensor, numbers: Sequence[int], rank: int, all_reduce: AllReduce
) -> list[list[int]]:
    """All-reduces the host's [values, ranks] in place, and returns each rank's numbers."""
    widened = torch.cat([by_rank, by_rank.new_zeros(len(numbers), by_rank.shape[1])])
    widened[len(by_rank) :, rank] = by_rank.new_tensor(numbers)
    all_reduce(widened)
    by_rank.copy_(widened[: len(by_rank)])
    return widened[len(by_rank) :].T.tolist()


def exchange_votes(
    by_rank: Tensor, vote: LengthVote, rank: int, all_reduce: AllReduce
) -> list[LengthVote]:
    columns = exchange(by_rank, (vote.verified, *vote.ordered, *vote.proposed), rank, all_reduce)
    return [LengthVote(each[0], Shape(*each[1:3]), Shape(*each[3:])) for each in columns]


def announce_a_draft_sampler() -> None:
    group = get_dp_group()
    group.cpu_group.get_group_store().set(f"{KEY}/draws/{group.rank_in_group}", "1")


def all_have_a_draft_sampler() -> bool:
    """Returns whether all ranks have announced one. All have met since, in the host's captures.

    It takes no collective, in which a rank that lacks the plugin would leave the others waiting.
    """
    group = get_dp_group()
    names = [f"{KEY}/draws/{rank}" for rank in range(group.world_size)]
    return bool(group.cpu_group.get_group_store().check(names))


def any_rank_draws(by_rank: Tensor, draws: bool, rank: int, all_reduce: AllReduce) -> bool:
    return any(each[0] for each in exchange(by_rank, [draws], rank, all_reduce))


def count_votes(votes: Sequence[LengthVote], is_auto: bool) -> tuple[Shape, Shape] | None:
    """Returns the shape to draft now and that to order next, or None if all ranks are idle."""
    if not (busy := [vote for vote in votes if vote.is_busy]):
        return None
    # Under "auto" the first busy rank leads, so that its probes can run.
    proposed = busy[0].proposed if is_auto else min(vote.proposed for vote in busy)
    return max(vote.ordered for vote in busy), proposed
