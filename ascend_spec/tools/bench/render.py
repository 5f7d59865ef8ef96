"""Renders the benchmark's tables, a line at a time."""

from collections.abc import Callable
from typing import Any

from ascend_spec.build import VERSION
from ascend_spec.tools.bench.run import IN_CLASS

_TITLES = {
    "milliseconds": "Milliseconds a step at best, and times faster than the host",
    "cpu_microseconds": "Microseconds that the CPU takes to queue a step, with the kernels stubbed",
    "counts": "Launches; bytes loaded and peak temporaries, over the bytes of the logits; spread",
}


def heading(report: dict[str, Any]) -> str:
    setting = (
        "{device}, torch {torch}, host {host}\n"
        "vocabulary {vocab:,}, {num_drafts} drafts, {dtype}".format_map(report)
    )
    return "\n".join([f"ascend-spec {VERSION}", setting, *report["notes"]])


class Tables:
    """Writes results as table rows. A table begins with the first result of its kind."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self._write, self._kind = write, ""

    def add(self, result: dict[str, Any], kind: str) -> None:
        cells = {
            name.replace(IN_CLASS, ", class"): _cell(result, kind, name) for name in result[kind]
        }
        if kind != self._kind:
            self._kind = kind
            self._write(f"\n{_TITLES[kind]}\n{_line('case', 'batch', [*cells], kind)}")
        self._write(_line(result["case"], result["batch_size"], [*cells.values()], kind))


def _line(case: str, size: object, cells: list[str], kind: str) -> str:
    width = 26 if kind == "counts" else 17
    return f"{case:<19} {size:>5}" + "".join(f" {cell:>{width}}" for cell in cells)


def _cell(result: dict[str, Any], kind: str, name: str) -> str:
    figures, whole = result[kind], result["logits_bytes"]
    if kind == "counts":
        work = figures[name]
        loaded, temporary = work["bytes_loaded"] / whole, work["peak_temporary_bytes"] / whole
        return f"{work['launches']} {loaded:6.2f} {temporary:5.2f} {work['spread']:5.1f}"
    if kind == "cpu_microseconds":
        return f"{figures[name]:.0f}"
    if name in ("floor", "host") or "host" not in figures:
        return f"{figures[name]:.2f}"
    return f"{figures[name]:.2f} {figures['host'] / figures[name]:6.1f}x"
