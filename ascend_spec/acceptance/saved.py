"""What users save: our JSON report, `/metrics` text, server logs and `vllm bench serve` JSON."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ascend_spec.acceptance.counts import Counts
from ascend_spec.acceptance.metrics import RESET_NOTE, Snapshot
from ascend_spec.acceptance.records import folded, json_records
from ascend_spec.acceptance.report import Report, Timing
from ascend_spec.tools import ToolError
from ascend_spec.tools.text import read_text

_LOG_MARK = "SpecDecoding metrics:"
_LOG_FIGURES = re.compile(
    r"Accepted:\s+(\d+)\s+tokens,\s+Drafted:\s+(\d+)\s+tokens,\s+(?:\w+:\s+\d+\s+tokens,\s+)*"
    r"Per-position acceptance rate:\s+((?:[01]\.\d+,\s+)+)Avg"
)


def read_saved(paths: Sequence[Path]) -> Report:
    """Files add up, except that several `/metrics` snapshots give the change between them."""
    report, snapshots = Report(", ".join(map(str, paths))), []
    for path in paths:
        text = read_text(path)
        as_log = text.replace("\N{NO-BREAK SPACE}", " ")  # Copied from a web console.
        with _naming(path):
            if _LOG_MARK in as_log:
                _add_log(report, as_log)
            elif re.match(r'\s*\[?\s*\{\s*"', text):
                for _, record in json_records(text):
                    _merge(report, _from_json(folded(record)))
            elif (snapshot := Snapshot.parse(text)).speculates:
                snapshots.append(snapshot)
            else:
                raise ValueError(
                    "no speculative decoding figures. Give /metrics text, a server log, "
                    "`vllm bench serve` JSON or a --json report"
                )
    if len(snapshots) == 1:
        report.add(snapshots[0].total)
    for earlier, later in itertools.pairwise(snapshots):
        change, reset = later.since(earlier)
        report.add(change)
        if reset:
            report.note(RESET_NOTE)
    return report


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ToolError(f"{path}: no {error} in it. Is it a report or a benchmark?") from error
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise ToolError(f"{path}: {error}.") from error


def _merge(report: Report, part: Report) -> None:
    report.add(part.counts)
    for name, counts in part.categories.items():
        report.categories[name] = report.categories.get(name, Counts()) + counts
    report.timings += part.timings
    report.emulated |= part.emulated
    report.complete &= part.complete
    for note in part.notes:
        report.note(note)


def _from_json(data: dict[str, Any]) -> Report:
    if "format_version" in data:
        return Report.from_json(data)
    drafts = int(data.get("spec_decode_num_drafts", 0))
    rates = data.get("spec_decode_per_position_acceptance_rates", [])
    counts = Counts(
        drafts,
        int(data.get("spec_decode_draft_tokens", 0)),
        int(data.get("spec_decode_accepted_tokens", 0)),
        tuple(round(float(rate) * drafts) for rate in rates),
        int(data["total_output_tokens"]),
    )
    report = Report("vllm bench serve", counts)
    batch_size = data.get("max_concurrency") or data.get("max_concurrent_requests")
    if batch_size and data.get("mean_tpot_ms"):
        report.timings.append(Timing(int(batch_size), float(data["mean_tpot_ms"]) / 1000, counts))
    return report


def _add_log(report: Report, text: str) -> None:
    before, *entries = text.split(_LOG_MARK)
    line, whole = before.count("\n") + 1, 0
    for entry in entries:
        if found := _LOG_FIGURES.search(entry):
            accepted, drafted = int(found[1]), int(found[2])
            rates = [float(rate) for rate in found[3].split(",")[:-1]]
            drafts = _drafts_behind(accepted, drafted, rates)
            per_position = tuple(round(rate * drafts) for rate in rates)
            report.add(Counts(drafts, drafted, accepted, per_position, None))
            whole += 1
        else:
            report.note(f"Line {line} of the log is cut short, and left out.")
        line += entry.count("\n")
    if not whole:
        raise ValueError(f'no whole "{_LOG_MARK}" line')
    report.note("A log does not count drafts; their number is worked out from its rounded rates.")


def _drafts_behind(accepted: int, drafted: int, rates: list[float]) -> int:
    """Drafts of full length, where that fits the rates as they were rounded."""
    full = -(-drafted // len(rates))
    if not sum(rates) or abs(accepted / max(full, 1) - sum(rates)) <= 0.0005 * len(rates):
        return full
    return round(accepted / sum(rates))
