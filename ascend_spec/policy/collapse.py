"""Defines a collapse of acceptance, for the server's log, `acceptance` and the alert rule."""

FEWEST_DRAFTS = 200  # Fewer show no collapse.
NEAR_ZERO, SHARE_OF_THE_PAST = 0.1, 0.5
_WINDOW_DRAFTS = 500  # The log's alarm has no interval to go by, so it waits for more.


def collapsed_below(usual: float) -> float:
    """Returns the accepted tokens for each draft below which a drafter has collapsed."""
    return max(NEAR_ZERO, SHARE_OF_THE_PAST * usual)


class CollapseAlarm:
    """Reports, once, that acceptance is near zero or far below what it was."""

    def __init__(self) -> None:
        self._drafts = self._accepted = self._past_drafts = self._past_accepted = 0
        self._has_rung = False

    def add(self, drafts: int, accepted: int) -> str | None:
        """Counts a step's drafts. Returns a warning with likely causes if the alarm rings."""
        self._drafts += drafts
        self._accepted += accepted
        if self._has_rung or self._drafts < _WINDOW_DRAFTS:
            return None
        rate, past = self._accepted / self._drafts, self._past_accepted / max(self._past_drafts, 1)
        found = f"the last {self._drafts:,} drafts gained {rate:.2f} tokens each"
        self._past_drafts += self._drafts
        self._past_accepted += self._accepted
        self._drafts = self._accepted = 0
        self._has_rung = rate < collapsed_below(past)
        if not self._has_rung:
            return None
        if past > NEAR_ZERO:
            return (
                f"acceptance has collapsed: {found}, and earlier ones {past:.2f}. Likely causes: "
                "traffic unlike the drafter's training, contexts longer than it was trained on, or "
                "new target weights beside an old drafter."
            )
        return (
            f"almost no draft is accepted: {found}. Likely causes: a drafter made for another "
            "model or tokenizer, MTP weights that are missing or badly quantised, a very high "
            "temperature, or strict grammars."
        )
