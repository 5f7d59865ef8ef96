"""Estimates, for the drafting policy, how many drafts are accepted."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ascend_spec.policy.schedule import Shape

# Counts fade over this many drafts, but within these bounds in steps.
_MEMORY_DRAFTS, _MEMORY_STEPS = 300, (40, 300)
_LATEST_DRAFTS = 32
_FAINTEST, _PRIOR_WEIGHT = 32, 0.1  # In drafts.
_FAINTEST_OF_LOOKUP = 4  # It changes with the text, far more than a drafter does.
_NO_DRAFTS = Shape(0, 0)


class Estimate(NamedTuple):
    mean: float
    variance: float

    def bound(self, deviations: float) -> float:
        return self.mean + deviations * math.sqrt(self.variance)


class Acceptance:
    """Estimates the acceptance of one kind of draft, by position.

    Counts fade, so the estimate for what is not tried becomes uncertain.
    """

    def __init__(self, num_spec_tokens: int, faintest: int = _FAINTEST) -> None:
        self._faintest = faintest
        # By position: drafts, those whose forerunners were all accepted, and those accepted.
        self._counts = np.zeros((3, num_spec_tokens))
        self._latest = np.zeros_like(self._counts)  # Recent drafts, not yet in `_counts`.

    def fade(self, batch_size: int) -> None:
        fewest, most = _MEMORY_STEPS
        kept = 1 - 1 / min(max(_MEMORY_DRAFTS / batch_size, fewest), most)
        if self._counts[0, 0] > self._faintest:
            self._counts *= np.where(self._counts[0] > self._faintest, kept, 1)

    def add(self, length: int, accepted: Sequence[int]) -> None:
        """Counts the first `length` drafts of each request. More may have been accepted."""
        at_least = np.bincount(accepted, minlength=length + 1)[::-1].cumsum()[::-1]
        self._latest[0, :length] += len(accepted)
        self._latest[1, :length] += at_least[:length]
        self._latest[2, :length] += at_least[1 : length + 1]
        if self._latest[0, 0] >= _LATEST_DRAFTS:
            self._counts = self._latest + (0 if self._has_changed() else self._counts)
            self._latest = np.zeros_like(self._counts)

    def tokens(self, first: int, last: int) -> Estimate:
        """Returns the tokens that a request gains a step from drafts `first` to `last - 1`."""
        if first == last:
            return Estimate(0.0, 0.0)
        tried, reached, accepted = (self._counts + self._latest)[:, :last].tolist()
        rate, survival, gained = 0.5, 1.0, 0.0
        for position in range(last):  # A position that was seldom reached is like the one before.
            rate = (accepted[position] + _PRIOR_WEIGHT * rate) / (reached[position] + _PRIOR_WEIGHT)
            survival *= rate
            if position >= first:
                gained += survival
        span, count = last - first, tried[-1] + _PRIOR_WEIGHT
        return Estimate(gained, (gained * (span - gained) + 1 / count) / count)

    def _has_changed(self) -> bool:
        """Returns whether the first draft's acceptance has moved by four standard errors."""
        (count, _, accepted), (new_count, _, new_accepted) = self._counts[:, 0], self._latest[:, 0]
        rate = (accepted + new_accepted) / (count + new_count)
        gap = accepted * new_count - new_accepted * count
        return bool(gap**2 > 16 * rate * (1 - rate) * count * new_count * (count + new_count))


class ShapeAcceptance:
    """Estimates what each shape gains under one kind of draft.

    Looked-up drafts count only once all of the drafter's are accepted. How often they are then
    right depends little on the number of those, so all shapes share that estimate.
    """

    def __init__(self, num_spec_tokens: int, replaces: bool) -> None:
        self.of_drafter = Acceptance(
            num_spec_tokens, _FAINTEST_OF_LOOKUP if replaces else _FAINTEST
        )
        self._of_lookup = Acceptance(num_spec_tokens, _FAINTEST_OF_LOOKUP)

    def fade(self, batch_size: int) -> None:
        self.of_drafter.fade(batch_size)
        self._of_lookup.fade(batch_size)

    def add(self, shape: Shape, accepted: Sequence[int]) -> None:
        self.of_drafter.add(shape.passes, accepted)
        beyond = [count - shape.passes for count in accepted if count >= shape.passes]
        if shape.lookups and beyond:
            self._of_lookup.add(shape.lookups, beyond)

    def tokens(self, shape: Shape, over: Shape = _NO_DRAFTS) -> Estimate:
        """Returns the tokens that a request gains a step from `shape`, less those from `over`."""
        parts = [_signed(self.of_drafter, over.passes, shape.passes)]
        if shape.passes == over.passes:  # Their first lookups are the same too.
            parts.append(self._looked_up(shape.passes, over.lookups, shape.lookups))
        else:
            parts.append(self._looked_up(shape.passes, 0, shape.lookups))
            parts.append(self._looked_up(over.passes, over.lookups, 0))
        return Estimate(*map(sum, zip(*parts, strict=True)))

    def _looked_up(self, passes: int, first: int, last: int) -> Estimate:
        if first == last:
            return Estimate(0.0, 0.0)
        reach = self.of_drafter.tokens(passes - 1, passes).mean
        mean, variance = _signed(self._of_lookup, first, last)
        return Estimate(reach * mean, reach**2 * variance)


def _signed(acceptance: Acceptance, first: int, last: int) -> Estimate:
    mean, variance = acceptance.tokens(*sorted((first, last)))
    return Estimate(mean if first < last else -mean, variance)
