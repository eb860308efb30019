"""Tabulate final scores by configuration and environment, with bootstrap intervals."""

import argparse
import sys

import numpy as np

from agents.commands import common, studies
from agents.study import statistics, tables
from agents.study.groups import Group
from replay.util import atomic, checks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    studies.add_arguments(parser, unfinished="skip")
    parser.add_argument(
        "--last",
        type=int,
        default=1,
        metavar="N",
        help="a run's final score is the mean of its last N iterations (default: %(default)s)",
    )
    parser.add_argument(
        "--out", metavar="FILE", help="a .md or .csv file (default: print Markdown)"
    )


def run(arguments: argparse.Namespace) -> None:
    checks.positive(**{"--last": arguments.last})
    path = None if arguments.out is None else common.output_path(arguments.out, [".md", ".csv"])
    study = studies.read(arguments)
    rows = [_row(study, [each], arguments.last, normalised=False) for each in study.groups]
    scored = [[each] for each in study.groups if each.environment in study.references]
    for suite in *scored, *study.suites.values():
        rows.append(_row(study, suite, arguments.last, normalised=True))
    markdown = tables.as_markdown(rows, study.metric, study.notes)
    if path is None:
        print(markdown, end="")
        return
    atomic.write(
        path, (tables.as_csv(rows) if path.suffix.lower() == ".csv" else markdown).encode()
    )
    for note in study.notes:
        print(tables.printable(note), file=sys.stderr)
    print(f"Wrote {path}")


def _row(study: studies.Study, suite: list[Group], last: int, normalised: bool) -> tables.Row:
    """Sums up one configuration's groups, each of which is an environment."""
    strata = []
    for group in suite:
        scores = _final_scores(group, study.metric, last)
        strata.append(
            study.references[group.environment].normalise(scores) if normalised else scores
        )
    runs = [run for group in suite for run in group.runs]
    return tables.Row(
        suite[0].configuration,
        suite[0].environment if len(suite) == 1 else f"all {len(suite)}",
        normalised,
        len(runs),
        sum(len(group.unfinished) for group in suite),
        min((run.steps for run in runs), default=0),
        {name: statistics.estimate(name, strata) for name in statistics.STATISTICS if runs},
    )


def _final_scores(group: Group, metric: str, last: int) -> np.ndarray:
    scores = []
    for run in group.runs:
        _, values = run.curve(metric)
        if len(values) < last:
            raise ValueError(f"--last is {last}, but {run.path} has {len(values)} of {metric}.")
        scores.append(values[-last:].mean())
    return np.array(scores)
