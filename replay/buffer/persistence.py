"""`save` and `load` of the main API: the engine, staged batches and public attributes."""

import math
import os
import warnings
from typing import Any

from replay.buffer.staged import Stageable
from replay.checkpoint import names, npy, pickles, writer
from replay.checkpoint.errors import CheckpointMismatchError
from replay.checkpoint.loader import Load, RowShapeError
from replay.checkpoint.saved import MAIN, Dopamines, Ours, open_checkpoint
from replay.util.checks import whole_number
from replay.util.folders import Location, open_folder


class Persistent(Stageable):
    """A buffer that checkpoints itself."""

    _checkpoint_duration: int | None
    _keep_every: int | None
    _compression_level: int
    _gamma: float

    def save(self, checkpoint_dir: Location, iteration_number: int) -> None:
        """Writes a checkpoint, which replaces any of that number only once it is whole.

        Then the one that is `checkpoint_duration` numbers older is deleted.
        """
        number = whole_number("iteration_number", iteration_number, -math.inf)
        folder = open_folder(checkpoint_dir)
        with self._exclusively() as areas:
            if self._unsettled:
                self._settle()
            state = self._small_state() | {
                "staged": tuple(area._snapshot() for area in areas),
                "held": self._held.snapshot() if self._held else (),
            }
            writer.save(
                folder,
                str(number),
                self._engine,
                settings=self._settings(),
                state=state,
                items=self._items(),
                level=self._compression_level,
                retires=self._stale_suffix(number),
            )

    def load(self, checkpoint_dir: Location, suffix: int | str, *, strict: bool = False) -> None:
        """Replaces the buffer's content with a checkpoint's, or raises and changes nothing.

        With `strict`, a checkpoint must match the buffer's shapes, dtypes and stack size.
        """
        saved = open_checkpoint(checkpoint_dir, suffix)
        saved.require_kind(MAIN)
        with self._exclusively() as areas:
            live = self._attributes()
            self._require_files(saved, live)
            attributes = {name: saved.attribute(name, value) for name, value in live.items()}
            state = self._load_engine(saved, strict)
            vars(self).update(attributes)
            self._restore_small_state(state)
            if self._held is not None:
                self._held.restore(state.get("held", ()))
            # Staged batches are good only for a buffer that would have drawn the same ones.
            staged = (
                state.get("staged", ())
                if self._settings().items() <= saved.settings.items()
                else ()
            )
            for number, area in enumerate(areas):
                area._restore(staged[number] if number < len(staged) else ())

    def _require_files(self, saved: Ours | Dopamines, attributes: dict[str, Any]) -> None:
        paths = self._settings()["observation_paths"]
        if saved.settings.get("observation_paths", paths) != paths:
            theirs = [
                ".".join(["observation", *path]) for path in saved.settings["observation_paths"]
            ]
            if set(theirs) != {leaf.field.name for leaf in self._schema.leaves}:
                raise CheckpointMismatchError(
                    f"Checkpoint {saved.suffix} in {saved.folder.location} holds "
                    f"{', '.join(theirs)}, which are not this buffer's observation fields."
                )
        needed = [*map(names.column, self._engine.ring.fields), *attributes]
        if isinstance(saved, Dopamines):
            needed += [names.ADD_COUNT, names.INVALID_RANGE]
        if self._engine.sampler.priorities is not None:
            needed.append(names.PRIORITIES)
        for item in needed:
            saved.file(item)

    def _load_engine(self, saved: Ours | Dopamines, strict: bool) -> dict[str, Any]:
        try:
            load = Load(saved, self._engine, strict)
        except RowShapeError as error:
            if strict or isinstance(saved, Ours) or self.num_streams > 1:
                raise
            self._take_as_they_are(saved, error)
            return {}
        self._misfits.clear()
        self._cuts, self._unsettled = None, False
        load.apply()
        return saved.state if isinstance(saved, Ours) else {}

    def _take_as_they_are(self, saved: Dopamines, mismatch: Exception) -> None:
        """Dopamine's own tests load arrays of any shape, and expect to read them back."""
        arrays = {name: saved.file(names.column(name)).array() for name in self._engine.ring.fields}
        count, invalid = saved.add_count(), saved.file(names.INVALID_RANGE).array()
        warnings.warn(
            f"{mismatch} The arrays are taken as they are, and the buffer cannot add or sample.",
            stacklevel=4,
        )
        self.add_count = count
        self.invalid_range = invalid
        self._misfits.update(arrays)

    def _settings(self) -> dict[str, Any]:
        """All that decides what a batch holds, in the form that JSON gives back."""
        episodes, priorities, schema = (
            self._engine.episodes,
            self._engine.sampler.priorities,
            self._schema,
        )
        return {
            "replay_capacity": self._engine.ring.capacity,
            "batch_size": self._batch_size,
            "update_horizon": episodes.horizon,
            "gamma": float(self._gamma),
            "alpha": priorities.alpha if priorities else None,
            "channels_first": schema.recipe.stack_first,
            "observation_paths": [list(leaf.path) for leaf in schema.leaves],
            "stack_sizes": [leaf.stack or 1 for leaf in schema.leaves],
            "extras": schema.extras,
        }

    def _small_state(self) -> dict[str, Any]:
        return {}

    def _restore_small_state(self, state: dict[str, Any]) -> None:
        pass

    def _stale_suffix(self, number: int) -> str | None:
        if self._checkpoint_duration is None:
            return None
        stale = number - self._checkpoint_duration
        spared = self._keep_every is not None and stale % self._keep_every == 0
        return None if stale < 0 or spared else str(stale)

    def _items(self) -> dict[str, bytes]:
        """The files besides the columns. With several streams, Dopamine must find some missing."""
        items = {k: writer.encode_attribute(k, v) for k, v in self._attributes().items()}
        if self.num_streams == 1:
            items[names.ADD_COUNT] = npy.encode(self.add_count)
            items[names.INVALID_RANGE] = npy.encode(self.invalid_range)
            items[names.EPISODE_ENDS] = pickles.dump_set(self._end_slots())
        return items

    def _attributes(self) -> dict[str, Any]:
        """The public attributes that a user or a subclass has added."""
        own = "_return_checkpointable_elements" in self._overridden
        elements = self._return_checkpointable_elements() if own else vars(self)
        return {
            name: value
            for name, value in elements.items()
            if not name.startswith(("_", names.STORE_FILENAME_PREFIX))
            and name not in names.DOPAMINE_ITEMS
            and not (callable(value) and hasattr(type(self), name))  # A patched method.
        }

    # batch_rl's loggers write their own files through these, and through `__dict__`.

    def _publish_attributes(self) -> None:
        shown = names.DOPAMINE_ITEMS if self.num_streams == 1 else ()
        vars(self).update(
            {name: getattr(self, name) for name in shown if hasattr(type(self), name)}
        )

    def _return_checkpointable_elements(self) -> dict[str, Any]:
        self._publish_attributes()
        columns = {names.column(name): rows for name, rows in self._store.items()}
        return columns | {k: v for k, v in vars(self).items() if not k.startswith("_")}

    def _generate_filename(self, checkpoint_dir: Location, name: str, suffix: int | str) -> str:
        return os.path.join(checkpoint_dir, names.file_of(name, str(suffix)))

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k not in names.DOPAMINE_ITEMS}
