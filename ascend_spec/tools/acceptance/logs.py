"""Parses the figures in terminal output: vLLM's log lines, and the summaries that scripts print."""

import re
from collections import defaultdict
from dataclasses import replace

from ascend_spec.policy.collapse import FEWEST_DRAFTS, collapsed_below
from ascend_spec.tools.acceptance.counts import Counts
from ascend_spec.tools.acceptance.report import Report, Timing

MARK = "SpecDecoding"
_WRAPPED_LINES, _MAX_FALLS = 8, 5
# Colours, as they are or escaped; any break of a line; the marks of a quote or of emphasis.
_DRESSING = re.compile(r"(?:\x1b|\\u001b|\\x1b|\^\[|␛)?\[[\d;]*m|\\n|[\s>|│*`]")
_TIME = re.compile(r"\d\d-\d\d \d\d:\d\d:\d\d")
_ENTRY = re.compile(
    r"length:(?P<length>[\d.]+),.*?Accepted:(?P<accepted>\d+)tokens,Drafted:(?P<drafted>\d+)tokens,"
    r"(?:\w+:\d+tokens,)*Per-positionacceptancerate:(?P<rates>[01]\.\d{3}(?:,[01]\.\d{3})*)"
    r"(?P<goes_on>,Avg)?"
)
# The example script's names, which we print too, and those of `vllm bench serve`.
_SUMMARY_NAMES = {
    **dict.fromkeys(("num_drafts", "Drafts"), "drafts"),
    **dict.fromkeys(("num_draft_tokens", "Draft tokens"), "draft tokens"),
    **dict.fromkeys(("num_accepted_tokens", "Accepted tokens"), "accepted tokens"),
    **dict.fromkeys(("total_num_output_tokens", "Total generated tokens"), "output"),
    "Successful requests": "requests",
    "Maximum request concurrency": "batch size",
    "Mean TPOT (ms)": "ms",
}
_SUMMARY_LINE = re.compile(
    rf"[\s>|]*({'|'.join(map(re.escape, _SUMMARY_NAMES))}|(acceptance at token|Position) \d+)"
    r":\s*(\d+\.?\d*)\s*$"
)


class LogReader:
    """Reads a log one line at a time, and keeps only sums."""

    def __init__(self) -> None:
        self.has_entries = False
        self._logged, self._summed = Report(""), Report("")
        self._entry: list[str] = []
        self._entry_line, self._cut_lines = 0, list[int]()
        self._falls, self._entry_time = Falls(), ""
        self._summary: dict[str, list[float]] = defaultdict(list)

    def read(self, number: int, line: str) -> None:
        if MARK in line:
            before, *entries = line.split(MARK)
            if self._entry:
                self._entry.append(before)
            for entry in entries:
                self._end_entry()
                self._entry, self._entry_line, self.has_entries = [entry], number, True
                self._entry_time = "".join(
                    f" ({time})" for time in _TIME.findall(before[-200:])[-1:]
                )
        elif self._entry:
            self._entry.append(line)
            if len(self._entry) > _WRAPPED_LINES:
                self._end_entry()
        if len(line) < 100 and (found := _SUMMARY_LINE.match(line)):
            name = _SUMMARY_NAMES.get(found[1], "rates")
            if name != "rates" and name in self._summary:
                self._end_summary()
            self._summary[name].append(float(found[3]) / (100 if found[2] == "Position" else 1))

    def result(self) -> Report | None:
        """Returns the report of what was read, if any, preferring summaries to log lines.

        A summary counts the same drafts as the log lines before it, and counts them exactly.
        """
        self._end_entry()
        self._end_summary()
        if self._summed.counts.drafts or self._summed.timings:
            return self._summed
        if not self._logged.counts.drafts:
            if self._cut_lines:
                raise ValueError(f'no whole "{MARK} metrics:" line')
            return None
        for number in self._cut_lines:
            self._logged.note(f"Line {number} of the log is cut short, and left out.")
        for note in self._falls.notes():
            self._logged.note(note)
        self._logged.note(
            "A log does not count drafts; their number comes from its rounded rates. It cannot "
            "show the steps of an interval in which a grammar cut every draft. /metrics counts "
            "those, so its mean length can be lower, and fail a gate that the log passes."
        )
        return self._logged

    def _end_entry(self) -> None:
        text, self._entry = _DRESSING.sub("", "".join(self._entry)[:4000]), []
        if not text.startswith("metrics:"):
            return
        found = _ENTRY.search(text)
        rates = [float(rate) for rate in found["rates"].split(",")] if found else []
        # The line of 2025 ends with its rates, so only their sum shows that none is missing.
        if found and (found["goes_on"] or abs(1 + sum(rates) - float(found["length"])) < 0.011):
            accepted, drafted = int(found["accepted"]), int(found["drafted"])
            drafts = _drafts_behind(accepted, drafted, rates)
            self._logged.add(interval := _counts(drafts, drafted, accepted, rates, None))
            self._falls.add(interval, f"line {self._entry_line}{self._entry_time}")
        elif len(self._cut_lines) < 10:
            self._cut_lines.append(self._entry_line)

    def _end_summary(self) -> None:
        summary, self._summary = self._summary, defaultdict(list)
        names, counts = ("drafts", "draft tokens", "accepted tokens"), Counts()
        if any(name in summary for name in names):
            if missing := [name for name in names if name not in summary]:
                raise ValueError(f"a summary lacks its number of {missing[0]}")
            drafts, drafted, accepted = (int(summary[name][0]) for name in names)
            outputs = next(map(int, summary["output"]), None)
            counts = _counts(drafts, drafted, accepted, summary["rates"], outputs)
            self._summed.add(counts := replace(counts, requests=int(sum(summary["requests"]))))
            self._summed.note("The counts by position come from a summary's rounded rates.")
        if summary["batch size"] and summary["ms"]:
            timing = Timing(int(summary["batch size"][0]), summary["ms"][0] / 1000, counts)
            self._summed.timings.append(timing)


def _counts(
    drafts: int, drafted: int, accepted: int, rates: list[float], outputs: int | None
) -> Counts:
    return Counts(drafts, drafted, accepted, tuple(round(rate * drafts) for rate in rates), outputs)


def _drafts_behind(accepted: int, drafted: int, rates: list[float]) -> int:
    """Estimates the number of drafts, as full-length ones where that fits the rounded rates."""
    full = -(-drafted // len(rates))
    if not sum(rates) or abs(accepted / max(full, 1) - sum(rates)) <= 0.0005 * len(rates):
        return full
    return round(accepted / sum(rates))


class Falls:
    """Finds where acceptance collapsed, in a series of intervals. It keeps only sums."""

    def __init__(self) -> None:
        self._past, self._low, self._where, self._told = Counts(), Counts(), "", list[str]()

    def add(self, interval: Counts, where: str) -> None:
        verified, past = interval.verified, self._past.mean_length
        is_low = verified.mean_length.value - 1 < collapsed_below(past.low - 1)
        if is_low and self._past.drafts >= FEWEST_DRAFTS:
            self._where = self._where if self._low.drafts else where
            self._low += verified
        elif verified.drafts:
            self._told += self._tell(f"It rose again at {where}.")
            self._past, self._low = self._past + verified, Counts()

    def notes(self) -> list[str]:
        return self._told + self._tell("It had not risen by the end.")

    def _tell(self, outcome: str) -> list[str]:
        low, past = self._low.mean_length, self._past.mean_length
        is_sure = self._low.drafts >= FEWEST_DRAFTS and low.high - 1 < collapsed_below(past.low - 1)
        lengths = f"from a mean length of {past.value:.2f} to {low.value:.2f}"
        told = f"Acceptance fell at {self._where}, {lengths}. {outcome}"
        return [told] if is_sure and len(self._told) < _MAX_FALLS else []
