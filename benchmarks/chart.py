"""The chart that the README shows: each peer's time as a multiple of ours, and its memory."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from benchmarks.harness import Timing

PATH = Path(__file__).parent.parent / "docs" / "performance.png"
_COLORS = "black", "#56B4E9", "#0072B2", "#D55E00", "#009E73", "#CC79A7"
_MARKERS = "Pos^D"

Results = Mapping[str, Mapping[str, Timing]]


def draw(results: Results, sizes: Mapping[str, float]) -> None:
    """`results` has the timings of each work, and `sizes` the bytes of a step, with ours first."""
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(5, 2))
    _times(left, results, list(sizes))
    gigabytes = [size / 1000 for size in sizes.values()]
    bars = right.barh(list(sizes), gigabytes, color=_COLORS)
    right.bar_label(bars, [f"{size:.3g}" for size in gigabytes], padding=3)
    right.set_xlabel("GB for a million Atari steps")
    right.margins(x=0.15)
    for axes in left, right:
        axes.invert_yaxis()
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(sizes), frameon=False)
    figure.savefig(PATH, dpi=110)


def _times(axes: Axes, results: Results, names: list[str]) -> None:
    ours, *others = names
    axes.axvline(1, color=_COLORS[0], label=ours)
    for name, color, marker in zip(others, _COLORS[1:], _MARKERS, strict=True):
        points = [
            (times[name].median / times[ours].median, row)
            for row, times in enumerate(results.values())
            if name in times
        ]
        axes.scatter(*zip(*points, strict=True), color=color, marker=marker, label=name, zorder=3)
    labels = [f"{work} ({times[ours].median * 1e6:,.1f} µs)" for work, times in results.items()]
    axes.set_yticks(range(len(results)), labels)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20, 50, 100])
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.set_xlabel(f"time per call, as a multiple of {ours}'s; further right is slower")
    axes.grid(color="0.9")
