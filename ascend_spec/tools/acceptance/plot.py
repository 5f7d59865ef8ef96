"""Draws a report as a picture."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ascend_spec.tools import ToolError
from ascend_spec.tools.acceptance.counts import Counts
from ascend_spec.tools.acceptance.intervals import Estimate
from ascend_spec.tools.acceptance.render import settings_line
from ascend_spec.tools.acceptance.report import Report
from ascend_spec.tools.text import printable

_CHINESE_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Zen Hei", "SimHei")


@contextmanager
def figure_in(path: Path, size: tuple[float, float], caption: str) -> Iterator[Figure]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    fonts = ["DejaVu Sans", *(name for name in _CHINESE_FONTS if name in installed)]
    # A category such as "$5 or $6" is not a formula.
    with rc_context({"text.parse_math": False, "svg.fonttype": "none", "font.family": fonts}):
        figure = Figure(figsize=size, layout="constrained")
        figure.supxlabel(textwrap.fill(printable(caption), int(17 * size[0])), fontsize=7)
        yield figure
        try:
            figure.savefig(path, dpi=150)
        except OSError as error:
            raise ToolError(f"cannot write {path}: {error.strerror}.") from error


def save_plot(report: Report, others: Sequence[Report], path: Path) -> None:
    breakdowns = {"category": report.categories, "replica": report.fleet}
    breakdowns = {kind: parts for kind, parts in breakdowns.items() if len(parts) > 1}
    panels, rows = 1 + len(breakdowns), max(map(len, breakdowns.values()), default=0)
    size = 5.5 * panels, min(max(4.3, 0.3 * rows), 40)
    with figure_in(path, size, settings_line(report.settings) or report.source) as figure:
        _draw_positions(figure.add_subplot(1, panels, 1), report, others)
        for place, (kind, parts) in enumerate(breakdowns.items(), start=2):
            _draw_parts(figure.add_subplot(1, panels, place), kind, parts)


def _draw_positions(axes: Axes, report: Report, others: Sequence[Report]) -> None:
    series = {"cumulative": report.counts.cumulative, "conditional": report.counts.conditional}
    for other in others:
        series[f"cumulative, {_label(other.source)}"] = other.counts.cumulative
    for label, rates in series.items():
        values = [rate.value for rate in rates]
        axes.errorbar(range(len(rates)), values, margins(rates), marker="o", capsize=3, label=label)
    axes.set(xlabel="draft token", ylabel="acceptance rate, with 95% interval", ylim=(0, 1.02))
    axes.set_xticks(range(max(map(len, series.values()))))
    axes.set_title(f"Mean acceptance length {report.counts.mean_length.value:.2f}")
    axes.legend()


def _draw_parts(axes: Axes, kind: str, parts: dict[str, Counts]) -> None:
    lengths = [counts.mean_length for counts in parts.values()]
    rows = range(len(lengths))
    axes.barh(rows, [length.value for length in lengths], xerr=margins(lengths), capsize=3)
    axes.set_yticks(rows, [_label(name) for name in parts])
    axes.invert_yaxis()
    axes.set(xlabel="mean acceptance length", title=f"By {kind}")


def margins(estimates: list[Estimate]) -> list[list[float]]:
    below = [max(0, estimate.value - estimate.low) for estimate in estimates]
    return [below, [max(0, estimate.high - estimate.value) for estimate in estimates]]


def _label(text: str) -> str:
    return printable(text if len(text) <= 32 else f"{text[:15]}…{text[-16:]}")
