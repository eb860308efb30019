"""The slower paths that call a subclass's overrides, or hold episodes back for the fork.

tensor2tensor overrides `add` and `is_valid_transition`, and batch_rl `add`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replay.buffer.base import NO_LOCK
from replay.buffer.intake import Intake
from replay.compat import overrides
from replay.compat.held_episodes import HeldEpisodes
from replay.compat.surface import DopamineSurface
from replay.core.batches import Batch
from replay.core.samplers import Rule
from replay.util import nest


class Subclassable(DopamineSurface):
    """Routes the newer methods through whichever of Dopamine's have been replaced."""

    _held: HeldEpisodes | None

    # Adding.

    @functools.cached_property
    def _writer(self) -> Callable[[int, Sequence[Any], int, float], None]:
        if self._held is None:
            return self._engine.add
        return functools.partial(self._held.add, self._engine)

    @functools.cached_property
    def _intake(self) -> Intake:
        intake = self._make_intake()
        if "_check_add_types" in self._overridden:
            intake.before = self._check_add_types
        return intake

    def _add_rows(self, args: Sequence[Any], episode_ends: Any, streams: np.ndarray) -> None:
        if self._held is None and self._overridden.isdisjoint(("add", "_check_add_types")):
            super()._add_rows(args, episode_ends, streams)
            return
        if "add" not in self._overridden:  # An override may take other values than ours.
            self._intake.rows(args, episode_ends, len(streams))
        ends = np.broadcast_to(episode_ends, streams.shape)
        for lane, stream in enumerate(streams.tolist()):
            self._call_add([of_lane(arg, lane) for arg in args], bool(ends[lane]), stream)

    def _is_open(self, stream: int) -> bool:
        return super()._is_open(stream) or (self._held is not None and stream in self._held.rows)

    def _cut(self, stream: int) -> None:
        if self._held is not None and stream in self._held.rows:
            with self._lock or NO_LOCK:
                self._held.cut(self._engine, stream)
        else:
            super()._cut(stream)

    def _add_final_row(self, args: Sequence[Any], stream: int) -> None:
        if "add" in self._overridden and overrides.accepts(self.add, "episode_end"):
            self._call_add(args, True, stream)
        else:
            super()._add_final_row(args, stream)

    def _call_add(self, args: Sequence[Any], episode_end: bool, stream: int) -> None:
        keywords: dict[str, Any] = {"episode_end": episode_end, "stream": stream}
        self.add(*args, **{name: value for name, value in keywords.items() if value})

    # Sampling.

    def _rule(self) -> Rule:
        rule = self._own_rule
        if self._overridden.isdisjoint(overrides.VALIDITY):
            return rule

        def accepts(slots: np.ndarray) -> np.ndarray:
            return self._ask_override(np.where(rule.accepts(slots), slots, -1))

        return rule._replace(accepts=accepts)

    def _slots_from_override(self, count: int) -> np.ndarray:
        return self._given_slots(self.sample_index_batch(count), count)

    def _apply_overrides(self, batch: Batch, slots: np.ndarray) -> None:
        if not self._overridden.isdisjoint(("get_observation_stack", "get_range")):
            self._read_through_overrides(batch, slots)

    def _read_through_overrides(self, batch: Batch, slots: np.ndarray) -> None:
        arrays, size = batch.fill(), self._engine.ring.stream_capacity
        starts, lengths = slots.reshape(-1), batch.windows.lengths
        nexts = starts // size * size + (starts + lengths) % size
        known = batch.windows.grids[:, :, -1] >= 0  # [2, N]
        for name, places, wanted in zip(
            ("state", "next_state"), (starts, nexts), known, strict=True
        ):
            if name not in self._schema.extras:
                self._restack(arrays, name, np.where(wanted, places, -1).reshape(slots.shape))
        if "get_range" in self._overridden:
            rewards = arrays["reward"].reshape(len(starts), *self._reward_shape)
            for line in np.flatnonzero(known[0]):
                start, length = int(starts[line]), int(lengths[line])
                window = self.get_range(self._store["reward"], start, start + length)
                rewards[line] = np.tensordot(self._engine.episodes.powers[:length], window, 1)

    def _restack(self, arrays: dict[str, np.ndarray], name: str, slots: np.ndarray) -> None:
        """An override may give stacks of another shape, so the first one decides it."""
        places = list(zip(*np.nonzero(slots >= 0), strict=True))
        for number, place in enumerate(places):
            for path, stack in nest.paths(self.get_observation_stack(int(slots[place]))):
                key = ".".join((name, *path))
                if number == 0 and arrays[key].shape != slots.shape + np.shape(stack):
                    arrays[key] = np.zeros(slots.shape + np.shape(stack), arrays[key].dtype)
                arrays[key][place] = stack

    def _sample_from_override(self, batch_size: int | None) -> dict[str, Any]:
        # The override's arrays, with what the tuple lacks worked out from its indices. It takes
        # `_lock` itself, and that comes before the engine's lock, so neither is held across it.
        values = self.sample_transition_batch(batch_size)
        names = [element.name for element in self.get_transition_elements(batch_size)]
        given = dict(zip(names, values, strict=True))
        with self._engine.lock:
            slots = self._given_slots(given["indices"], len(given["indices"]))
            return self._schema.assemble(self._plan(slots, literal=True).fill()) | given


def of_lane(values: Any, lane: int) -> Any:
    """One stream's share of an argument of `add_batch`; a lone priority is everyone's."""
    return nest.from_paths(
        (path, value[lane] if np.ndim(value) else value) for path, value in nest.paths(values)
    )
