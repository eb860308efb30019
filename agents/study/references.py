"""The scores of a random policy and of a human, which make environments comparable."""

import csv
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from agents.runs import layout
from replay.util import paths

_ATARI = Path(__file__).with_name("atari.csv")
_COLUMNS = ["environment", "random", "human"]


class Reference(NamedTuple):
    """The scores that count as 0 and as 1."""

    random: float
    human: float

    def normalise(self, scores: np.ndarray) -> np.ndarray:
        return (scores - self.random) / (self.human - self.random)


def find(environments: list[str], table: str | None) -> dict[str, Reference]:
    """Returns the references that the user's CSV file has, or else those that we have for Atari."""
    if table is None:
        known = _read(_ATARI)
        environments = [name for name in environments if name.startswith("ALE/")]
    else:
        known = _read(paths.local_path(table, "The table of reference scores"))
    found = {}
    for name in environments:
        if reference := known.get(_key(name)) or known.get(_key(bare_name(name))):
            found[name] = reference
    if table is not None and not found:
        raise ValueError(f"{table} has none of the runs' environments: {', '.join(environments)}.")
    return found


def bare_name(environment: str) -> str:
    """Drops the namespace and the version: "ALE/MsPacman-v5" gives "MsPacman"."""
    return re.sub(r"^.*/|-v\d+$", "", environment)


def _key(name: str) -> str:
    """Papers write one game as "MsPacman", "ms_pacman" and "Ms. Pac-Man"."""
    return re.sub(r"[\W_]", "", name).casefold()


def _read(path: Path) -> dict[str, Reference]:
    with layout.parsing(path):
        lines = layout.read_bounded(path).decode("utf-8-sig").splitlines()
        rows = list(csv.reader(line for line in lines if not line.startswith("#")))
    header, *rows = [[cell.strip() for cell in row] for row in rows if any(row)] or [[]]
    header = [name.lower() for name in header]
    if not set(_COLUMNS) <= set(header):
        raise ValueError(f"{path} must start with the line {','.join(_COLUMNS)}.")
    known: dict[str, Reference] = {}
    for row in rows:
        try:
            name, random, human = (row[header.index(column)] for column in _COLUMNS)
            reference = Reference(float(random), float(human))
        except (IndexError, ValueError):
            raise ValueError(f"{path}: {row} must hold a name and two numbers.") from None
        if len(row) != len(header):  # As when 7,127.7 is written without quotes.
            raise ValueError(f"{path}: {row} must have {len(header)} cells, like the first line.")
        if not 0 < abs(reference.human - reference.random) < math.inf:
            raise ValueError(f"{path}: the two scores of {name!r} must be finite, and differ.")
        if known.setdefault(_key(name), reference) != reference:
            raise ValueError(f"{path} has {name!r} twice, with different scores.")
    return known
