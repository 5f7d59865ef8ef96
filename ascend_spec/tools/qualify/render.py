"""Renders a qualification as text, as JSON and as a picture."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ascend_spec.tools.acceptance.intervals import Estimate
from ascend_spec.tools.acceptance.render import EMULATED, with_interval
from ascend_spec.tools.qualify.ratios import ASSUMED_DRIFT, FIGURES, MEDIAN, P99, SPEED
from ascend_spec.tools.qualify.results import PLAIN, PLUGIN, ROLES, STOCK, Results
from ascend_spec.tools.qualify.verdict import Judgement
from ascend_spec.tools.text import printable, table

FORMAT_VERSION = 1
_PLOT_WIDTH, _PLOT_REACH = 49, 4  # In characters; the largest ratio that it shows.
_LEGEND = """\
Intervals are at 95%, and hold for these prompts.
Latency is a request's time for each token, with its wait for the first."""
_WITHOUT_DRIFT = (
    "No server was measured twice, so the intervals leave out any drift between starts. The "
    f"verdict allows a factor of {ASSUMED_DRIFT:g} for that."
)


def to_json(results: Results) -> dict[str, Any]:
    judged = Judgement(results)
    verdict, reason = judged.verdict()
    audit, comparisons = results.audit, judged.speeds.comparisons
    command = {"command": results.command} if results.command else {}
    drift_note = [_WITHOUT_DRIFT] * any(each.leaves_out_drift for each in comparisons.values())
    return {
        "format_version": FORMAT_VERSION,
        "verdict": f"{verdict} (emulated)" if results.emulated else verdict,
        "reason": reason,
        "settings": command | results.settings,
        "servers": {
            role: {
                "started": runs[0].deployment is not None,
                "start_seconds": runs[0].start_seconds,
                "failure": next(filter(None, (run.failure for run in runs)), None),
                "summary": runs[0].summary,
                "measurements": len(runs),
            }
            for role, runs in results.runs.items()
        },
        "greedy_agreement": {role: asdict(found) for role, found in judged.agreements.items()},
        "audit": audit and audit.to_json(),
        "figures": figures_of(results),
        "ratios": [
            {"concurrency": size, "over": role, **found.figures}
            for (size, role), found in comparisons.items()
        ],
        "never_run": [
            name for line in results.found_by_doctor("never run") for name in line.split(", ")
        ],
        "doctor": results.doctor,
        "notes": [
            *results.notes,
            *drift_note,
            *judged.advice(),
            *([EMULATED] if results.emulated else []),
        ],
        "emulated": results.emulated,
        "complete": results.complete,
    }


def figures_of(results: Results) -> list[dict[str, Any]]:
    """Returns a row for each measurement and concurrency."""
    return [
        {"concurrency": size, "server": role, "rounds": len(rounds)}
        | {"requests": sum(len(each.latencies) for each in rounds)}
        | {name: figure(rounds) for name, figure in FIGURES.items()}
        for size in results.concurrencies
        for role in ROLES
        for run in results.of(role)
        if (rounds := run.rounds.get(size))
    ]


def render(report: dict[str, Any]) -> str:
    """Renders the JSON form, so that the text can hold nothing that the JSON does not."""
    parts = [
        [f"{name}: {value}" for name, value in report["settings"].items()],
        _servers(report),
        [*_agreement(report), _audit(report["audit"]), *_doctor(report)],
        figure_lines(report["figures"]),
        _ratios(report["ratios"]),
        _plot(report["ratios"]),
        [f"note: {note}" for note in report["notes"]],
        [f"verdict: {report['verdict']}: {report['reason'].removesuffix('.')}."],
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in parts if lines)


def _servers(report: dict[str, Any]) -> list[str]:
    lines = []
    for role in ROLES:
        server = report["servers"].get(role) or {"started": False, "failure": "was not tried"}
        seconds = server.get("start_seconds")
        start = f"started in {seconds:.0f} s" if seconds else "was running"
        states = filter(None, [start if server["started"] else None, server["failure"]])
        lines.append(f"{role}: {', and '.join(states) or 'was still starting'}")
        lines += [f"  {line}" for line in server.get("summary", ())]
    return lines


def _agreement(report: dict[str, Any]) -> list[str]:
    return [
        f"greedy replies, {role}: {_equal(found)} of "
        f"{found['replies']} equal those of {PLAIN}, over {found['tokens']:,} tokens"
        + (
            f"; the others part at up to {max(found['gaps']):.2f} in logprob"
            if found["gaps"]
            else ""
        )
        for role, found in report["greedy_agreement"].items()
        if found["replies"]
    ]


def _equal(found: dict[str, Any]) -> int:
    return int(found["replies"] - len(found["gaps"]) - found["other_lengths"] - found["gave_nan"])


def _audit(audit: dict[str, Any] | None) -> str:
    if audit is None:
        return "sampling: not audited"
    seen = f"it would have seen a bias of {audit['smallest_visible_bias']:.3f}"
    return f"sampling: {audit['verdict']}, over {audit['checks'][0]['detail']}; {seen}"


def _doctor(report: dict[str, Any]) -> list[str]:
    if not report["doctor"]:
        return []
    shown = [
        f"doctor, {found['topic']}: {found['detail']}"
        for found in report["doctor"]
        if found["topic"] == "versions"
        or (found["outcome"] != "ok" and found["topic"] not in ("never run", "verdict", "device"))
    ]
    return [*shown, f"never run in our tests: {', '.join(report['never_run']) or 'nothing'}"]


def figure_lines(figures: list[dict[str, Any]]) -> list[str]:
    rows = [
        [
            *(row["server"], str(row["concurrency"]), str(row["requests"])),
            *(
                f"{row[n] * 1000:.1f} ms" if n in (MEDIAN, P99) else f"{row[n]:.2f}"
                for n in FIGURES
            ),
        ]
        for row in figures
    ]
    header = ["server", "concurrency", "requests", *FIGURES]
    return table([header, *rows]).split("\n") if rows else []


def _ratios(ratios: list[dict[str, Any]]) -> list[str]:
    rows = [
        [row["over"], str(row["concurrency"]), *(with_interval(row[name], 2) for name in FIGURES)]
        for row in ratios
    ]
    lines = table([[f"{PLUGIN} over", "concurrency", *FIGURES], *rows]).split("\n")
    return [*lines, *_LEGEND.splitlines()] if rows else []


def _plot(ratios: list[dict[str, Any]]) -> list[str]:
    """Draws each ratio of speeds with its interval, in characters, on a logarithmic scale."""

    def column(ratio: float) -> int:
        share = (math.log(ratio, _PLOT_REACH) + 1) / 2
        return round(min(max(share, 0), 1) * (_PLOT_WIDTH - 1))

    def bar(speed: Estimate) -> str:
        value, low, high = map(column, speed)
        marks = dict.fromkeys(range(low, high + 1), "-") | {column(1): "|", value: "o"}
        return "".join(marks.get(place, " ") for place in range(_PLOT_WIDTH))

    scale = "".join(f"{ratio:<12g}" for ratio in (0.25, 0.5, 1, 2, 4))
    rows = [(f"{row['over']}, at {row['concurrency']}", bar(row[SPEED])) for row in ratios]
    lines = [f"{name:<24}{marks}".rstrip() for name, marks in [(f"{SPEED} over", scale), *rows]]
    return lines if rows else []


def save_plot(report: dict[str, Any], path: Path) -> None:
    from ascend_spec.tools.acceptance.plot import figure_in, margins

    caption = f"{report['verdict']}: {report['reason']}. {EMULATED if report['emulated'] else ''}"
    with figure_in(path, (3.3 * len(FIGURES), 3.8), caption) as figure:
        for place, name in enumerate(FIGURES, start=1):
            axes = figure.add_subplot(1, len(FIGURES), place)
            for role in (STOCK, PLAIN):
                rows = [row for row in report["ratios"] if row["over"] == role]
                sizes = [str(row["concurrency"]) for row in rows]
                found = [row[name] for row in rows]
                values = [ratio.value for ratio in found]
                axes.errorbar(sizes, values, margins(found), marker="o", capsize=3, label=role)
            axes.axhline(1, color="grey", linewidth=0.5)
            axes.set(title=name, xlabel="concurrency")
        figure.axes[0].set_ylabel("the plugin's, as a ratio with its 95% interval")
        figure.axes[0].legend(title="over")
