"""The report's charts, each as a PNG data URL. An image runs no script, whatever its labels say."""

import base64
import io
import warnings
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from tuner.report.findings import Findings

_BLUE, _GREY = "#1f6fb2", "#777777"
_MOST_KNOBS = 8


def _data_url(figure: Figure) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about glyphs that the font lacks
        figure.savefig(file, format="png", dpi=130)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def speed_ups(names: Sequence[str], ratios: Sequence[float]) -> str:
    figure = Figure(figsize=(10, 0.8 + 0.26 * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(range(len(names)), ratios, color=_BLUE), fmt="%.2f", padding=3)
    axes.set_yticks(range(len(names)), [name[:40] for name in names], parse_math=False)
    axes.axvline(1, color=_GREY, linestyle="--", linewidth=1)
    axes.set(xlabel="Times as fast as the default config", ylim=(len(names) - 0.4, -0.6))
    return _data_url(figure)


def search(found: Findings) -> str:
    figure = Figure(figsize=(12, 3.2))
    figure.subplots_adjust(0.07, 0.16, 0.98, 0.9, wspace=0.5)
    panels = (
        ("Best time against trials", _progress, found.best_so_far),
        ("Which knobs mattered", _knobs, found.knobs),
        ("Predicted against measured", _predictions, found.predictions),
    )
    for axes, (title, draw, data) in zip(figure.subplots(1, 3), panels, strict=True):
        axes.set_title(title, fontsize=11)
        if data:
            draw(axes, found)
        else:
            axes.text(0.5, 0.5, "Too few trials", ha="center", color=_GREY)
            axes.set_axis_off()
    return _data_url(figure)


def _progress(axes: Axes, found: Findings) -> None:
    trials, seconds = zip(*found.best_so_far, strict=True)
    axes.plot(trials, seconds, drawstyle="steps-post", color=_BLUE, marker="." if len(trials) < 10 else "")
    if found.default_seconds:
        axes.axhline(found.default_seconds, color=_GREY, linestyle="--", linewidth=1, label="default")
        axes.legend(frameon=False, loc="lower left")
    axes.set(xlabel="Trials", ylim=(0, 1.1 * max(*seconds, found.default_seconds or 0)))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.yaxis.set_major_formatter(EngFormatter("s"))


def _knobs(axes: Axes, found: Findings) -> None:
    names, shares = zip(*list(found.knobs.items())[:_MOST_KNOBS][::-1], strict=True)
    axes.barh(range(len(names)), shares, color=_BLUE)
    axes.set_yticks(range(len(names)), [name[:18] for name in names], parse_math=False)
    axes.set_xlabel("Share of the differences in time")
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))


def _predictions(axes: Axes, found: Findings) -> None:
    predicted, measured = zip(*found.predictions, strict=True)
    ends = 0.9 * min(*predicted, *measured), 1.1 * max(*predicted, *measured)
    axes.loglog(ends, ends, color=_GREY, linestyle="--", linewidth=1)
    axes.scatter(measured, predicted, 12, _BLUE, alpha=0.6)
    axes.set(xlabel="Measured", ylabel="Predicted", xlim=ends, ylim=ends)
    span = ends[1] / ends[0]
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4) if span < 4 else LogLocator(subs=(1, 2, 5) if span < 40 else (1,)))
        axis.set_major_formatter(EngFormatter("s"))
        axis.set_minor_formatter(NullFormatter())
