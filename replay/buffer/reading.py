"""From a request to a batch of one engine's rows. The caller holds the engine's lock."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replay.buffer.requests import Request
from replay.buffer.schema import Schema
from replay.buffer.source import Plan
from replay.core import selection, trajectories
from replay.core.batches import Arrays, Batch
from replay.core.engine import Engine
from replay.core.keys import as_keys, widen
from replay.core.moves import NO_ROW
from replay.core.samplers import Accepts, Rule
from replay.core.windows import Window
from replay.util import nest

_WORTH_A_THREAD = 1 << 18  # Bytes. Fewer are moved in less time than waking a worker takes.
_NEEDS = "A step needs its whole stack and window, and any priority must be above zero."


class Reader:
    """Chooses rows, and gives them the form that was asked for.

    `veto` can rule out further slots. It gets `NO_ROW` in place of those that are ruled out anyway.
    """

    def __init__(self, engine: Engine, schema: Schema, veto: Accepts | None = None) -> None:
        self.engine = engine
        self.schema = schema
        self._veto = veto

    def serve(self, request: Request) -> Any:
        """What a checked request asks for."""
        if request.method == "valid_keys":
            return self.engine.ring.keys_of(self._valid_slots())
        if request.method == "get" and not np.size(request.args[0]):
            specs = self.specs(Request("get", np.shape(request.args[0])))
            return nest.map_structure(lambda spec: np.empty(spec.shape, spec.dtype), specs)
        return self.result(self.plan(request), request)

    def plan(self, request: Request) -> Batch:
        """Chooses the rows of a checked request."""
        match request.method:
            case "sample":
                return self.steps(*request.args, **dict(request.options))
            case "sample_sequences":
                return self.at(self.following(self.draw(request.args[0]), request.args[1]))
            case "sample_trajectories":
                extent = trajectories.Extent(request.args[1], **dict(request.options))
                return self._trajectories(request.args[0], extent)
            case "get":
                return self._by_keys(self.keys(request.args[0]).reshape(-1))
        raise TypeError(f"This buffer has no {request.method}.")

    def result(self, batch: Batch, request: Request) -> dict[str, Any]:
        """Fills a planned batch, on any thread if it is pinned, and gives it its form."""
        arrays = shaped(batch.fill(), request)
        if self.engine.priorities is not None and "count" in dict(request.options):
            self._weigh_apart(arrays)
        return self.schema.assemble(arrays)

    def result_later(self, batch: Batch, request: Request) -> Plan:
        """A plan that gives `result`."""
        return self.later(functools.partial(self.result, batch, request), batch)

    def later(self, finish: Callable[[], Any], *batches: Batch) -> Plan:
        """A plan whose `finish` may fill these batches at any time, without the lock."""
        is_cheap = sum(batch.nbytes for batch in batches) < _WORTH_A_THREAD
        for batch in batches:
            if is_cheap:
                batch.fill()
            else:
                self.engine.pin(batch)
        return Plan(finish, is_cheap)

    def specs(self, request: Request) -> dict[str, Any]:
        """`specs_for` this engine."""
        prioritized = self.engine.priorities is not None
        return specs_for(request, self.schema, prioritized, self.engine.ring.index_dtype)

    # Steps.

    def steps(
        self,
        batch_size: int,
        update_horizon: int | None = None,
        gamma: float | None = None,
        newest: int | None = None,
        replace: bool = True,
        count: int = 1,
    ) -> Batch:
        """`count` batches of `sample`, as one flat batch."""
        engine = self.engine
        window = engine.windows.window(update_horizon, gamma)
        planner = engine.planner(self.schema.recipe, (count * batch_size,))
        is_usual = newest is None and replace
        if is_usual and (count == 1 or engine.priorities is None):  # Else each has its own strata.
            batch = planner.draw(window) if self._veto is None else None
            return batch or planner.plan(self.draw(count * batch_size, window), window=window)
        if is_usual:
            parts = [self.draw(batch_size, window) for _ in range(count)]
        else:
            parts = [self._select(batch_size, window, newest, replace) for _ in range(count)]
        return planner.plan(np.concatenate(parts), window=window)

    def draw(self, count: int, window: Window | None = None) -> np.ndarray:
        """Slots of steps whose stack and window are there, with replacement."""
        slots = self.engine.sampler.draw(count, Rule(self._drawable(window)))
        if len(slots) < count:
            raise self._nothing_to_draw(window)
        return slots

    def following(self, starts: np.ndarray, length: int) -> np.ndarray:
        """`[B, T]`: each start and the steps after it, up to the first that cannot be drawn."""
        slots = self.engine.windows.following(starts, length)
        mask = self._drawable()(slots.reshape(-1)).reshape(slots.shape)
        mask[:, 0] = True
        slots[~np.logical_and.accumulate(mask, axis=1)] = NO_ROW
        return slots

    def at(self, slots: np.ndarray, literal: bool = False) -> Batch:
        """The batch at these slots, `[B]` or `[B, T]`."""
        return self.engine.planner(self.schema.recipe, slots.shape).plan(slots.reshape(-1), literal)

    def _select(self, size: int, window: Window, newest: int | None, replace: bool) -> np.ndarray:
        slots = selection.select(self.engine, size, self._drawable(window), newest, replace)
        if len(slots) == size:
            return slots
        if not self.engine.episodes.steps:
            raise self._nothing_to_draw(window)
        raise RuntimeError(
            f"Cannot sample a batch of {size}{'' if replace else ' different steps'}: only "
            f"{len(slots)} of the {'stored' if newest is None else f'newest {newest}'} steps may "
            f"be drawn. {_NEEDS}"
        )

    def _drawable(self, window: Window | None = None) -> Accepts:
        return self._vetoed(functools.partial(self.engine.windows.drawable, window=window))

    def _vetoed(self, accepts: Accepts) -> Accepts:
        if (veto := self._veto) is None:
            return accepts
        return lambda slots: veto(np.where(accepts(slots), slots, NO_ROW))

    def _nothing_to_draw(self, window: Window | None) -> RuntimeError:
        horizon = self.engine.windows.horizon if window is None else window[0]
        if (steps := self.engine.episodes.steps) <= self.engine.ring.num_streams * horizon:
            return too_few_rows(self.engine.windows.stack_size, horizon)
        return RuntimeError(
            f"Cannot sample a batch: none of the {steps} stored steps may be drawn. {_NEEDS}"
        )

    def _weigh_apart(self, arrays: dict[str, np.ndarray]) -> None:
        """Weights are relative to the largest of their own batch, and not of all `count`."""
        if "weights" not in self.schema.stored:  # Or else an extra has taken their place.
            arrays["weights"] /= arrays["weights"].max(axis=1, keepdims=True)

    # Trajectories.

    def _trajectories(self, batch_size: int, extent: trajectories.Extent) -> Batch:
        engine = self.engine
        rows = extent.burn_in + extent.length
        known = engine.ring, engine.episodes, engine.windows.stack_size, extent
        accepts = self._vetoed(functools.partial(trajectories.can_anchor, *known))
        needed = rows if extent.cross_episodes else extent.length if extent.full else 1
        # Each row may have a made-up one after it.
        is_hopeless = needed > 2 * engine.ring.held().max()
        anchors = np.empty(0) if is_hopeless else selection.select(engine, batch_size, accepts)
        if len(anchors) < batch_size:
            raise RuntimeError(
                f"Cannot sample trajectories: none fits among the {engine.episodes.steps} stored "
                f"steps, with {', '.join(f'{k}={v}' for k, v in extent._asdict().items())}. Add "
                "more steps, or ask for a shorter length. Any priority must be above zero."
            )
        planner = engine.planner(self.schema.trajectory_recipe, (batch_size, rows))
        return planner.plan_trajectories(anchors, extent.burn_in, extent.cross_episodes)

    # Keys.

    def keys(self, keys: Any) -> np.ndarray:
        """A caller's keys as int64."""
        array = as_keys(keys)
        if array.dtype.itemsize == 8:
            return array.astype(np.int64, copy=False)
        if self.schema.recipe.with_slots and self.engine.gave_as_slots(array):
            raise TypeError("keys must be the int64 'keys' of a batch, got its int32 'indices'.")
        return widen(array, self.engine.ring.newest_key())

    def _valid_slots(self) -> np.ndarray:
        """The slots that `sample` may draw, stream by stream and oldest first."""
        slots = np.concatenate(self.engine.ring.in_order())
        if self.engine.priorities is not None:
            slots = slots[self.engine.priorities.masses.leaves[slots] > 0]
        return slots[self._drawable()(slots)]

    def epoch_keys(self, batch_size: int) -> Iterator[np.ndarray]:
        """The valid keys as they are now, shuffled, in batches that take the lock themselves."""
        ring = self.engine.ring
        shuffled = self.engine.randomness.generator().permutation(ring.keys_of(self._valid_slots()))

        def still_valid(start: int) -> np.ndarray:
            keys = shuffled[start : start + batch_size]
            with self.engine.lock:
                return keys[self.engine.windows.drawable(ring.slots_of(keys)[0])]

        return filter(len, map(still_valid, range(0, len(shuffled), batch_size)))

    def _by_keys(self, keys: np.ndarray) -> Batch:
        if not len(keys):
            raise ValueError("get needs at least one key here.")
        slots, gone = self.engine.ring.slots_of(keys)
        if gone:
            raise KeyError(
                f"Key {keys[slots < 0][0]} is gone: its row was overwritten, or never stored here."
            )
        batch = self.engine.planner(self.schema.recipe, slots.shape).plan_drawable(slots)
        if batch is None:
            raise KeyError(
                f"Key {keys[~self.engine.windows.drawable(slots)][0]} is of no step that can be "
                "drawn: it is a final row, part of its stack is gone, or its window is not known."
            )
        return batch


def specs_for(request: Request, schema: Schema, prioritized: bool, index: Any) -> dict[str, Any]:
    """A batch, with a `Spec` for each array. For `get`, `args` is the keys' shape."""
    options = dict(request.options)
    if request.method == "sample_trajectories":
        leading = request.args[0], options.get("burn_in", 0) + request.args[1]
        return schema.batch_specs(leading, prioritized, index, schema.trajectory_recipe)
    if request.method != "get" and "count" not in options:
        return schema.batch_specs(request.args, prioritized, index)
    outer = (options["count"], *request.args) if "count" in options else request.args
    flat = schema.batch_specs((1,), prioritized, index)
    return nest.map_structure(lambda spec: spec.with_shape(outer + spec.shape[1:]), flat)


def shaped(arrays: Arrays, request: Request) -> Arrays:
    """Gives a batch that was planned as a flat one the leading shape that was asked for."""
    if request.method == "get":
        leading = np.shape(request.args[0])
    elif request.options and (count := dict(request.options).get("count")):
        leading = count, request.args[0]
    else:
        return arrays
    if len(leading) == 1:
        return arrays
    return {name: array.reshape(leading + array.shape[1:]) for name, array in arrays.items()}


def too_few_rows(stack_size: int, horizon: int) -> RuntimeError:
    """The error for sampling before any window is known."""
    return RuntimeError(
        f"Cannot sample a batch with fewer than stack size ({stack_size}) + "
        f"update_horizon ({horizon}) transitions."
    )
