"""The chart that the README shows: each peer's time as a multiple of ours."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from benchmarks.harness import Timing

PATH = Path(__file__).parent.parent / "docs" / "performance.png"
_STYLES = ("#0072B2", "o"), ("#D55E00", "s"), ("#009E73", "^"), ("#CC79A7", "D")


def draw(results: Mapping[str, Mapping[str, Timing]], names: Sequence[str]) -> None:
    """`results` holds each library's timing for each work. The first of `names` is ours."""
    ours, *peers = names
    figure = Figure(figsize=(8.5, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", label=ours)
    for peer, (color, marker) in zip(peers, _STYLES, strict=True):
        points = [
            (times[peer].median / times[ours].median, row)
            for row, times in enumerate(results.values())
            if peer in times
        ]
        axes.scatter(*zip(*points, strict=True), color=color, marker=marker, label=peer, zorder=3)
    labels = [f"{work} ({times[ours].median * 1e6:,.1f} µs)" for work, times in results.items()]
    axes.set_yticks(range(len(results)), labels)
    axes.invert_yaxis()
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20, 50, 100])
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.set_xlabel(f"time per call, as a multiple of {ours}'s; further right is slower")
    axes.grid(color="0.9")
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(names), frameon=False)
    figure.savefig(PATH, dpi=130)
