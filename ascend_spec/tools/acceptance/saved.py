"""Reads what users save: our report, `/metrics` text, logs, and results of vLLM's own scripts."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ascend_spec.tools import ToolError
from ascend_spec.tools.acceptance import metrics
from ascend_spec.tools.acceptance.counts import Counts
from ascend_spec.tools.acceptance.logs import LogReader
from ascend_spec.tools.acceptance.metrics import Snapshot
from ascend_spec.tools.acceptance.records import folded, json_records
from ascend_spec.tools.acceptance.report import Report, Timing
from ascend_spec.tools.files import decoded, read_lines
from ascend_spec.tools.secrecy import shown_model


def read_saved(paths: Sequence[Path], encoding: str | None = None, apart: bool = False) -> Report:
    """Reads saved files into one report.

    Files add up, but `/metrics` snapshots of one process give their change, unless `apart`.
    """
    report, processes = Report(", ".join(map(str, paths))), list[list[tuple[Path, Snapshot]]]()
    for path in paths:
        with _naming(path):
            found = _read(path, encoding)
        if isinstance(found, Report):
            _merge(report, found, str(path), among_others=len(paths) > 1)
        elif same := next((p for p in processes if not apart and _is_of(found, p)), None):
            same.append((path, found))
        else:
            processes.append([(path, found)])
    for snapshots in processes:
        _add_process(report, snapshots)
    return report


def _read(path: Path, encoding: str | None) -> Report | Snapshot:
    log, counters, as_json, start = LogReader(), [], [], ""
    may_be_json = True
    for number, raw in enumerate(read_lines(path), start=1):
        # Figures are ASCII, which any encoding keeps; UTF-16 only adds zeros.
        line = raw.replace(b"\0", b"").decode(errors="ignore").lstrip("\ufeff").replace("\xa0", " ")
        log.read(number, line)
        if (stripped := line.strip()).startswith(metrics.NAMES):
            counters.append((number, stripped))
        if len(start) < 3:
            start += "".join(stripped[:99].split())
            may_be_json = len(start) < 3 or bool(re.match(r'\[?\{"', start))
        # A container's log is JSON too, and is not kept. Nor is the hole that a rotation leaves.
        if may_be_json and not log.has_entries and (line or start):
            as_json.append(raw)
    if not start:
        raise ToolError(f"{path} is empty.")
    if logged := log.result():
        return _checked(logged)
    if may_be_json and start.startswith(("[", "{")):
        whole = Report(str(path))
        for _, record in json_records([decoded(path, b"".join(as_json), encoding)]):
            _merge(whole, _checked(_from_json(folded(record))), str(path), among_others=False)
        return whole
    if not (snapshot := Snapshot.of_lines(counters)).speculates:
        raise ValueError(
            "no speculative decoding figures. Give /metrics text, a server log, the result of "
            "`vllm bench serve`, or a report"
        )
    _checked(Report("", replicas=snapshot.since(metrics.NOTHING)[0]))
    return snapshot


def _checked(report: Report) -> Report:
    for counts in (report.counts, *report.categories.values(), *report.replicas.values()):
        if counts.flaw:
            raise ValueError(f"its counts cannot be right: {counts.flaw}")
    return report


def _is_of(snapshot: Snapshot, process: list[tuple[Path, Snapshot]]) -> bool:
    return all(other.precedes(snapshot) or snapshot.precedes(other) for _, other in process)


def _add_process(report: Report, found: list[tuple[Path, Snapshot]]) -> None:
    name, snapshots = " and ".join(str(path) for path, _ in found), [snap for _, snap in found]
    in_order = sorted(snapshots, key=lambda later: sum(s.precedes(later) for s in snapshots))
    for earlier, later in itertools.pairwise(
        in_order if found[1:] else [metrics.NOTHING, *in_order]
    ):
        changes, reset = later.since(earlier)
        report.add_engines(name, changes)
        if reset:
            report.note(metrics.RESET_NOTE)
    report.describe(in_order[-1].settings)
    report.note_plugins(name, in_order[-1].has_the_plugin)
    if found[1:] and not in_order[-1].created:
        report.note(
            f"{name} do not say when their process began, and are taken for snapshots of one. If "
            "they are of several, add --replicas."
        )


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ToolError(f"{path}: no {error} in it. Is it a report or a benchmark?") from error
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise ToolError(f"{path}: {error}.") from error


def _merge(report: Report, part: Report, source: str, among_others: bool) -> None:
    prefix = f"{source}, " if among_others else ""
    replicas = {prefix + name: counts for name, counts in part.fleet.items()}
    for name, counts in (replicas or {source: part.counts}).items():
        report.add_engines(name, {"": counts})
    if not any(counts.by_prompt for counts in replicas.values()) and replicas:
        report.add(Counts(by_prompt=part.counts.by_prompt))  # No engine knows its own prompts.
    report.describe(part.settings)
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
        requests=int(data.get("completed", 0)),
    )
    report = Report("vllm bench serve", counts)
    report.describe({"model": shown_model(str(data["model_id"]))} if "model_id" in data else {})
    batch_size = data.get("max_concurrency") or data.get("max_concurrent_requests")
    if batch_size and data.get("mean_tpot_ms"):
        report.timings.append(Timing(int(batch_size), float(data["mean_tpot_ms"]) / 1000, counts))
    return report
