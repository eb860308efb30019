"""Write a run's network as a .keras file that plain Keras loads."""

import argparse

from agents.commands import common
from agents.runs.directory import RunDirectory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_trained_agent_arguments(parser, default_weights="best")
    parser.add_argument("--out", metavar="FILE", help="(default: RUN/<weights>.keras)")


def run(arguments: argparse.Namespace) -> None:
    directory = RunDirectory(arguments.run)
    weights, source = directory.read_weights(arguments.weights)
    default = str(directory.path / f"{arguments.weights}.keras")
    path = common.output_path(arguments.out or default, [".keras"])
    common.load_trained(arguments, weights).agent.export(path)
    print(f"Wrote the {source} to {path}")
