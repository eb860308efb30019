"""What Dopamine's classes add to a checkpoint: its own files, and the caller's attributes."""

import warnings
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from replay.buffer import persistence
from replay.checkpoint import names, npy, pickles, writer
from replay.checkpoint.errors import CheckpointMismatchError
from replay.checkpoint.loader import RowShapeError
from replay.checkpoint.saved import MAIN, Dopamines, Ours, open_checkpoint
from replay.compat import overrides
from replay.util.folders import Folder
from replay.util.paths import Location


def save(
    owner: Any,
    directory: Location | Folder,
    number: int,
    attributes: dict[str, Any],
    retires: str | None,
    wait: bool = True,
) -> Future[None] | None:
    """Saves one of Dopamine's classes, whose locks the caller holds."""
    owner._assignable.settle()
    items: dict[str, Iterable[bytes]] = {
        name: [writer.encode_attribute(name, value)] for name, value in attributes.items()
    }
    if owner.num_streams == 1:  # With several, Dopamine must find files missing.
        items[names.ADD_COUNT] = [npy.encode(owner.add_count)]
        items[names.INVALID_RANGE] = [npy.encode(owner.invalid_range)]
        items[names.EPISODE_ENDS] = pickles.dump_set(owner._assignable.end_slots())
    settings = _settings(owner)
    return persistence.save(
        owner._plain_buffer,
        directory,
        number,
        settings,
        state={"held": owner._held.snapshot() if owner._held else ()},
        items=items,
        level=owner._compression_level,
        retires=retires,
        wait=wait,
        version=2 if "stacked" in settings else 1,  # Version 1 has only zeros for padding.
    )


def load(
    owner: Any,
    directory: Location | Folder,
    suffix: int | str,
    live: dict[str, Any],
    strict: bool,
    keep: str,
) -> None:
    """Loads one of Dopamine's classes, and new values for its `live` attributes."""
    owner._plain_buffer._saves.settle()
    saved = open_checkpoint(directory, suffix)
    saved.require_kind(MAIN)
    settings = _settings(owner)
    _require_files(owner, saved, live)
    _require_same_padding(saved, settings)
    attributes = {name: saved.attribute(name, value) for name, value in live.items()}
    held = saved.state.get("held", ()) if isinstance(saved, Ours) else ()
    if held and owner._held is None:
        warnings.warn(
            "The checkpoint's held-back episodes are dropped, since this buffer was built without "
            "use_contiguous_trajectories.",
            stacklevel=3,
        )

    def finish() -> None:
        owner._assignable.forget_assignments()
        vars(owner).update(attributes)
        if owner._held is not None:
            owner._held.restore(held)

    try:
        persistence.load(owner._plain_buffer, saved, settings, strict, keep, finish)
    except RowShapeError as error:
        if strict or isinstance(saved, Ours) or owner.num_streams > 1:
            raise
        _take_as_they_are(owner, saved, error)
        vars(owner).update(attributes)


def public_attributes(owner: Any) -> dict[str, Any]:
    """The attributes that a user or a subclass has added, which are saved with the rows."""
    own = overrides.is_replaced(owner, "_return_checkpointable_elements")
    elements = owner._return_checkpointable_elements() if own else vars(owner)
    return {
        name: value
        for name, value in elements.items()
        if not name.startswith(("_", names.STORE_FILENAME_PREFIX))
        and name not in names.DOPAMINE_ITEMS
        and not (callable(value) and hasattr(type(owner), name))  # A patched method.
    }


def stale_suffix(number: int, duration: int | None, keep_every: int | None) -> str | None:
    """The checkpoint that saving this number deletes, if any."""
    if duration is None:
        return None
    stale = number - duration
    spared = keep_every is not None and stale % keep_every == 0
    return None if stale < 0 or spared else str(stale)


def _settings(owner: Any) -> dict[str, Any]:
    """All that decides what a batch holds, in the form that JSON gives back."""
    engine = owner._engine
    schema = owner._schema
    settings = {
        "replay_capacity": engine.ring.capacity,
        "batch_size": owner._batch_size,
        "update_horizon": engine.windows.horizon,
        "gamma": engine.windows.gamma,
        "alpha": engine.priorities.alpha if engine.priorities else None,
        "channels_first": schema.stacking.first,
        "observation_paths": [list(leaf.path) for leaf in schema.leaves],
        "stack_sizes": [leaf.stack or 1 for leaf in schema.leaves],
        "extras": schema.extras,
    }
    if owner._sample_defaults:
        settings["sample_defaults"] = owner._sample_defaults
    if not schema.has_zero_padding:
        settings["stacked"] = schema.stacking.stacked
        settings["stack_padding"] = schema.stacking.padding
        settings["given_shapes"] = [list(leaf.given.shape) for leaf in schema.leaves]
    return settings


def _require_files(owner: Any, saved: Ours | Dopamines, attributes: dict[str, Any]) -> None:
    ours = {leaf.frame.name for leaf in owner._schema.leaves}
    paths = saved.settings.get("observation_paths", ())
    if (theirs := [".".join(["observation", *path]) for path in paths]) and set(theirs) != ours:
        raise CheckpointMismatchError(
            f"Checkpoint {saved.suffix} in {saved.folder.location} holds "
            f"{', '.join(theirs)}, which are not this buffer's observation fields."
        )
    needed = [*map(names.column, owner._engine.ring.fields), *attributes]
    if isinstance(saved, Dopamines):
        needed += [names.ADD_COUNT, names.INVALID_RANGE]
    if owner._engine.priorities is not None:
        needed.append(names.PRIORITIES)
    for item in needed:
        saved.file(item)


def _require_same_padding(saved: Ours | Dopamines, settings: dict[str, Any]) -> None:
    """Padding rows that hold frames are right only for the settings that wrote them."""
    if "stacked" not in settings and "stacked" not in saved.settings:
        return
    for name, default in {"stacked": False, "stack_padding": "zero", "stack_sizes": None}.items():
        theirs = saved.settings.get(name, default)
        if theirs != (ours := settings.get(name, default)):
            raise CheckpointMismatchError(
                f"Checkpoint {saved.suffix} in {saved.folder.location} has {name}={theirs}, but "
                f"the buffer has {ours}."
            )


def _take_as_they_are(owner: Any, saved: Dopamines, mismatch: Exception) -> None:
    """Dopamine's own tests load arrays of any shape, and expect to read them back."""
    fields = owner._engine.ring.fields
    arrays = {name: saved.file(names.column(name)).array() for name in fields}
    count = saved.add_count()
    invalid = saved.file(names.INVALID_RANGE).array()
    warnings.warn(
        f"{mismatch} The arrays are taken as they are, and the buffer cannot add or sample.",
        stacklevel=4,
    )
    owner._areas.restore()
    owner.add_count = count
    owner.invalid_range = invalid
    # Those that do not fit come first, since the first is the one that an error names.
    by_fit = sorted(arrays, key=lambda name: arrays[name].shape[1:] == fields[name].shape)
    owner._assignable.wrong_columns.update({name: arrays[name] for name in by_fit})
