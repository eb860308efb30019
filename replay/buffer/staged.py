"""What a staging area and a wrapper need from a buffer: planned batches, and their shapes."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from replay.buffer.base import NO_LOCK
from replay.buffer.schema import ReplayElement
from replay.compat import overrides
from replay.compat.subclasses import Subclassable
from replay.staging import Request, StagingArea


class Stageable(Subclassable):
    """A buffer whose draws can be split from the copying of their rows."""

    _areas: tuple["weakref.ref[StagingArea]", ...] = ()

    def _attach(self, area: StagingArea) -> None:
        self._areas = tuple(map(weakref.ref, (*self._open_areas(), area)))

    def _open_areas(self) -> list[StagingArea]:
        return [area for ref in self._areas if (area := ref()) is not None and not area._closed]

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[list[StagingArea]]:
        """Takes every lock, in order, for a save or a load."""
        areas = self._open_areas()
        with contextlib.ExitStack() as locks:
            for lock in (
                *(area._paused() for area in areas),
                self._lock or NO_LOCK,
                self._engine.lock,
            ):
                locks.enter_context(lock)
            yield areas

    def _samples_its_own_way(self) -> bool:
        slow = overrides.WHOLE_BATCH | overrides.CONTENT | {"get_transition_elements"}
        return not self._overridden.isdisjoint(slow)

    def _stage(self, request: Request) -> Callable[[], Any] | None:
        """Draws a batch now and returns what completes it; None if an override does both."""
        if self._samples_its_own_way():
            return None
        plans: dict[str, Callable[..., Any]] = {
            "sample": self._plan_steps,
            "sample_sequences": self._plan_sequences,
            "sample_transition_batch": self._plan_tuple,
        }
        with self._lock or NO_LOCK, self._engine.lock:
            batch = plans[request.method](*request.args)
            self._engine.pin(batch)
        if request.method == "sample_transition_batch":
            return lambda: self._as_tuple(batch)
        return lambda: self._schema.assemble(batch.fill())

    def _sample_elements(self, batch_size: int | None, length: int | None) -> list[ReplayElement]:
        """What `sample`, or with a length `sample_sequences`, returns."""
        count = self._count(batch_size)
        leading = (count,) if length is None else (count, length)
        prioritized = self._engine.sampler.priorities is not None
        fields = self._schema.recipe.fields(self._engine.ring, leading, prioritized)
        elements: dict[str, Any] = {name: (shape, dtype) for name, shape, dtype in fields}
        if self._schema.nested:
            state = self._schema.state_shape(*leading), self._schema.state_dtype()
            elements = self._schema.assemble(elements) | {"state": state, "next_state": state}
        if length is None and "sample_transition_batch" in self._overridden:
            elements |= {name: rest for name, *rest in self.get_transition_elements(count)}
        return [ReplayElement(name, *rest) for name, rest in elements.items()]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_areas": ()}
