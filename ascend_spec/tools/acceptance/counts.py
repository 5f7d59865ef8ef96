"""Holds vLLM's acceptance counters, and computes the estimates that follow from them.

Intervals are at 95% and treat drafts as independent.
"""

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import NamedTuple

from ascend_spec.policy.traffic import CONTEXTS, DRAFTER, KINDS, LOOKUP, UNVERIFIED

Z_95 = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


class Drafts(NamedTuple):
    """Describes some drafts that the plugin has counted."""

    kind: str
    context: str
    accepted: int  # Of each, or `UNVERIFIED`.


def students_t(freedom: int) -> float:
    """Returns the 97.5% point of Student's t."""
    from scipy import stats  # It takes a second to import, which `--help` must not.

    return float(stats.t.ppf(0.975, freedom))


def proportion(hits: int, trials: int) -> Estimate:
    """Returns the rate with Wilson's interval, which stays sound at rates near 0 and 1."""
    from scipy import stats

    if trials <= 0:
        return Estimate(0.0, 0.0, 1.0)
    test = stats.binomtest(min(hits, trials), trials)
    return Estimate(*map(float, (test.statistic, *test.proportion_ci(method="wilson"))))


@dataclass(frozen=True)
class Counts:
    drafts: int = 0
    draft_tokens: int = 0
    accepted: int = 0
    per_position: tuple[int, ...] = ()  # Drafts that were accepted at least this far.
    output_tokens: int | None = 0  # None where the source does not say.
    traffic: Mapping[Drafts, int] = field(default_factory=dict)  # Empty without the plugin.
    looked_up: int = 0  # Of the draft tokens,
    looked_up_accepted: int = 0  # and of those accepted.

    def __add__(self, other: "Counts") -> "Counts":
        return self._combine(other, 1)

    def __sub__(self, part: "Counts") -> "Counts":
        return self._combine(part, -1)

    def since(self, earlier: "Counts") -> "Counts | None":
        """Returns the change, or None if `earlier` cannot have grown into these (a reset, say)."""
        change = self - earlier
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
    def verified(self) -> "Counts":
        """Returns the counts without the drafts that a grammar cut to nothing.

        Without the plugin's count of those, all missing draft tokens are taken to be theirs.
        """
        if self.traffic:
            cut = sum(n for drafts, n in self.traffic.items() if drafts.accepted == UNVERIFIED)
            kept = self.drafts - cut
        else:
            kept = math.ceil(self.draft_tokens / max(len(self.per_position), 1))
        return replace(self, drafts=min(max(kept, *self.per_position, 0), self.drafts))

    @property
    def by_kind(self) -> dict[str, "Counts"]:
        return self._parts("kind", KINDS)

    @property
    def by_context(self) -> dict[str, "Counts"]:
        return self._parts("context", CONTEXTS)

    @property
    def by_source(self) -> dict[str, tuple[int, int]]:
        """Returns the draft tokens and those accepted, by what made them, if any were looked up."""
        if not self.looked_up:
            return {}
        # The plugin's counters can be a second ahead of vLLM's, or behind.
        own = self.draft_tokens - self.looked_up, self.accepted - self.looked_up_accepted
        return {
            DRAFTER: (max(own[0], 0), max(own[1], 0)),
            LOOKUP: (self.looked_up, self.looked_up_accepted),
        }

    def _parts(self, label: str, order: tuple[str, ...]) -> dict[str, "Counts"]:
        parts = dict.fromkeys(order, Counts())
        for drafts, count in self.traffic.items():
            name, accepted = getattr(drafts, label), max(drafts.accepted, 0)
            places = range(max(len(self.per_position), accepted))
            reached = tuple(count if place < accepted else 0 for place in places)
            part = Counts(count, count * len(places), sum(reached), reached, None, {drafts: count})
            parts[name] = parts.get(name, Counts()) + part
        return {name: counts for name, counts in parts.items() if counts.drafts}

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
        traffic = Counter(self.traffic)
        traffic.update({drafts: sign * count for drafts, count in other.traffic.items()})
        return Counts(
            self.drafts + sign * other.drafts,
            self.draft_tokens + sign * other.draft_tokens,
            self.accepted + sign * other.accepted,
            tuple(ours + sign * theirs for ours, theirs in positions),
            outputs,
            +traffic,
            max(self.looked_up + sign * other.looked_up, 0),
            max(self.looked_up_accepted + sign * other.looked_up_accepted, 0),
        )
