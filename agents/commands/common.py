"""What several commands share: arguments, and the check of an output file."""

import argparse
import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agents import console
from agents.runs.directory import RunDirectory
from replay.util import paths

if TYPE_CHECKING:
    from agents.trained import Trained


def add_trained_agent_arguments(parser: argparse.ArgumentParser, default_weights: str) -> None:
    """Adds the arguments that `agents.trained.load` takes."""
    parser.add_argument("run", metavar="RUN", help="a run's directory")
    parser.add_argument(
        "--weights",
        choices=["latest", "best"],
        default=default_weights,
        help="the newest checkpoint's, or the best-evaluated (default: %(default)s)",
    )
    parser.add_argument(
        "--gin_bindings",
        action="append",
        default=[],
        metavar="BINDING",
        help="a binding to apply after the run's own; may be repeated",
    )
    parser.add_argument(
        "--allow_imports",
        action="store_true",
        help="let the run's configuration import Python modules, which runs their code",
    )


def find_local_modules() -> None:
    """Lets a gin file import modules from the working directory, as under `python -m`."""
    sys.path.append(os.getcwd())


def load_trained(
    arguments: argparse.Namespace, weights: list[Any], bindings: Sequence[str] = ()
) -> "Trained":
    """Rebuilds the agent that the arguments name, with `bindings` before their own."""
    console.load_tensorflow()
    from agents import trained  # It imports TensorFlow.

    if arguments.allow_imports:
        find_local_modules()
    run = RunDirectory(arguments.run)
    return trained.load(run, weights, arguments.gin_bindings, arguments.allow_imports, bindings)


def output_path(name: str, suffixes: Collection[str]) -> Path:
    """Checks, before any work is done, that a file of one of these kinds can go there."""
    path = paths.local_path(name, "The output")
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{name} must end in {' or '.join(suffixes)}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {name}: there is no directory {path.parent}.")
    return path
