"""Draw learning curves: a panel for each environment, and a line for each configuration."""

import argparse
import logging
import math
from typing import Any

import numpy as np

from agents.commands import common, studies
from agents.study import groups, statistics, tables
from agents.study.groups import Group
from agents.study.runs import Curve
from replay.util import atomic, checks

_MOST_POINTS = 100  # Each point of an interval is a bootstrap of its own.
_DASHES = "-", "--", "-.", ":"  # These tell lines apart once matplotlib's ten colours are used.

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    studies.add_arguments(parser, unfinished="count")
    parser.add_argument(
        "--out", default="curves.png", metavar="FILE", help="(default: %(default)s)"
    )
    parser.add_argument(
        "--statistic",
        choices=list(statistics.STATISTICS),
        help="draw this with its 95%% interval (default: the mean, and the runs' range)",
    )
    parser.add_argument("--title", default="")
    parser.add_argument(
        "--baseline", type=float, metavar="Y", help="draw a dashed line, such as a random policy's"
    )


def run(arguments: argparse.Namespace) -> None:
    path = common.output_path(arguments.out, [".png", ".svg", ".pdf"])
    if arguments.references and not arguments.statistic:
        raise ValueError("--references is for the panel of all environments: add --statistic.")
    study = studies.read(arguments)
    for note in study.notes:
        _log.warning("%s", tables.printable(note))
    drawn = [each for each in study.groups if each.runs]
    by_environment = groups.split(drawn, lambda each: each.environment)
    suites = study.suites if arguments.statistic else {}
    figure, panels = _figure(len(by_environment) + bool(suites))
    names = sorted({each.configuration for each in drawn})
    for axes, (environment, members) in zip(panels, by_environment.items(), strict=False):
        for each in members:
            _draw(axes, [_curves(each, study)], arguments.statistic, each.configuration, names)
        if arguments.baseline is not None:
            axes.axhline(arguments.baseline, color="grey", linestyle="--", label="baseline")
        _decorate(axes, environment, study.metric.replace("_", " "))
    for name, suite in suites.items():
        strata = [_curves(each, study, normalised=True) for each in suite]
        _draw(panels[-1], strata, arguments.statistic, name, names)
    if suites:
        _decorate(panels[-1], "all environments", "human-normalised score")
    _add_legend(figure, drawn, arguments.statistic)
    if arguments.title:
        figure.suptitle(arguments.title, parse_math=False)
    with atomic.replacing(path) as new:
        figure.savefig(new, dpi=120)
    print(f"Wrote {path}")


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


def summary(strata: list[list[Curve]], statistic: str | None) -> np.ndarray:
    """Returns [4, T]: the steps, the line, and the band's lower and upper edge."""
    steps, values = band([curve for curves in strata for curve in curves])
    if statistic is None:
        return np.array([steps, values.mean(0), values.min(0), values.max(0)])
    points = np.unique(np.linspace(0, len(steps) - 1, _MOST_POINTS).round().astype(int))
    borders = np.cumsum([len(curves) for curves in strata])[:-1]
    estimates = [statistics.estimate(statistic, np.split(values[:, t], borders)) for t in points]
    return np.array([steps[points], *np.transpose(estimates)])


def _curves(group: Group, study: studies.Study, normalised: bool = False) -> list[Curve]:
    curves = [run.curve(study.metric) for run in group.runs]
    if not normalised:
        return curves
    reference = study.references[group.environment]
    return [(steps, reference.normalise(values)) for steps, values in curves]


def _figure(count: int) -> tuple[Any, list[Any]]:
    columns = count if count <= 3 else math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    size = (7, 4.5) if count == 1 else (4.2 * columns, 3 * rows + 0.8)
    figure = checks.from_extra("matplotlib.figure", "plot").Figure(size, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def _draw(
    axes: Any, strata: list[list[Curve]], statistic: str | None, name: str, names: list[str]
) -> None:
    """Draws one configuration, in the same style in every panel."""
    steps, line, low, high = summary(strata, statistic)
    lengths = [len(points) for curves in strata for points, _ in curves]
    if len(set(lengths)) > 1:
        _log.warning(
            "%s ends with its shortest run, at step %d.", tables.printable(name), steps[-1]
        )
    dash, colour = divmod(names.index(name), 10)
    marker = "o" if len(steps) == 1 or (len(lengths) == 1 and len(steps) <= 30) else None
    style = {"color": f"C{colour}", "linestyle": _DASHES[dash % len(_DASHES)], "marker": marker}
    axes.plot(steps, line, markersize=4, label=name, **style)
    if len(lengths) > 1:
        axes.fill_between(steps, low, high, color=style["color"], alpha=0.2, linewidth=0)


def _decorate(axes: Any, title: str, measure: str) -> None:
    # Names stay text: matplotlib reads $...$ as a formula.
    axes.set_title(tables.printable(title), parse_math=False)
    axes.set_ylabel(measure, parse_math=False)
    axes.set_xlabel("training steps")
    ticker = checks.from_extra("matplotlib.ticker", "plot")
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _add_legend(figure: Any, drawn: list[Group], statistic: str | None) -> None:
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    shown = f"{statistic.replace('iqm', 'IQM')} and 95% interval" if statistic else "mean and range"
    legend = figure.legend(
        lines.values(),
        ["line"] * len(lines),  # matplotlib would hide a label that starts with _.
        title=shown if any(len(each.runs) > 1 for each in drawn) else None,
        loc="outside lower center",
        ncols=max(int(figure.get_figwidth() * 9 / (max(map(len, lines)) + 16)), 1),
        frameon=False,
    )
    for text, name in zip(legend.get_texts(), lines, strict=True):
        counts = sorted({len(each.runs) for each in drawn if each.configuration == name})
        if counts and counts != [1]:
            name += f" ({counts[0]} to {counts[-1]} runs)" if counts[1:] else f" ({counts[0]} runs)"
        text.set(text=tables.printable(name), parse_math=False)
