"""Renders the results as one table, as JSON and as a picture."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from ascend_spec.tools.acceptance.intervals import Estimate
from ascend_spec.tools.acceptance.render import EMULATED, settings_line, with_interval
from ascend_spec.tools.text import printable, table
from ascend_spec.tools.tune.advice import Advice
from ascend_spec.tools.tune.results import Results, Row, Setting

FORMAT_VERSION = 1
_LEGEND = """\
Intervals are at 95%. = cannot be told apart from the fastest. A rule's name means sampled drafts.
Speeds compare the settings on these requests. Other requests would move them all.
The time to the first token is by K, and needs three sets of requests.
K=3+4 is 3 passes of the drafter and 4 looked-up drafts.
At K=0 the drafter still runs once a step."""


def render(results: Results, advice: Advice) -> str:
    header = ["concurrency", "rank", "K", "drafts", "mean length", "tokens a second"]
    lines = [[*header, "ms to first token", "ms a token"]]
    for concurrency in results.turns:
        rows = results.ranked(concurrency)
        lines += [_cells(row, rank, rows[0]) for rank, row in enumerate(rows, start=1)]
    remarks = [*results.notes, *advice.reasons]
    if results.emulated:
        remarks.append(EMULATED)
    if not results.complete:
        remarks.append("The run did not finish.")
    parts = [printable(settings_line(results.settings)), table(lines), _LEGEND]
    parts.append("\n".join(f"note: {printable(remark)}" for remark in remarks))
    parts.append(f"Serve with:\n{advice.flags}" if advice.flags else "No flags are recommended.")
    return "\n\n".join(filter(None, parts))


def to_json(results: Results, advice: Advice) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "settings": results.settings,
        "rows": [
            {**asdict(row), "setting": row.setting._asdict()}
            for concurrency in results.turns
            for row in results.ranked(concurrency)
        ],
        "speedups_over_no_speculation": results.speedups(),
        "flags": advice.flags,
        "notes": [*results.notes, *advice.reasons],
        "emulated": results.emulated,
        "complete": results.complete,
    }


def save_plot(results: Results, path: Path) -> None:
    from ascend_spec.tools.acceptance.plot import figure_in, margins

    tables = [rows for rows in map(results.ranked, results.turns) if rows]
    caption = f"{settings_line(results.settings)}. {EMULATED if results.emulated else ''}"
    with figure_in(path, (max(4.2 * len(tables), 5.5), 4.0), caption) as figure:
        for place, rows in enumerate(tables, start=1):
            axes, rows = figure.add_subplot(1, len(tables), place), sorted(rows, key=_by_setting)
            base = rows[0]
            for drafts in dict.fromkeys(map(_curve_of, results.tried)):
                ours = [row for row in rows if _curve_of(row.setting) == drafts]
                gains = [
                    _scaled(row.tokens_per_second, 1 / base.tokens_per_second.value) for row in ours
                ]
                lengths = [row.setting.length for row in ours]
                values = [gain.value for gain in gains]
                axes.errorbar(lengths, values, margins(gains), marker="o", capsize=3, label=drafts)
            axes.axhline(1, color="grey", linewidth=0.5)
            axes.set_xticks(sorted({row.setting.length for row in rows}))
            axes.set(xlabel="K", ylabel=f"speed-up over K={base.setting.length}, with 95% interval")
            axes.set_title(f"Concurrency {base.concurrency}")
            axes.legend()


def _curve_of(setting: Setting) -> str:
    passes = f"{setting.shape.passes}+lookup, " if setting.lookups else ""
    return passes + setting.drafts


def _by_setting(row: Row) -> Setting:
    return row.setting


def _cells(row: Row, rank: int, best: Row) -> list[str]:
    wait = row.seconds_to_first_token
    return [
        str(row.concurrency),
        str(rank) if row is best or best.surely_beats(row) else f"={rank}",
        str(row.setting.shape),
        row.setting.drafts if row.setting.length else "none",
        with_interval(row.mean_length, 2),
        with_interval(row.tokens_per_second, 1),
        with_interval(_scaled(wait, 1000), 0) if wait else "-",
        with_interval(_scaled(row.seconds_per_token, 1000), 1),
    ]


def _scaled(estimate: Estimate, factor: float) -> Estimate:
    return Estimate(*(factor * part for part in estimate))
