"""Holds vLLM's acceptance counters, and computes the estimates that follow from them.

The drafts of one request go together, and so do the replies to one prompt. So the independent unit
is the prompt. Where their spread is unknown, an interval allows for the widest that there can be.
"""

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from ascend_spec.policy.traffic import CONTEXTS, DRAFTER, KINDS, LOOKUP, UNVERIFIED
from ascend_spec.tools.acceptance.intervals import (
    Estimate,
    jackknife_error,
    normal_point,
    proportion,
    ratios_without_each,
    students_t,
)

DRAFTS_A_REQUEST = 100  # Assumed where the source does not count requests.
_FEWEST_PROMPTS = 5  # To show their spread.
_NEAR_THE_COUNTERS = 0.25  # A client sees a stream's steps only roughly.


class Drafts(NamedTuple):
    """Describes some drafts that the plugin has counted."""

    kind: str
    context: str
    accepted: int  # Of each, or `UNVERIFIED`.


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
    requests: int = 0  # Those that finished, or 0 where the source does not say.
    # Drafts and accepted tokens by a hash of the prompt, where this program sent the requests.
    by_prompt: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    among: int = field(default=1, compare=False)  # So many intervals must hold together.

    def one_of(self, count: int) -> "Counts":
        """Returns it with wider intervals, for a search among `count` parts for one that is off."""
        return replace(self, among=max(count, 1))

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

    @property
    def of_the_drafter(self) -> "Counts":
        """Returns counts whose first rate is at least the drafter's, and owes nothing to lookup."""
        if not self.looked_up:
            return self
        tokens, accepted = self.by_source[DRAFTER]
        drafts = tokens // self._draft_length
        own = Counts(drafts, tokens, accepted, (min(accepted, drafts),))
        return replace(own, requests=math.ceil(self._units))

    def _parts(self, label: str, order: tuple[str, ...]) -> dict[str, "Counts"]:
        parts = dict.fromkeys(order, Counts())
        for drafts, count in self.traffic.items():
            name, accepted = getattr(drafts, label), max(drafts.accepted, 0)
            places = range(max(len(self.per_position), accepted))
            reached = tuple(count if place < accepted else 0 for place in places)
            part = Counts(count, count * len(places), sum(reached), reached, None, {drafts: count})
            parts[name] = parts.get(name, Counts()) + part
        return {
            name: replace(part, requests=self._requests_behind(part))
            for name, part in parts.items()
            if part.drafts
        }

    def _requests_behind(self, part: "Counts") -> int:
        """Returns a low guess, as nothing counts the requests of one kind or context."""
        return math.ceil(min(part._units, self._units * part.drafts / max(self.drafts, 1)))

    @property
    def cumulative(self) -> list[Estimate]:
        return [self._rate(count, self.drafts) for count in self.per_position]

    @property
    def conditional(self) -> list[Estimate]:
        """Returns the rate at each position among the drafts that were accepted up to it."""
        return list(map(self._rate, self.per_position, (self.drafts, *self.per_position)))

    @property
    def mean_length(self) -> Estimate:
        mean, most = self.accepted / max(self.drafts, 1), self._draft_length
        trials = self.drafts if self.knows_its_spread else self._units
        _, low, high = (most * part for part in proportion(mean / most, trials, self.among))
        if self.knows_its_spread:
            margin = students_t(self._units - 1, self.among) * self.mean_length_error
            low, high = max(min(low, mean - margin), 0), min(max(high, mean + margin), most)
        return Estimate(1 + mean, 1 + min(low, mean), 1 + max(high, mean))

    @cached_property
    def knows_its_spread(self) -> bool:
        seen = sum(drafts for drafts, _ in self.by_prompt.values())
        is_whole = abs(seen - self.drafts) < _NEAR_THE_COUNTERS * self.drafts
        return is_whole and len(self.by_prompt) >= _FEWEST_PROMPTS

    @cached_property
    def mean_length_error(self) -> float:
        if self.knows_its_spread:
            error = jackknife_error(ratios_without_each([*self.by_prompt.values()]))
            return max(error, self.least_error)
        _, low, high = self.one_of(1).mean_length
        return (high - low) / 2 / normal_point()

    @cached_property
    def effective_drafts(self) -> float:
        """Returns how many independent drafts would tell as much as these."""
        if not self.knows_its_spread:
            return self._units
        if not self.least_error:  # All drafts fared alike.
            return self.drafts
        error = self.mean_length_error * students_t(self._units - 1, self.among)
        return self.drafts * (self.least_error * normal_point(self.among) / error) ** 2

    @property
    def least_error(self) -> float:
        """Returns the standard error that the mean length would have with independent drafts.

        It uses that a square n^2 is the sum of the first n odd numbers.
        """
        drafts = max(self.drafts, 1)
        squares = sum(
            (2 * position + 1) * count for position, count in enumerate(self.per_position)
        )
        variance = squares / drafts - (sum(self.per_position) / drafts) ** 2
        return math.sqrt(max(variance, 0.0) / drafts)

    @property
    def _units(self) -> float:
        counted = len(self.by_prompt) or self.requests
        return min(counted or max(self.drafts / DRAFTS_A_REQUEST, 1), self.drafts)

    @property
    def _draft_length(self) -> int:
        return len(self.per_position) or max(math.ceil(self.draft_tokens / max(self.drafts, 1)), 1)

    def _rate(self, hits: int, trials: int) -> Estimate:
        # Of a request's drafts, the few that get far are less alike than all of them.
        effective = self.effective_drafts * math.sqrt(trials / max(self.drafts, 1))
        return proportion(hits / max(trials, 1), min(effective, trials), self.among)

    def _combine(self, other: "Counts", sign: int) -> "Counts":
        positions = itertools.zip_longest(self.per_position, other.per_position, fillvalue=0)
        outputs = None
        if self.output_tokens is not None and other.output_tokens is not None:
            outputs = self.output_tokens + sign * other.output_tokens
        traffic = Counter(self.traffic)
        traffic.update({drafts: sign * count for drafts, count in other.traffic.items()})
        by_prompt = dict(self.by_prompt)
        for name, (drafts, accepted) in other.by_prompt.items():
            ours = by_prompt.get(name, (0, 0))
            by_prompt[name] = ours[0] + sign * drafts, ours[1] + sign * accepted
        return Counts(
            self.drafts + sign * other.drafts,
            self.draft_tokens + sign * other.draft_tokens,
            self.accepted + sign * other.accepted,
            tuple(ours + sign * theirs for ours, theirs in positions),
            outputs,
            +traffic,
            max(self.looked_up + sign * other.looked_up, 0),
            max(self.looked_up_accepted + sign * other.looked_up_accepted, 0),
            max(self.requests + sign * other.requests, 0),
            {name: pair for name, pair in by_prompt.items() if pair[0] > 0},
        )
