"""What `report` and `plot` share: their arguments, and reading the runs that those name."""

import argparse
import dataclasses

from agents.study import groups, references, runs
from agents.study.groups import Group
from agents.study.references import Reference


@dataclasses.dataclass
class Study:
    """Groups of runs, and how to compare them."""

    groups: list[Group]
    metric: str
    references: dict[str, Reference]  # by environment
    notes: list[str]

    @property
    def suites(self) -> dict[str, list[Group]]:
        """The groups to aggregate, for each configuration with several normalised environments."""
        scored = [each for each in self.groups if each.runs and each.environment in self.references]
        suites = groups.split(scored, lambda each: each.configuration)
        return {name: suite for name, suite in sorted(suites.items()) if len(suite) > 1}


def add_arguments(parser: argparse.ArgumentParser, unfinished: str) -> None:
    """Adds the arguments that `read` takes."""
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run, or a directory of runs")
    parser.add_argument(
        "--metric",
        help="a key of metrics.jsonl (default: eval_average_return, or else train_average_return)",
    )
    parser.add_argument(
        "--references",
        metavar="FILE",
        help="a CSV file with the columns environment, random and human (default: Atari's)",
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="SETTING",
        help="a setting, such as Runner.init_from, in which a group may differ; may be repeated",
    )
    parser.add_argument(
        "--unfinished",
        choices=["skip", "count"],
        default=unfinished,
        help="what to do with runs that have iterations left (default: %(default)s)",
    )


def read(arguments: argparse.Namespace) -> Study:
    """Reads and groups the runs."""
    found = runs.find(arguments.runs)
    grouped = groups.group(found, arguments.ignore, arguments.unfinished == "count")
    counted = [run for each in grouped for run in each.runs]
    if not counted:
        if any(run.metrics for run in found):
            raise ValueError("No run has finished. --unfinished=count takes them as they stand.")
        raise ValueError(f"{found[0].path} has not finished an iteration yet.")
    evaluated = all(
        any(row["eval_average_return"] is not None for row in run.metrics) for run in counted
    )
    metric = arguments.metric or ("eval" if evaluated else "train") + "_average_return"
    environments = sorted({each.environment for each in grouped})
    # Atari's references are returns, and say nothing of another metric.
    applies = arguments.references or metric.endswith("_average_return")
    known = references.find(environments, arguments.references) if applies else {}
    study = Study(grouped, metric, known, groups.caveats(grouped))
    study.notes += _gaps(study, environments)
    return study


def _gaps(study: Study, environments: list[str]) -> list[str]:
    """Says which environments are missing from the aggregates."""
    notes = []
    if study.references and (unknown := [e for e in environments if e not in study.references]):
        notes.append(f"No reference scores, so not normalised or aggregated: {', '.join(unknown)}.")
    for name, suite in study.suites.items():
        if lacking := study.references.keys() - {each.environment for each in suite}:
            notes.append(f"Unequal environments: {name} lacks {', '.join(sorted(lacking))}.")
    return notes
