"""Computes intervals at 95%. One `among` several is wider, so that all hold together at 95%."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def normal_point(among: int = 1) -> float:
    return NormalDist().inv_cdf(1 - 0.025 / among)


def students_t(freedom: float, among: int = 1) -> float:
    from scipy import special  # It is slow to import, which `--help` must not be.

    return float(special.stdtrit(freedom, 1 - 0.025 / among))


def proportion(rate: float, trials: float, among: int = 1) -> Estimate:
    """Returns the rate with Wilson's interval, which stays sound at rates near 0 and 1.

    scipy's takes only whole trials, and the effective number of related ones is not whole.
    """
    if trials <= 0:
        return Estimate(0.0, 0.0, 1.0)
    rate, weight = min(rate, 1.0), normal_point(among) ** 2 / trials
    centre, reach = rate + weight / 2, math.sqrt(weight * rate * (1 - rate) + weight**2 / 4)
    low, high = ((centre + side * reach) / (1 + weight) for side in (-1, 1))
    return Estimate(rate, min(max(low, 0.0), rate), max(min(high, 1.0), rate))


def ratios_without_each(pairs: Sequence[tuple[int, int]]) -> list[float]:
    """Returns the sum of the second parts over that of the first, with each pair left out."""
    bases, amounts = map(sum, zip(*pairs, strict=True))
    return [(amounts - amount) / max(bases - base, 1) for base, amount in pairs]


def jackknife_error(without_each: Sequence[float]) -> float:
    count, mean = len(without_each), sum(without_each) / len(without_each)
    return math.sqrt(sum((value - mean) ** 2 for value in without_each) * (count - 1) / count)
