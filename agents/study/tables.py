"""Writes a study's results as Markdown or CSV, in which a name is only ever text."""

import csv
import io
import math
import re
from typing import NamedTuple

from agents.study.statistics import STATISTICS, Estimate

# What Markdown could read as markup or as a link. An underscore within a word is neither.
_MARKUP = re.compile(r"[\\`*\[\]|]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.")
_MARKUP_OF_SOME = re.compile(r"[<>&~$@]|:(?=//)")  # Not every reader lets a backslash escape these.


class Row(NamedTuple):
    """The final scores of one configuration, on one environment or on several."""

    configuration: str
    environment: str
    normalised: bool
    runs: int
    unfinished: int
    steps: int  # of the shortest run
    estimates: dict[str, Estimate]  # by statistic; empty without runs


def as_markdown(rows: list[Row], metric: str, notes: list[str]) -> str:
    """Returns a table of scores, one of normalised scores if there are any, and the notes."""
    parts = []
    for normalised, title in (False, "Final"), (True, "Human-normalised final"):
        if chosen := [row for row in rows if row.normalised == normalised]:
            parts.append(f"{title} {_escaped(metric)}, with 95% bootstrap intervals:")
            parts.append(_table(chosen))
    if notes:
        parts.append("\n".join(f"- {_escaped(note)}" for note in notes))
    return "\n\n".join(parts) + "\n"


def as_csv(rows: list[Row]) -> str:
    """Returns a line for each row, with unrounded numbers. An unknown one is left empty."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    ends = "", "_low", "_high"
    writer.writerow([*Row._fields[:-1], *(name + end for name in STATISTICS for end in ends)])
    for row in rows:
        numbers = [number for each in row.estimates.values() for number in each]
        numbers = numbers or [math.nan] * len(STATISTICS) * len(ends)
        cells = ["" if math.isnan(number) else number for number in numbers]
        writer.writerow([*map(_not_a_formula, row[:2]), *row[2:-1], *cells])
    return text.getvalue()


def printable(name: str) -> str:
    """Spells out line breaks, a terminal's escapes and bytes that are no characters."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)


def _table(rows: list[Row]) -> str:
    lines = [["configuration", "environment", "runs", "steps", "mean", "median", "IQM"]]
    for row in rows:
        runs = f"{row.runs}; {row.unfinished} unfinished" if row.unfinished else str(row.runs)
        scores = [_interval(each) for each in row.estimates.values()] or [""] * len(STATISTICS)
        lines.append([*map(_escaped, row[:2]), runs, f"{row.steps:,}", *scores])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _interval(estimate: Estimate) -> str:
    """Rounds all three numbers alike, to about four digits."""
    known = [number for number in estimate if not math.isnan(number)]
    largest = max(map(abs, known)) or 1
    decimals = max(3 - math.floor(math.log10(largest)), 0) - (largest < 1)
    value, *ends = (f"{number:z.{decimals}f}" for number in known)
    return f"{value} ({ends[0]} to {ends[1]})" if ends else value


def _escaped(name: str) -> str:
    name = _MARKUP.sub(r"\\\g<0>", printable(name))
    return _MARKUP_OF_SOME.sub(lambda found: f"&#{ord(found[0])};", name)


def _not_a_formula(name: str) -> str:
    """A spreadsheet computes a cell that starts with one of these, unless a quote comes first."""
    name = printable(name)
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
