"""Finds a threshold in fp32 rows without a sort, by histograms of the high and the low 16 bits.

Histograms hold integers, because a device adds floats in any order, and tensor-parallel ranks must
agree on the sums.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

BINS = 1 << 16
_UNIT, _FINE_UNIT = 2.0**30, 2.0**10  # Each part's sum over a row stays within int32.


def kth_largest(logits: Tensor, k: Tensor) -> Tensor:
    ones = torch.ones(1, dtype=torch.int32, device=logits.device).expand(logits.shape)
    return _value_reaching(logits, [ones], k.float())


def top_p_threshold(logits: Tensor, weights: Tensor, top_p: Tensor) -> Tensor:
    """Returns the lowest logit that top-p keeps in each row. It overwrites `weights`."""
    units = weights.mul_(_UNIT / weights.sum(1, keepdim=True))
    parts = [units.int(), units.frac_().mul_(_FINE_UNIT).round_().int()]
    return _value_reaching(logits, parts, top_p * _UNIT)


def _value_reaching(logits: Tensor, parts: Sequence[Tensor], goal: Tensor) -> Tensor:
    """Returns the largest logit at which the amounts at or above it reach `goal` [rows, 1].

    `parts` are the amounts in whole units and, if there are two, the rest in fine units.
    """
    halves = _descending((logits + 0.0).view(torch.int32)).view(torch.int16)  # -0.0 + 0.0 is 0.0.
    low, high = halves[:, ::2].long() & (BINS - 1), halves[:, 1::2].long().add_(BINS // 2)
    high_bin, above = _bin_reaching(high, parts, goal)
    outside = high != high_bin
    low_bin, _ = _bin_reaching(low, [part.masked_fill(outside, 0) for part in parts], goal - above)
    return _descending(((high_bin - BINS // 2) * BINS + low_bin).int(), True).view(torch.float32)


def _descending(bits: Tensor, inverse: bool = False) -> Tensor:
    """Maps a float's bits to an int32 that rises as the float falls, or back if `inverse`."""
    return torch.where((bits >= 0) != inverse, ~bits, bits ^ -(1 << 31))


def _bin_reaching(bins: Tensor, parts: Sequence[Tensor], goal: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the first bin at which the running sum reaches `goal`, and the sum before it."""
    sums, *finer = (
        part.new_zeros(len(bins), BINS).scatter_add_(1, bins, part).float() for part in parts
    )
    running = (sums.add_(finer[0], alpha=1 / _FINE_UNIT) if finer else sums).cumsum(1)
    # Rounding may leave the goal just out of reach.
    found = torch.searchsorted(running, torch.minimum(goal, running[:, -1:])).clamp_(max=BINS - 1)
    return found, pad(running, (1, 0)).gather(1, found)
