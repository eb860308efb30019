"""What staging areas and the TensorFlow wrappers ask of whatever they draw batches from."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from replay.buffer.requests import Request
from replay.core.keys import widen
from replay.util import forks
from replay.util.checks import whole_number

_SAMPLING = {"sample", "sample_sequences", "sample_trajectories", "sample_transition_batch"}


class Plan(NamedTuple):
    """A batch whose rows are drawn."""

    finish: Callable[[], Any]  # Gives the batch, on any thread.
    is_cheap: bool = False  # Whether that takes less time than waking a worker.


class Source:
    """Something to draw batches from. The names are private, since users implement none of this.

    Attributes:
        _batch_size: The size of a batch that is asked for without one.
        _gamma: The discount of a batch that is asked for without one.
        _areas: The staging areas that draw from it, whose batches belong in its checkpoints.
        _saves_staged: Whether its checkpoints hold those batches themselves.
        _staged_as: A label for its staged batches, if they go into another source's checkpoints.
        _reader: Its `Reader`, if its rows are in one engine. It then has `_plan_with` too.
    """

    _batch_size: int
    _gamma: float
    _areas: "Areas"
    _saves_staged = False
    _staged_as = ""
    _reader: Any = None
    _is_plain_subclass = True

    def __init_subclass__(cls, **options: Any) -> None:
        """Notes whether a user's class overrides sampling, which a plan would bypass."""
        super().__init_subclass__(**options)
        users = (base for base in cls.__mro__ if not base.__module__.startswith("replay."))
        cls._is_plain_subclass = all(_SAMPLING.isdisjoint(vars(base)) for base in users)

    def __bool__(self) -> bool:
        """True even when it is empty, so that `if buffer:` asks only whether there is one."""
        return True

    def _can_plan(self) -> bool:
        """Whether `_plan_request` works. If not, only the public methods give batches."""
        return self._is_plain_subclass

    def _plan_request(self, request: Request) -> Plan:
        """Draws the rows of a checked request now."""
        raise NotImplementedError

    def _batch_specs(self, request: Request) -> dict[str, Any]:
        """A batch, with a `Spec` in the place of each array."""
        raise NotImplementedError

    def _widen(self, keys: np.ndarray, bits: int) -> np.ndarray:
        """The int64 keys of which only the lowest `bits` are given, as after JAX narrowed them."""
        return widen(keys, self._reader.engine.ring.newest_key() if self._reader else 0, bits)

    def _fraction(self) -> float:
        """A random number below 1, from the generator that its checkpoints hold, if any."""
        if self._reader is None:
            return np.random.random()
        with self._reader.engine.lock:
            return self._reader.engine.randomness.generator().random()

    def _count(self, batch_size: Any) -> int:
        """A caller's `batch_size`, checked."""
        if batch_size is None:
            return self._batch_size
        is_usual = type(batch_size) is int and batch_size > 0
        return batch_size if is_usual else whole_number("batch_size", batch_size)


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
