"""Saves measurements, and joins saved ones for a verdict. Later releases must keep reading them."""

import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from ascend_spec.build import VERSION
from ascend_spec.tools import ToolError
from ascend_spec.tools.files import read_text
from ascend_spec.tools.qualify.results import ROLES, Results, named

FORMAT, FORMAT_VERSION = "ascend-spec measurements", 1


def save(results: Results, path: Path) -> None:
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "build": VERSION}
    path.write_text(json.dumps(header | TypeAdapter(Results).dump_python(results, mode="json")))


def read_together(paths: Sequence[Path]) -> Results:
    """Raises unless the files hold all roles, and were measured with the same requests."""
    parts = {path: _read(path) for path in paths}
    first = parts[paths[0]]
    whole = Results(first.concurrencies, first.settings, complete=True)
    for path, part in parts.items():
        ours, theirs = (p.settings | {"concurrency": p.concurrencies} for p in (first, part))
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise ToolError(
                    f"{paths[0]} and {path} differ in {name}: {ours.get(name)} and "
                    f"{theirs.get(name)}. Measure each deployment with the same flags."
                )
        for role, runs in part.runs.items():
            known = {run.sitting for run in whole.of(role)}
            if any(run.sitting in known for run in runs):  # It would pass for no drift at all.
                whole.note(f"{path} repeats a measurement of another file, which counts once.")
            whole.runs[role] = whole.of(role) + [run for run in runs if run.sitting not in known]
        whole.command, whole.doctor = whole.command or part.command, whole.doctor or part.doctor
        for note in part.notes + ([] if part.complete else [f"The run of {path} was cut short."]):
            whole.note(note)
    if missing := [named(role) for role in ROLES if not whole.of(role)]:
        held = (f"{path} is of {', '.join(map(named, p.runs))}" for path, p in parts.items())
        raise ToolError(
            f"there is no measurement of {' or of '.join(missing)}: {'; '.join(held)}. Start that "
            "deployment, and run `ascend-spec qualify --url URL --save FILE`."
        )
    return whole


def _read(path: Path) -> Results:
    try:
        data = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ToolError(f"{path} is not whole JSON ({error}). Copy it again.") from error
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ToolError(f"{path} was not written by `ascend-spec qualify --save`.")
    if data.get("format_version") != FORMAT_VERSION:
        raise ToolError(f"{path} has a format version that needs a newer ascend-spec.")
    try:
        return TypeAdapter(Results).validate_python(data)
    except ValidationError as error:
        flaw = error.errors()[0]
        place = ".".join(map(str, flaw["loc"]))
        raise ToolError(f"{path} is damaged at {place}: {flaw['msg']}.") from error
