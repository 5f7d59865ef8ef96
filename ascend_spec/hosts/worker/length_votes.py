"""Lets the data-parallel ranks of a MoE model vote on a draft length, in the host's all-reduce.

The result goes back to the schedulers, which order it a step or two later. Until all do, ranks
draft the longest that any was ordered, and have no full graphs if they verify different lengths.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ascend_spec.hosts.messages import LengthVote
from ascend_spec.policy.schedule import Shape


def exchange_votes(
    by_rank: Tensor, vote: LengthVote, rank: int, all_reduce: Callable[[Tensor], object]
) -> list[LengthVote]:
    """All-reduces the host's [values, ranks] in place, and returns the votes that rode with it."""
    numbers = vote.verified, *vote.ordered, *vote.proposed
    widened = torch.cat([by_rank, by_rank.new_zeros(len(numbers), by_rank.shape[1])])
    widened[len(by_rank) :, rank] = by_rank.new_tensor(numbers)
    all_reduce(widened)
    by_rank.copy_(widened[: len(by_rank)])
    columns = widened[len(by_rank) :].T.tolist()
    return [LengthVote(each[0], Shape(*each[1:3]), Shape(*each[3:])) for each in columns]


def count_votes(votes: Sequence[LengthVote], is_auto: bool) -> tuple[Shape, Shape] | None:
    """Returns the shape to draft now and that to order next, or None if all ranks are idle."""
    if not (busy := [vote for vote in votes if vote.is_busy]):
        return None
    # Under "auto" the first busy rank leads, so that its probes can run.
    proposed = busy[0].proposed if is_auto else min(vote.proposed for vote in busy)
    return max(vote.ordered for vote in busy), proposed
