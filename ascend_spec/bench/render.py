"""The benchmark's results as tables."""

from typing import Any

from ascend_spec.tools.text import table


def render(report: dict[str, Any]) -> str:
    heading = (
        "{device}, torch {torch}, host {host}\n"
        "vocabulary {vocab:,}, {num_drafts} drafts, {dtype}".format_map(report)
    )
    parts = ["\n".join([heading, *report["notes"]])]
    if timed := [result for result in report["results"] if result["milliseconds"]]:
        parts.append(f"Milliseconds a step, and times faster than the host\n{_timings(timed)}")
    if counted := [result for result in report["results"] if result["counts"]]:
        title = "Launches, then bytes loaded and peak temporaries over the bytes of the logits"
        parts.append(f"{title}\n{_counts(counted)}")
    return "\n\n".join(parts)


def _timings(results: list[dict[str, Any]]) -> str:
    def cell(name: str, times: dict[str, float]) -> str:
        if name in ("floor", "host") or "host" not in times:
            return f"{times[name]:.2f}"
        return f"{times[name]:.2f} {times['host'] / times[name]:6.1f}x"

    names = sorted(results[0]["milliseconds"], key=lambda name: name not in ("floor", "host"))
    rows = [
        [
            result["case"],
            str(result["batch_size"]),
            *(cell(name, result["milliseconds"]) for name in names),
        ]
        for result in results
    ]
    return table([["case", "batch", *names], *rows])


def _counts(results: list[dict[str, Any]]) -> str:
    def cell(work: dict[str, int], whole: int) -> str:
        loaded, temporary = work["bytes_loaded"] / whole, work["peak_temporary_bytes"] / whole
        return f"{work['launches']} {loaded:6.2f} {temporary:6.2f}"

    rows = [
        [
            result["case"],
            str(result["batch_size"]),
            *(cell(work, result["logits_bytes"]) for work in result["counts"].values()),
        ]
        for result in results
    ]
    return table([["case", "batch", *results[0]["counts"]], *rows])
