"""Check every file of a run or of replay checkpoints. Exits with 1 if one is bad."""

import argparse
from collections.abc import Callable, Iterator

from agents.commands import targets
from agents.runs import layout
from agents.runs.directory import RunDirectory
from replay import checkpoint

Finding = tuple[str, list[str]]  # what was checked, and what is wrong with it


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a run, or replay checkpoints")
    parser.add_argument("--suffix", metavar="N", help="check only this replay checkpoint")


def run(arguments: argparse.Namespace) -> int:
    target = targets.resolve(arguments.path, arguments.suffix)
    findings = _check_run(target) if isinstance(target, RunDirectory) else _check_replay(target)
    status = 0
    for subject, problems in findings:
        print(f"{subject}: {'BAD' if problems else 'ok'}", *problems, sep="\n  ", flush=True)
        status |= bool(problems)
    return status


def _check_replay(files: targets.ReplayFiles) -> Iterator[Finding]:
    for suffix in files.suffixes:
        yield f"replay checkpoint {suffix}", checkpoint.verify(files.directory, suffix)


def _check_run(run: RunDirectory) -> Iterator[Finding]:
    yield layout.HEADER, _raised_by(run.read_header)
    yield layout.CONFIG, _raised_by(lambda: layout.read_bounded(run.path / layout.CONFIG))
    newest = None
    for each in run.checkpoints():
        problems = each.problems()
        newest = newest if problems else each
        yield str(each), problems
    if newest is None and (_raised_by(run.read_header) or run.holds_work()):
        yield layout.CHECKPOINTS, ["No checkpoint is usable."]
    expected = newest.read_marker().progress.metrics() if newest else []
    problems = _raised_by(run.read_metrics)
    # A kill can fall between a checkpoint and its line, which resuming then adds.
    if not problems and run.read_metrics()[: len(expected)] not in (expected, expected[:-1]):
        problems = [f"{run.path / layout.METRICS} disagrees with {newest}. Resuming rewrites it."]
    yield layout.METRICS, problems
    if (run.path / layout.BEST).exists() or any(
        row["eval_average_return"] is not None for row in expected[:-1]
    ):
        yield layout.BEST, _raised_by(run.read_best)


def _raised_by(read: Callable[[], object]) -> list[str]:
    try:
        read()
    except (OSError, ValueError) as error:
        return [str(error)]
    return []
