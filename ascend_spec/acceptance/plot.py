"""A report as a picture."""

from pathlib import Path

from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ascend_spec.acceptance.counts import Counts, Estimate
from ascend_spec.acceptance.report import Report
from ascend_spec.tools import ToolError
from ascend_spec.tools.text import printable

_CHINESE_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Zen Hei", "SimHei")


def save_plot(report: Report, other: Report | None, path: Path) -> None:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    fonts = ["DejaVu Sans", *(name for name in _CHINESE_FONTS if name in installed)]
    # A category such as "$5 or $6" is not a formula.
    with rc_context({"text.parse_math": False, "svg.fonttype": "none", "font.family": fonts}):
        panels = 1 + (len(report.categories) > 1)
        height = max(4.0, 0.3 * len(report.categories))
        figure = Figure(figsize=(5.5 * panels, min(height, 40)), layout="constrained")
        _draw_positions(figure.add_subplot(1, panels, 1), report, other)
        if panels > 1:
            _draw_categories(figure.add_subplot(1, panels, 2), report.categories)
        try:
            figure.savefig(path, dpi=150)
        except OSError as error:
            raise ToolError(f"cannot write {path}: {error.strerror}.") from error


def _draw_positions(axes: Axes, report: Report, other: Report | None) -> None:
    series = {"cumulative": report.counts.cumulative, "conditional": report.counts.conditional}
    if other is not None:
        series[f"cumulative, {_label(other.source)}"] = other.counts.cumulative
    for label, rates in series.items():
        values = [rate.value for rate in rates]
        axes.errorbar(
            range(len(rates)), values, _margins(rates), marker="o", capsize=3, label=label
        )
    axes.set(xlabel="draft token", ylabel="acceptance rate, with 95% interval", ylim=(0, 1.02))
    axes.set_xticks(range(max(map(len, series.values()))))
    axes.set_title(f"Mean acceptance length {report.counts.mean_length.value:.2f}")
    axes.legend()


def _draw_categories(axes: Axes, categories: dict[str, Counts]) -> None:
    lengths = [counts.mean_length for counts in categories.values()]
    rows = range(len(lengths))
    axes.barh(rows, [length.value for length in lengths], xerr=_margins(lengths), capsize=3)
    axes.set_yticks(rows, [_label(name) for name in categories])
    axes.invert_yaxis()
    axes.set(xlabel="mean acceptance length", title="By category")


def _margins(estimates: list[Estimate]) -> list[list[float]]:
    below = [max(0, estimate.value - estimate.low) for estimate in estimates]
    return [below, [max(0, estimate.high - estimate.value) for estimate in estimates]]


def _label(text: str) -> str:
    return printable(text if len(text) <= 32 else f"{text[:15]}…{text[-16:]}")
