"""The Ray actor where the learner leaves weights and the collectors leave their results."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

_MOST_REPORTS = 100_000


class Report(NamedTuple):
    """One finished episode."""

    collector: int
    length: int
    total: float
    info: Mapping[str, Any] = {}  # The chosen keys of its last one.


class Weights(NamedTuple):
    """A reference to weights in Ray's object store, so that their bytes never pass the board."""

    version: int  # The learner's updates so far.
    reference: Any


class Board:
    """Holds only what the learner's next visit replaces, so a restart costs next to nothing."""

    def __init__(self) -> None:
        self._weights: Weights | None = None
        self._reports: collections.deque[Report] = collections.deque(maxlen=_MOST_REPORTS)

    def publish(self, weights: Weights) -> list[Report]:
        """Takes the newest weights, and gives the reports that came since the last call."""
        self._weights = weights
        reports = list(self._reports)
        self._reports.clear()
        return reports

    def newest(self) -> Weights | None:
        return self._weights

    def report(self, report: Report) -> None:
        self._reports.append(report)
