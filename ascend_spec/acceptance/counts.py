"""Holds vLLM's acceptance counters, and computes the estimates that follow from them.

Intervals are at 95% and treat drafts as independent.
"""

import itertools
import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

Z_95 = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def proportion(hits: int, trials: int) -> Estimate:
    """Returns the rate with Wilson's interval, which stays sound at rates near 0 and 1."""
    if trials <= 0:
        return Estimate(0.0, 0.0, 1.0)
    rate, weight = min(hits / trials, 1.0), Z_95**2 / trials
    centre = (rate + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4) / (1 + weight)
    return Estimate(rate, max(0.0, centre - margin), min(1.0, centre + margin))


@dataclass(frozen=True)
class Counts:
    drafts: int = 0
    draft_tokens: int = 0
    accepted: int = 0
    per_position: tuple[int, ...] = ()  # Drafts that were accepted at least this far.
    output_tokens: int | None = 0  # None where the source does not say.

    def __add__(self, other: "Counts") -> "Counts":
        return self._combine(other, 1)

    def since(self, earlier: "Counts") -> "Counts | None":
        """Returns the change, or None if `earlier` cannot have grown into these (a reset, say)."""
        change = self._combine(earlier, -1)
        changes = (change.drafts, change.accepted, change.output_tokens or 0, *change.per_position)
        return None if min(changes) < 0 or change.flaw else change

    @property
    def flaw(self) -> str | None:
        """Returns why no engine can have produced these counts, or None if one can."""
        reached = (self.drafts, *self.per_position, 0)
        if min(self.drafts, self.draft_tokens, self.accepted, self.output_tokens or 0) < 0:
            return "a count is negative"
        if any(later > earlier for earlier, later in itertools.pairwise(reached)):
            return "more drafts are accepted at a position than got there"
        most = self.drafts * len(self.per_position) if self.per_position else self.draft_tokens
        if self.accepted > min(most, self.draft_tokens):
            return f"{self.accepted:,} tokens are accepted, which is more than were drafted"
        return None

    @property
    def cumulative(self) -> list[Estimate]:
        return [proportion(count, self.drafts) for count in self.per_position]

    @property
    def conditional(self) -> list[Estimate]:
        """Returns the rate at each position among the drafts that were accepted up to it."""
        return list(map(proportion, self.per_position, (self.drafts, *self.per_position)))

    @property
    def mean_length(self) -> Estimate:
        mean, margin = 1 + self.accepted / max(self.drafts, 1), Z_95 * self.mean_length_error
        longest = 1.0 + len(self.per_position) if self.per_position else math.inf
        return Estimate(mean, max(1.0, mean - margin), min(mean + margin, longest))

    @property
    def mean_length_error(self) -> float:
        """Returns the standard error of the mean length.

        It uses that a square n^2 is the sum of the first n odd numbers.
        """
        drafts = max(self.drafts, 1)
        squares = sum(
            (2 * position + 1) * count for position, count in enumerate(self.per_position)
        )
        variance = squares / drafts - (sum(self.per_position) / drafts) ** 2
        return math.sqrt(max(variance, 0.0) / drafts)

    def _combine(self, other: "Counts", sign: int) -> "Counts":
        positions = itertools.zip_longest(self.per_position, other.per_position, fillvalue=0)
        outputs = None
        if self.output_tokens is not None and other.output_tokens is not None:
            outputs = self.output_tokens + sign * other.output_tokens
        return Counts(
            self.drafts + sign * other.drafts,
            self.draft_tokens + sign * other.draft_tokens,
            self.accepted + sign * other.accepted,
            tuple(ours + sign * theirs for ours, theirs in positions),
            outputs,
        )
