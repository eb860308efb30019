"""The `replay` command."""

import argparse
import functools
from collections.abc import Sequence

from agents import console
from agents.commands import collect, convert, evaluate, export, inspect, plot, report, train, verify

# Each module has `add_arguments(parser)` and `run(arguments)`, and a docstring for the help.
_COMMANDS = {
    "train": train,
    "evaluate": evaluate,
    "collect": collect,
    "export": export,
    "plot": plot,
    "report": report,
    "inspect": inspect,
    "verify": verify,
    "convert": convert,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, and returns its exit status."""
    parser = argparse.ArgumentParser(
        prog="replay", description="Train agents from staged replay, and look at what they leave."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    arguments = parser.parse_args(argv)
    return console.run(functools.partial(_COMMANDS[arguments.command].run, arguments))
