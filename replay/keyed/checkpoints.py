"""A keyed buffer in the checkpoint format that every buffer here shares."""

from typing import Any

import numpy as np

from replay.checkpoint import writer
from replay.checkpoint.errors import reading
from replay.checkpoint.loader import CheckedLoad
from replay.checkpoint.saved import open_of_kind
from replay.keyed.store import Store, private_values
from replay.util.checks import whole_number
from replay.util.folders import Location

KIND = "keyed"


def save(
    store: Store, settings: dict[str, Any], state: dict[str, Any], directory: Location, number: int
) -> None:
    private = {name: pool.snapshot() for name, pool in private_values(store.overlaps).items()}
    suffix = whole_number("iteration_number", number, 0)
    state = {"released": store.released, "private": private, **state}
    writer.save(directory, suffix, store.engine, {"kind": KIND, **settings}, state)


def load(
    store: Store, settings: dict[str, Any], directory: Location, suffix: int | str
) -> dict[str, Any]:
    """Loads the store, and returns the state that was saved with it."""
    saved = open_of_kind(directory, suffix, KIND)
    saved.require_settings(settings)
    checked, overlaps = CheckedLoad(saved, store.engine, strict=True), store.empty_overlaps()
    with reading(saved.manifest_path):
        for name, pool in private_values(overlaps).items():
            slots, values = saved.state["private"][name]
            pool.replace(slots, values, np.ones(len(slots), np.bool_))
        added = saved.state["counts"][0]
        oldest = max(0, added - store.engine.windows.horizon + 1)
        released = whole_number("released", saved.state["released"], oldest, added)
    store.added = store.released = 0
    checked.apply()
    store.added, store.released, store.overlaps = added, released, overlaps
    return saved.state
