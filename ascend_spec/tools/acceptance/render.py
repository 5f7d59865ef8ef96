"""Renders a report and its verdicts as text."""

import json
from collections.abc import Mapping, Sequence

from ascend_spec.tools.acceptance.counts import DRAFTS_A_REQUEST, Counts
from ascend_spec.tools.acceptance.intervals import Estimate
from ascend_spec.tools.acceptance.judge import Comparison, Payoff, schedule
from ascend_spec.tools.acceptance.report import Report
from ascend_spec.tools.text import printable, table

_RULE = "-" * 50
EMULATED = "Timings come from the emulator on a CPU, and say nothing about an NPU."


def render(report: Report) -> str:
    parts = []
    if report.counts.drafts:
        parts += [_familiar_lines(report.counts), _positions(report.counts)]
    if report.counts.drafts and report.counts.by_source:
        parts.append(_sources(report.counts))
    if report.counts.drafts and len(report.categories) > 1:
        parts.append(_breakdown("category", report.categories))
    by_traffic = {"kind of request": report.counts.by_kind, "context": report.counts.by_context}
    parts += [_breakdown(name, own) for name, own in by_traffic.items() if len(own) > 1]
    if report.counts.drafts and report.fleet:
        parts.append(_breakdown("replica", {**report.fleet, "total": report.counts}))
    if report.timings:
        rows = [
            [str(timing.batch_size), f"{timing.seconds_per_token * 1000:.2f}"]
            for timing in report.timings
        ]
        timings = table([["batch size", "ms per token"], *rows])
        parts.append(f"{timings}\n{EMULATED}" if report.emulated else timings)
    if report.settings:
        parts.append(printable(settings_line(report.settings)))
    notes = report.notes if report.complete else [*report.notes, "The run did not finish."]
    if notes:
        parts.append("\n".join(f"note: {printable(note)}" for note in notes))
    return "\n\n".join(parts)


def settings_line(settings: Mapping[str, object]) -> str:
    return "; ".join(f"{name}: {value}" for name, value in settings.items())


def render_comparison(comparison: Comparison) -> str:
    verdict = "differ beyond noise" if comparison.differs else "do not differ beyond noise"
    ratios = comparison.time_ratios.items()
    times = ", ".join(f"{ratio:.2f} times as long at batch size {size}" for size, ratio in ratios)
    return (
        f"{printable(comparison.source)} has a mean acceptance length of "
        f"{comparison.mean_acceptance_length:.2f}; this run has {comparison.ratio:.2f} times that. "
        f"The runs {verdict} (p = {comparison.p_value:.2g})."
    ) + (f" A token of this run takes {times}." if times else "")


def render_payoffs(payoffs: Sequence[Payoff], emulated: bool) -> str:
    rows = [
        [
            str(payoff.batch_size),
            f"{payoff.speedup:.2f}x",
            str(payoff.best_k),
            f"{payoff.best_speedup:.2f}x",
        ]
        for payoff in payoffs
    ]
    lines = [table([["batch size", "speed-up", "best K", "estimated at best K"], *rows])]
    if any(payoff.best_k for payoff in payoffs):
        option = json.dumps({"ascend_spec": {"draft_len_schedule": schedule(payoffs)}})
        lines.append(f"--additional-config '{option}'")
        if payoffs[-1].best_k:
            lines.append(unmeasured_note(payoffs[-1].batch_size))
    else:
        lines.append("Speculation pays at none of these batch sizes.")
    return "\n".join([*lines, EMULATED] if emulated else lines)


def unmeasured_note(largest: int) -> str:
    return (
        f"No batch above {largest} was measured, and there this schedule drafts nothing. Measure "
        'larger ones, or use "draft_len_schedule": "auto".'
    )


def with_interval(estimate: Estimate, digits: int = 3) -> str:
    return "{:.{n}f} [{:.{n}f}, {:.{n}f}]".format(*estimate, n=digits)


def _familiar_lines(counts: Counts) -> str:
    """Returns the counts as vLLM's example script spells them, since users' scripts parse that."""
    outputs = "unknown" if counts.output_tokens is None else counts.output_tokens
    return "\n".join(
        [
            _RULE,
            f"total_num_output_tokens: {outputs}",
            f"num_drafts: {counts.drafts}",
            f"num_draft_tokens: {counts.draft_tokens}",
            f"num_accepted_tokens: {counts.accepted}",
            f"mean acceptance length: {counts.mean_length.value:.2f}",
            _RULE,
            *(
                f"acceptance at token {i}: {rate.value:.2f}"
                for i, rate in enumerate(counts.cumulative)
            ),
        ]
    )


def _positions(counts: Counts) -> str:
    rates = enumerate(zip(counts.cumulative, counts.conditional, strict=True))
    rows = [[str(position), *map(with_interval, pair)] for position, pair in rates]
    header = ["token", "cumulative [95%]", "conditional [95%]"]
    text = table([header, *rows, ["length", with_interval(counts.mean_length), ""]])
    if counts.knows_its_spread:
        return f"{text}\nThe intervals come from the spread of {len(counts.by_prompt)} prompts."
    is_counted = counts.requests or counts.by_prompt
    guess = "" if is_counted else f" They take {DRAFTS_A_REQUEST} drafts for one request."
    return f"{text}\nThe intervals are wide, as the spread of the requests is not known.{guess}"


def _sources(counts: Counts) -> str:
    rows = [
        [name, str(drafted), str(accepted), f"{accepted / counts.drafts:.2f}"]
        for name, (drafted, accepted) in counts.by_source.items()
    ]
    return table([["source", "draft tokens", "accepted", "accepted a step"], *rows])


def _breakdown(kind: str, parts: dict[str, Counts]) -> str:
    rows = [
        [
            name,
            str(counts.drafts),
            with_interval(counts.mean_length, 2) if counts.drafts else "",
            " ".join(f"{rate.value:.2f}" for rate in counts.cumulative if counts.drafts),
        ]
        for name, counts in parts.items()
    ]
    return table([[kind, "drafts", "mean length [95%]", "per token"], *rows])
