"""Draw learning curves. Runs that differ only in their seed share a line and a band."""

import argparse
import graphlib
import logging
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
_INCIDENTAL = re.compile(r"[\w./]+\.(seed|num_iterations|storage_dir)")
_LONGEST_VALUE = 2**16  # Macros that each use the next one twice would have no end.
_MACRO = re.compile(r"%([\w./]+)")

_log = logging.getLogger(__name__)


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
        groups.setdefault(_experiment(run), []).append(run)
    labels = [_label(members, whole=False) for members in groups.values()]
    if len(set(labels)) < len(labels):
        labels = [_label(members, whole=True) for members in groups.values()]
    return dict(zip(labels, groups.values(), strict=True))


def band(curves: list[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Returns steps [T] and each curve's value there [runs, T]. Every run counts at every step.

    So it covers the iterations that all have finished. Iterations end with whole episodes, each
    at a step of its own: a run that finished its last one a little early keeps its last value.
    """
    count = min(len(steps) for steps, _ in curves)
    start = max(steps[0] for steps, _ in curves)
    end = max(steps[count - 1] for steps, _ in curves)
    grid = np.unique(np.concatenate([steps for steps, _ in curves]))
    grid = grid[(start <= grid) & (grid <= end)]
    return grid, np.array([np.interp(grid, *curve) for curve in curves])


def _experiment(run: RunDirectory) -> tuple[str, ...]:
    """Returns the bindings that decide what a run is, with each macro replaced by its value."""
    text = layout.read_bounded(run.path / layout.CONFIG).decode(errors="replace")
    # gin continues a long value on indented lines.
    lines = re.sub(r"\\?\r?\n +", "", text).splitlines()
    statements = [line.partition(" = ") for line in lines if line and not line.startswith("#")]
    values = {name: value for name, _, value in statements}
    macros = set(_MACRO.findall(text)) & values.keys()
    # A macro may use another, which is then replaced first.
    uses = {name: set(_MACRO.findall(values[name])) & macros for name in values}
    for name in graphlib.TopologicalSorter(uses).static_order():
        value = _MACRO.sub(lambda use: values.get(use[1], use[0]), values[name])
        values[name] = value[:_LONGEST_VALUE]
    kept = [name for name in values if name not in macros and not _INCIDENTAL.fullmatch(name)]
    return tuple(f"{name} = {values[name]}" for name in sorted(kept))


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
    if len({len(points) for points, _ in curves}) > 1:
        _log.warning("%s ends with its shortest run, at step %d.", label, steps[-1])
    marker = "o" if len(curves) == 1 and len(steps) <= 30 else None
    (line,) = axes.plot(steps, values.mean(0), marker=marker, markersize=4, label=label)
    if len(curves) > 1:
        low = values.min(0)
        high = values.max(0)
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
