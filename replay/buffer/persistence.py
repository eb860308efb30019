"""Saving and loading a `ReplayBuffer`'s engine, with its staged batches and its counters."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from replay.checkpoint import writer
from replay.checkpoint.loader import CheckedLoad
from replay.checkpoint.saved import Dopamines, Ours
from replay.util.checks import whole_number
from replay.util.folders import Folder
from replay.util.paths import Location


def save(
    buffer: Any, directory: Location | Folder, number: int, settings: dict[str, Any], **options: Any
) -> Future[None] | None:
    """`settings` are all that decides what a batch holds. `options` are those of `writer.save`."""
    suffix = whole_number("The checkpoint's number", number, -math.inf)
    buffer._saves.wait()  # Other threads go on meanwhile.
    with buffer._areas.lock:
        staged = buffer._areas.snapshot()
        if any(len(queue) > 3 for area in staged for queue in area):  # A request with options.
            options["version"] = 2
        with buffer._engine.lock:
            state = options.pop("state", {})
            state |= {"staged": staged, "dropped_updates": buffer.dropped_updates}
            if buffer._engine.priorities is not None:
                state["beta"] = buffer.beta
            return writer.save(
                buffer._saves, directory, suffix, buffer._engine, settings, state, **options
            )


def load(
    buffer: Any,
    saved: Ours | Dopamines,
    settings: dict[str, Any],
    strict: bool,
    keep: str,
    then: Callable[[], None],
) -> None:
    """`then` is the last step of the change: if it does not finish, the buffer is left empty."""
    state = saved.state if isinstance(saved, Ours) else {}
    # Staged batches are good only for a buffer that would have drawn the same ones.
    staged = state.get("staged", ()) if settings.items() <= saved.settings.items() else ()

    def finish() -> None:
        buffer._updates.dropped = state.get("dropped_updates", 0)
        if buffer._engine.priorities is not None:
            buffer.beta = state.get("beta", buffer.beta)
        then()
        buffer._areas.restore(staged)

    with buffer._areas.lock:
        buffer._areas.wait()
        with buffer._engine.lock:
            checked = CheckedLoad(saved, buffer._engine, strict, keep)
            buffer._areas.restore()
            checked.apply(finish)
