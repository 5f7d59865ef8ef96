"""Finds where acceptance fell, in a series of intervals. It keeps only sums."""

from ascend_spec.tools.acceptance.counts import Counts

_SHARE_OF_THE_PAST, _FEWEST_DRAFTS, _MOST_TOLD = 0.5, 200, 5


class Falls:
    def __init__(self) -> None:
        self._past, self._low, self._where, self._told = Counts(), Counts(), "", list[str]()

    def add(self, interval: Counts, where: str) -> None:
        verified, past = interval.verified, self._past.mean_length
        is_low = verified.mean_length.value - 1 < _SHARE_OF_THE_PAST * (past.low - 1)
        if is_low and self._past.drafts >= _FEWEST_DRAFTS:
            self._where = self._where if self._low.drafts else where
            self._low += verified
        elif verified.drafts:
            self._told += self._tell(f"It rose again at {where}.")
            self._past, self._low = self._past + verified, Counts()

    def notes(self) -> list[str]:
        return self._told + self._tell("It had not risen by the end.")

    def _tell(self, outcome: str) -> list[str]:
        low, past = self._low.mean_length, self._past.mean_length
        is_sure = self._low.drafts >= 20 and low.high - 1 < _SHARE_OF_THE_PAST * (past.low - 1)
        lengths = f"from a mean length of {past.value:.2f} to {low.value:.2f}"
        told = f"Acceptance fell at {self._where}, {lengths}. {outcome}"
        return [told] * (is_sure and len(self._told) < _MOST_TOLD)
