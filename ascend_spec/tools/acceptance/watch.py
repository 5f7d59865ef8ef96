"""Follows live servers' counters until acceptance collapses on one."""

import sys
import time
from collections.abc import Sequence

from ascend_spec.policy.collapse import FEWEST_DRAFTS, collapsed_below
from ascend_spec.tools import ToolError
from ascend_spec.tools.acceptance.counts import Counts
from ascend_spec.tools.acceptance.measure import Source
from ascend_spec.tools.acceptance.metrics import NOTHING, RESET_NOTE
from ascend_spec.tools.acceptance.render import with_interval
from ascend_spec.tools.acceptance.report import Report
from ascend_spec.tools.text import printable

_LOOKS = 10  # A watch looks again and again, so each look must be surer than a single one.


def watch(
    sources: Sequence[Source], report: Report, interval: float, expected: float | None
) -> str:
    """Returns the alarm. `expected` is accepted tokens per draft; by default, the fleet's past."""
    last, past = [source.snapshot() for source in sources], Report("")
    for source, snapshot in zip(sources, last, strict=True):
        if not snapshot.speculates:
            raise ToolError(
                f"{source.name} does not speculate. Start it with --speculative-config."
            )
        past.add_engines(source.name, snapshot.since(NOTHING)[0])
        report.note_plugins(source.name, snapshot.has_the_plugin)
    for note in report.notes:
        _say(note)
    _say(f"watching {report.source}. A line follows each {FEWEST_DRAFTS} drafts. Ctrl-C ends it.")
    recent = Report("")
    while True:
        time.sleep(interval)
        for index, source in enumerate(sources):
            try:
                now = source.snapshot()
            except ToolError as error:
                _say(f"{error} Still watching.")
                continue
            (changes, reset), last[index] = now.since(last[index]), now
            if reset:
                report.note(RESET_NOTE)
            for total in (report, recent):
                total.add_engines(source.name, changes)
        usual = expected
        if usual is None:
            usual = (
                max(c.one_of(len(past.replicas)).mean_length.low for c in past.replicas.values())
                - 1
            )
        for name, window in recent.replicas.items():
            if window.drafts < FEWEST_DRAFTS:
                continue
            length, where = window.mean_length, f" on {name}" if recent.fleet else ""
            _say(
                f"mean acceptance length {with_interval(length, 2)}, {window.drafts} drafts{where}"
            )
            # Drafts that a grammar cut were never verified, and do not count against the drafter.
            floor = collapsed_below(usual)
            verified = window.verified.one_of(_LOOKS * len(recent.replicas)).mean_length
            if window.verified.drafts and verified.high - 1 < floor:
                share = window.by_kind.get("grammar", Counts()).drafts / window.drafts
                grammar = f". {share:.0%} were of requests with a grammar" if share > 0.5 else ""
                return (
                    f"acceptance collapsed{where}: the mean length is {length.value:.2f} over the "
                    f"last {window.drafts} drafts, against {1 + usual:.2f}{grammar}"
                )
            if window.verified.drafts and verified.value - 1 < floor:
                continue  # A few hard requests look like this too, so more must follow.
            if length.value - 1 < floor:
                _say("Most of those were cut before they were verified, as a grammar does.")
            past.add_engines(name, {"": window})
            recent.replicas[name] = Counts()


def _say(text: str) -> None:
    print(time.strftime("%H:%M:%S"), printable(text), file=sys.stderr, flush=True)
