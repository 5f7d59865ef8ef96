"""Follows a live server's counters until acceptance collapses."""

import sys
import time

from ascend_spec.acceptance.counts import Counts
from ascend_spec.acceptance.measure import Source
from ascend_spec.acceptance.metrics import RESET_NOTE
from ascend_spec.acceptance.render import with_interval
from ascend_spec.acceptance.report import Report
from ascend_spec.tools import ToolError

WINDOW_DRAFTS = 200
COLLAPSED_SHARE = 0.5
# A server that was broken from its start has no better past to fall from.
DEAD_BELOW = 0.05


def watch(source: Source, report: Report, interval: float, expected: float | None) -> str:
    """Returns the alarm. `expected` is accepted tokens per draft; by default, the server's past."""
    last, window = source.snapshot(), Counts()
    if not last.speculates:
        raise ToolError(f"{report.source} does not speculate. Start it with --speculative-config.")
    past = last.total
    while True:
        time.sleep(interval)
        try:
            now = source.snapshot()
        except ToolError as error:
            _say(f"{error} Still watching.")
            continue
        (change, reset), last = now.since(last), now
        if reset:
            report.note(RESET_NOTE)
        report.add(change)
        window += change
        if window.drafts < WINDOW_DRAFTS:
            continue
        _say(
            f"mean acceptance length {with_interval(window.mean_length, 2)}, {window.drafts} drafts"
        )
        usual = past.mean_length.low - 1 if expected is None else expected
        if window.mean_length.high - 1 < max(COLLAPSED_SHARE * usual, DEAD_BELOW):
            return (
                f"acceptance collapsed: the mean length is {window.mean_length.value:.2f} over the "
                f"last {window.drafts} drafts, against {1 + usual:.2f}"
            )
        past, window = past + window, Counts()


def _say(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)
