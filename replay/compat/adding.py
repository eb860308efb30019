"""Adding many rows to one of Dopamine's classes, one at a time where an override must see each.

tensor2tensor and batch_rl override `add`.
"""

from typing import Any

import numpy as np

from replay.compat import overrides
from replay.compat.intake import of_lane


def goes_row_by_row(owner: Any) -> bool:
    """Whether each row needs more than the engine's own write."""
    if owner._held or owner._stacked_rows:
        return True
    return overrides.is_replaced(owner, "add") or overrides.is_replaced(owner, "_check_add_types")


def add_each(owner: Any, args: tuple[Any, ...], episode_ends: Any, streams: np.ndarray) -> None:
    """`add_batch` as calls of `add`, after checking all that can be checked."""
    if not overrides.is_replaced(owner, "add"):  # An override may take other values than ours.
        rows = owner._row_intake().rows(args, episode_ends, len(streams))
        if owner._stacked_rows:
            owner._stacked_rows.check_many(streams, rows.values)
    ends = np.broadcast_to(episode_ends, streams.shape)
    for lane, stream in enumerate(streams.tolist()):
        call_add(owner, [of_lane(arg, lane) for arg in args], bool(ends[lane]), stream)


def call_add(owner: Any, args: list[Any], episode_end: bool, stream: int) -> None:
    """An override may be older than these two keywords, so they go only where they matter."""
    keywords: dict[str, Any] = {"episode_end": episode_end, "stream": stream}
    owner.add(*args, **{name: value for name, value in keywords.items() if value})


def can_end_together(owner: Any) -> bool:
    """Whether `end_together` does what a call of `end_episode` for each stream would."""
    replaced = any(overrides.is_replaced(owner, name) for name in ("end_episode", "add_batch"))
    return not (replaced or goes_row_by_row(owner))


def end_together(owner: Any, final_observations: Any, streams: np.ndarray) -> None:
    """Closes the open episodes of some streams at a time limit, in one write."""
    args = owner._row_intake().final_args(final_observations, streams.shape)
    owner.add_batch(*args, episode_end=True, streams=streams)
