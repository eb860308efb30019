"""What staging areas and the TensorFlow wrappers ask of whatever they draw batches from."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from replay.util import forks
from replay.util.checks import whole_number


class Request(NamedTuple):
    """A kind of batch: the method that gives it, and the arguments to call it with."""

    method: str
    args: tuple[int, ...] = ()


class Source:
    """Something to draw batches from. The names are private, since users implement none of this.

    Attributes:
        _batch_size: The size of a batch that is asked for without one.
        _areas: The staging areas that draw from it, whose batches belong in its checkpoints.
    """

    _batch_size: int
    _areas: "Areas"

    def _can_plan(self) -> bool:
        """Whether `_plan_request` works. If not, only the public methods give batches."""
        return True

    def _plan_request(self, request: Request) -> Callable[[], Any]:
        """Draws a batch's rows now, and returns a function that gives the batch, on any thread."""
        raise NotImplementedError

    def _batch_specs(self, request: Request) -> dict[str, Any]:
        """A batch, with a `Spec` in the place of each array."""
        raise NotImplementedError

    def _count(self, batch_size: Any) -> int:
        """A caller's `batch_size`, checked."""
        if batch_size is None:
            return self._batch_size
        is_usual = type(batch_size) is int and batch_size > 0
        return batch_size if is_usual else whole_number("batch_size", batch_size)


def request_for(memory: Any, method: str, batch_size: int | None, *length: int) -> Request:
    """A checked request. A `memory` that is no `Source` is left to choose a missing size itself."""
    lengths = [whole_number("length", value) for value in length]
    if isinstance(memory, Source):
        return Request(method, (memory._count(batch_size), *lengths))
    if batch_size is None and not length:
        return Request(method)
    return Request(method, (whole_number("batch_size", batch_size), *lengths))


class _Area(Protocol):
    def _snapshot(self) -> tuple[Any, ...]: ...

    def _restore(self, snapshot: tuple[Any, ...]) -> None: ...


class Areas:
    """The open staging areas of one source. They share `lock`, which comes before all others."""

    def __init__(self) -> None:
        self.lock = forks.new_lock()
        self._areas: weakref.WeakKeyDictionary[_Area, None] = weakref.WeakKeyDictionary()

    def attach(self, area: _Area) -> None:
        """Counts `area` in, until it is detached or collected."""
        with self.lock:
            self._areas[area] = None

    def detach(self, area: _Area) -> None:
        """Counts `area` out."""
        with self.lock:
            self._areas.pop(area, None)

    def snapshot(self) -> tuple[Any, ...]:
        """Each area's batches, once its worker is idle. Hold `lock` for as long as they count."""
        return tuple(area._snapshot() for area in list(self._areas))

    def wait(self) -> None:
        """Waits until the workers are idle. They stay so while `lock` is held."""
        self.snapshot()

    def restore(self, snapshot: tuple[Any, ...] = ()) -> None:
        """Replaces each area's batches with those of a snapshot, or else with none."""
        with self.lock:
            for number, area in enumerate(list(self._areas)):
                area._restore(snapshot[number] if number < len(snapshot) else ())
