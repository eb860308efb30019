"""The rule that keeps sampling and writing in step, and how shards share the room to write."""

import math

import gin
import numpy as np

from replay.util.checks import not_negative, whole_number

_RATIO = "samples_per_insert"


@gin.configurable
class RateLimiter:
    """Holds sampling back until `min_fill` rows are in, and then whichever side is ahead.

    The writers' lead is `samples_per_insert * (rows - min_fill) - samples`. They wait while it is
    `slack` or more, and the learner while it is below `-slack`, so never both. With no
    `samples_per_insert`, only the fill counts.
    """

    def __init__(
        self, min_fill: int = 1, samples_per_insert: float | None = None, slack: float = 10000.0
    ) -> None:
        self.min_fill = whole_number("min_fill", min_fill)
        self.samples_per_insert = samples_per_insert
        self.slack = not_negative("slack", slack)
        if samples_per_insert is not None and not_negative(_RATIO, samples_per_insert) == 0:
            raise ValueError(f"{_RATIO} must be positive, or None for no ratio; got 0.")

    def _lead(self, rows: int, samples: float) -> float:
        if self.samples_per_insert is None:
            return 0.0
        return self.samples_per_insert * max(rows - self.min_fill, 0) - samples

    def _hindrance(self, rows: int, samples: float) -> str | None:
        """Why the learner must wait, or None."""
        if rows < self.min_fill:
            return f"{rows:,} rows are in, and min_fill is {self.min_fill:,}"
        if self._lead(rows, samples) < -self.slack:
            return f"{samples:,.0f} samples of {rows:,} rows are ahead of {_RATIO}"
        return None

    def _most_rows(self, samples: float) -> float:
        """The number of rows from which writers must wait."""
        if self.samples_per_insert is None:
            return math.inf
        return self.min_fill + (samples + self.slack) / self.samples_per_insert


def share_out(
    limit: float, rows: np.ndarray, granted: np.ndarray, shares: np.ndarray
) -> np.ndarray:
    """For each shard, the number of rows from which its writers must wait.

    The room below `limit` goes out by `shares`. A shard may go on using what it was `granted`
    until it hears otherwise, so what one gives up now reaches the others only in the next call.
    """
    if math.isinf(limit):
        return np.full(len(rows), math.inf)
    fair = rows + max(limit - rows.sum(), 0) * shares / shares.sum()
    taken = np.maximum(granted, rows)
    wanted = np.maximum(fair - taken, 0)
    free = max(limit - taken.sum(), 0)
    return np.minimum(fair, taken + wanted * free / wanted.sum()) if wanted.sum() > free else fair
