"""What several commands share: arguments, and the check of an output file."""

import argparse
from collections.abc import Collection
from pathlib import Path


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


def output_path(name: str, suffixes: Collection[str]) -> Path:
    """Checks, before any work is done, that a file of one of these kinds can go there."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{name} must end in {' or '.join(suffixes)}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {name}: there is no directory {path.parent}.")
    return path
