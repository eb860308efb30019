"""Draw learning curves. Runs that differ only in their seed share a line and a band."""

import argparse
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from agents.commands import common
from agents.runs import layout
from agents.runs.directory import RunDirectory
from replay.util import checks

Curve = tuple[np.ndarray, np.ndarray]  # training steps, and the metric after them

# Settings that do not make a run a different experiment.
_INCIDENTAL = re.compile(r"[\w./]+\.(seed|num_iterations|storage_dir) =|#")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run, or a directory of runs")
    parser.add_argument(
        "--out", default="curves.png", metavar="FILE", help="(default: %(default)s)"
    )
    parser.add_argument(
        "--metric",
        help="a key of metrics.jsonl (default: eval_average_return, or else train_average_return)",
    )
    parser.add_argument("--title", default="")
    parser.add_argument(
        "--baseline", type=float, metavar="Y", help="draw a dashed line, such as a random policy's"
    )


def run(arguments: argparse.Namespace) -> None:
    path = common.output_path(arguments.out, [".png", ".svg", ".pdf"])
    groups = group_by_settings([run for name in arguments.runs for run in _runs_at(name)])
    metrics = {run: run.read_metrics() for runs in groups.values() for run in runs}
    evaluated = all(
        any(r["eval_average_return"] is not None for r in m) for m in metrics.values() if m
    )
    metric = arguments.metric or ("eval" if evaluated else "train") + "_average_return"
    figure = checks.from_extra("matplotlib.figure", "plot").Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for label, runs in groups.items():
        _draw(axes, label, [_curve(run, metrics[run], metric) for run in runs])
    if arguments.baseline is not None:
        axes.axhline(arguments.baseline, color="grey", linestyle="--", label="baseline")
    _decorate(axes, arguments.title, metric)
    figure.savefig(path, dpi=120)
    print(f"Wrote {path}")


def group_by_settings(runs: list[RunDirectory]) -> dict[str, list[RunDirectory]]:
    """Returns the runs of each experiment, under a label made from their paths."""
    groups: dict[tuple[str, ...], list[RunDirectory]] = {}
    for run in runs:
        lines = layout.read_bounded(run.path / layout.CONFIG).decode(errors="replace").splitlines()
        key = tuple(line for line in lines if not _INCIDENTAL.match(line))
        groups.setdefault(key, []).append(run)
    labels = [_label(members, whole=False) for members in groups.values()]
    if len(set(labels)) < len(labels):
        labels = [_label(members, whole=True) for members in groups.values()]
    return dict(zip(labels, groups.values(), strict=True))


def band(curves: list[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Returns steps [T] and each curve's value there [runs, T], or NaN once it has ended."""
    start = max(steps[0] for steps, _ in curves)
    grid = np.unique(np.concatenate([steps[steps >= start] for steps, _ in curves]))
    return grid, np.array([np.interp(grid, *curve, right=np.nan) for curve in curves])


def _runs_at(name: str) -> list[RunDirectory]:
    given = RunDirectory(name)
    inside = [] if given.exists() else sorted(given.path.glob(f"**/{layout.HEADER}"))
    runs = [RunDirectory(header.parent) for header in inside] or [given]
    for run in runs:
        run.require()
    return runs


def _label(runs: list[RunDirectory], whole: bool) -> str:
    paths = [str(run.path.resolve()) for run in runs]
    if whole:
        return str(runs[0].path) + (f" and {len(runs) - 1} more" if len(runs) > 1 else "")
    if len(runs) == 1:
        return Path(paths[0]).name
    prefix = os.path.commonprefix(paths)  # noqa: RUF071 (dqn_1 and dqn_2 should give dqn)
    shared = re.sub(r"([-_./\\]*seed)?[-_=./\\\d]*$", "", prefix)
    return f"{Path(shared).name or Path(paths[0]).name} ({len(runs)} runs)"


def _curve(run: RunDirectory, rows: list[dict[str, Any]], metric: str) -> Curve:
    if not rows:
        raise ValueError(f"{run.path} has not finished an iteration yet.")
    checks.one_of("--metric", metric, list(rows[0]))
    points = [(row["training_steps"], row[metric]) for row in rows if row.get(metric) is not None]
    if not points:
        raise ValueError(f"{run.path} has no values of {metric}.")
    steps, values = np.array(points, float).T
    return steps, values


def _draw(axes: Any, label: str, curves: list[Curve]) -> None:
    steps, values = band(curves)
    marker = "o" if len(curves) == 1 and len(steps) <= 30 else None
    (line,) = axes.plot(steps, np.nanmean(values, 0), marker=marker, markersize=4, label=label)
    if len(curves) > 1:
        low, high = np.nanmin(values, 0), np.nanmax(values, 0)
        axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.2, linewidth=0)


def _decorate(axes: Any, title: str, metric: str) -> None:
    # Names stay text: matplotlib reads $...$ as a formula, and hides a label that starts with _.
    axes.set_title(title, parse_math=False)
    axes.set_ylabel(metric.replace("_", " "), parse_math=False)
    axes.set_xlabel("training steps")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    legend = axes.legend(axes.lines, ["line"] * len(axes.lines))
    for text, line in zip(legend.get_texts(), axes.lines, strict=True):
        text.set(text=line.get_label(), parse_math=False)
