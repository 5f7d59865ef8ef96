"""Checks a report against `--expect` and `--at-least`.

A fleet must pass as a whole, and no replica may surely fail.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ascend_spec.tools.acceptance.counts import Counts, Estimate
from ascend_spec.tools.acceptance.report import Report


@dataclass(frozen=True)
class Gate:
    expected: Sequence[float]  # Cumulative rates.
    tolerance: float
    at_least: Sequence[float]  # The same, or one mean length above 1.

    def misses(self, report: Report) -> list[str]:
        found = list(self._misses_of(report.counts, beyond_noise=False))
        for name, counts in report.fleet.items():
            misses = self._misses_of(counts, True) if counts.drafts else ["it made no drafts"]
            found += [f"{name}: {miss}" for miss in misses]
        return found

    def _misses_of(self, counts: Counts, beyond_noise: bool) -> Iterator[str]:
        def is_outside(found: Estimate, low: float, high: float) -> bool:
            least, most = found[1:] if beyond_noise else (found.value, found.value)
            return round(most - low, 12) < 0 or round(least - high, 12) > 0

        rates, floors = counts.cumulative, self.at_least
        if floors and floors[0] > 1:
            if is_outside(length := counts.mean_length, floors[0], length.high):
                yield f"the mean length is {length.value:.3f}, below {floors[0]:g}"
            floors = ()
        if (count := max(len(self.expected), len(floors))) > len(rates):
            yield f"{count} rates are expected, but the run has {len(rates)}"
            return
        for position, (rate, wanted) in enumerate(zip(rates, self.expected, strict=False)):
            if is_outside(rate, wanted - self.tolerance, wanted + self.tolerance):
                bound = f"not within {self.tolerance:g} of {wanted:g}"
                yield f"token {position} is at {rate.value:.3f}, {bound}"
        for position, (rate, floor) in enumerate(zip(rates, floors, strict=False)):
            if is_outside(rate, floor, 1):
                yield f"token {position} is at {rate.value:.3f}, below {floor:g}"
