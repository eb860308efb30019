"""Batches that are made of several sources', in fixed shares."""

import functools
import operator
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from replay.buffer.requests import Readable, Request
from replay.buffer.schema import Spec
from replay.buffer.source import Plan, Source
from replay.core.fields import Field, convert
from replay.core.keys import as_keys, widen
from replay.core.outputs import aligned_empty
from replay.core.priorities import Priorities
from replay.util import nest
from replay.util.checks import not_negative

# Only some buffers' batches have these. A mix leaves them out unless all of its sources do.
_OPTIONAL = ("next_action", "next_reward", "sampling_probabilities")


class Mix(Source, Readable):
    """Draws each batch from `sources`, in order, with `shares` of it from each.

    Where a share of the batch is no whole number, it is rounded up or down at random, so that it is
    exact on average. Add to the sources themselves, and save each of them.
    """

    def __init__(self, sources: Sequence[Any], shares: Sequence[float]) -> None:
        self.sources: tuple[Any, ...] = tuple(sources)
        if strangers := [source for source in self.sources if not isinstance(source, Source)]:
            raise TypeError(f"Mix takes this package's buffers and sources, got {strangers[0]!r}.")
        self._shares = [not_negative("A share", share) for share in shares]
        if len(self._shares) != len(self.sources) or abs(sum(self._shares) - 1) > 1e-6:
            raise ValueError(
                f"shares must be one for each of the {len(self.sources)} sources, and add up to 1; "
                f"got {list(shares)}."
            )
        # A key is its source's own, followed by these bits for the source. JAX keeps the low bits.
        self._source_bits = (len(self.sources) - 1).bit_length()
        # Staged batches and the rounding belong to the first source whose checkpoint keeps them.
        self._keeper = next((s for s in self.sources if s._saves_staged), self.sources[0])
        self._saves_staged = self._keeper._saves_staged
        self._areas = self._keeper._areas
        self._staged_as = f"Mix {self._shares}"
        self._batch_size = self.sources[0]._batch_size
        self._gamma = self.sources[0]._gamma
        self._specs = functools.lru_cache(8)(functools.partial(_joint_specs, self.sources))
        one = Request("sample", (1,))
        self._specs(one)  # Refuses sources that do not fit together.
        self._prioritized = {
            n for n, s in enumerate(self.sources) if "weights" in s._batch_specs(one)
        }
        # Horizons may differ, since each row has its own `discount`.
        gammas = [source._gamma for source in self.sources]
        if not np.allclose(gammas, self._gamma, rtol=0, atol=1e-7):
            warnings.warn(
                f"The sources differ in gamma: {gammas}. Their rows would be targets for different "
                "value functions, so build each with the same gamma.",
                stacklevel=2,
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Mix, (self.sources, self._shares)

    @property
    def shares(self) -> tuple[float, ...]:
        """How much of a batch each source gives."""
        return tuple(self._shares)

    @property
    def beta(self) -> float:
        """That of the first source that has priorities. Assigning it sets that of each."""
        return self.sources[min(self._prioritized, default=0)].beta

    @beta.setter
    def beta(self, beta: float) -> None:
        for number in self._prioritized or {0}:  # Without any priorities, that one refuses.
            self.sources[number].beta = beta

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Passes each priority on to its row's source, if that has priorities."""
        keys = self._keys(keys)
        values = Priorities(1).check_many(priorities, keys.shape)  # Before any source is changed.
        if not self._prioritized:
            raise TypeError("None of this mix's sources has priorities.")
        for number, places, own in self._by_source(keys):
            if number in self._prioritized:
                self.sources[number].update_priorities(own, values[places])

    def update(self, keys: Any, **values: Any) -> None:
        """Passes each new value on to its row's source."""
        keys = self._keys(keys)
        values = {name: self._checked(name, value, keys.shape) for name, value in values.items()}
        calls = []
        for number, places, own in self._by_source(keys):
            source = self.sources[number]
            if not hasattr(source, "update"):
                raise TypeError(f"Some keys are of a {type(source).__name__}, which is read-only.")
            parts = nest.map_leaves(operator.itemgetter(places), values)
            calls.append(functools.partial(source.update, own, **parts))
        for call in calls:
            call()

    @property
    def dropped_updates(self) -> int:
        """How many updates came too late, in all sources together."""
        return sum(getattr(source, "dropped_updates", 0) for source in self.sources)

    def _serve(self, request: Request) -> Any:
        request = request.checked(self._batch_size)
        if request.method == "get":
            return self._get(self._keys(request.args[0]))
        parts = self._parts(request)
        return self._joined(request, {n: part.call(self.sources[n]) for n, part in parts.items()})

    def _can_plan(self) -> bool:
        return super()._can_plan() and all(source._can_plan() for source in self.sources)

    def _plan_request(self, request: Request) -> Plan:
        plans = {n: self.sources[n]._plan_request(part) for n, part in self._parts(request).items()}
        return Plan(
            lambda: self._joined(request, {n: plan.finish() for n, plan in plans.items()}),
            all(plan.is_cheap for plan in plans.values()),
        )

    def _batch_specs(self, request: Request) -> dict[str, Any]:
        return dict(self._specs(request))

    def _epoch_keys(self, batch_size: int | None) -> Iterator[np.ndarray]:
        raise TypeError("A Mix has no epoch. Ask one of its sources.")

    def _widen(self, keys: np.ndarray, bits: int) -> np.ndarray:
        low = widen(keys, 0, bits)  # Not negative, unless it is no key.
        wide = low.reshape(-1).copy()
        for number, places, own in self._by_source(low):
            own = self.sources[number]._widen(own, bits - self._source_bits)
            wide[places] = own << self._source_bits | number
        return wide.reshape(keys.shape)

    def _checked(self, name: str, value: Any, shape: tuple[int, ...]) -> Any:
        """A value for keys of this shape as `[N, ...]`, before any source is changed."""

        def check(spec: Spec, leaf: Any) -> np.ndarray:
            array = convert(Field(name, spec.shape[1:], spec.dtype), leaf, shape, name == "reward")
            return array.reshape(-1, *spec.shape[1:])

        specs = self._specs(Request("sample", (1,)))
        if name not in specs:
            raise ValueError(f"update was given {name!r}, which the sources do not store.")
        return nest.map_structure(check, specs[name], value)

    def _keys(self, keys: Any) -> np.ndarray:
        array = as_keys(keys)
        return array.astype(np.int64) if array.dtype.itemsize == 8 else self._widen(array, 32)

    def _fraction(self) -> float:
        return self._keeper._fraction()

    def _parts(self, request: Request) -> dict[int, Request]:
        """What to ask of each source that has a part in this batch, by its number."""
        if not request.method.startswith("sample") or request.method == "sample_transition_batch":
            raise TypeError(f"A Mix has no {request.method}. Ask one of its sources.")
        size, *rest = request.args
        ends = np.round(np.cumsum(self._shares) / sum(self._shares) * size, 6)
        if (ends % 1).any():
            ends += self._fraction()
        sizes = np.diff(np.minimum(ends.astype(int), size), prepend=0).tolist()
        return {n: request._replace(args=(part, *rest)) for n, part in enumerate(sizes) if part}

    def _joined(self, request: Request, parts: dict[int, dict[str, Any]]) -> dict[str, Any]:
        axis = int("count" in dict(request.options))
        for number, part in parts.items():
            keys = np.where(part["keys"] < 0, -1, part["keys"] << self._source_bits | number)
            parts[number] = {"weights": np.ones(keys.shape[: axis + 1]), **part, "keys": keys}

        def join(spec: Spec, *arrays: np.ndarray) -> np.ndarray:
            shapes = (array.shape[: axis + 1] + spec.shape[axis + 1 :] for array in arrays)
            pieces = list(map(np.reshape, arrays, shapes))
            return np.concatenate(pieces, axis, out=aligned_empty(spec.shape, spec.dtype))

        # This call's n and gamma change no shape, and would only crowd the cache.
        options = tuple(item for item in request.options if item[0] in ("count", "burn_in"))
        specs = self._specs(request._replace(options=options))
        return nest.map_structure(join, specs, *({n: p[n] for n in specs} for p in parts.values()))

    def _get(self, keys: np.ndarray) -> dict[str, Any]:
        routes = list(self._by_source(keys))
        if not keys.size or sum(len(places) for _, places, _ in routes) < keys.size:
            raise KeyError(f"get needs keys that this mix gave out, got {keys}.")
        parts = {
            number: Request("get", (own,)).call(self.sources[number]) for number, _, own in routes
        }
        order = np.argsort(np.concatenate([places for _, places, _ in routes])).reshape(keys.shape)
        joined = self._joined(Request("sample", (keys.size,)), parts)
        return nest.map_leaves(lambda array: array[order], joined)

    def _by_source(self, keys: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """The number of each source that has any of these keys, their flat places, and its own."""
        flat = keys.reshape(-1)
        numbers = np.where(flat < 0, -1, flat & (1 << self._source_bits) - 1)
        for number in range(len(self.sources)):
            if len(places := np.flatnonzero(numbers == number)):
                yield number, places, flat[places] >> self._source_bits


def _joint_specs(sources: Sequence[Source], request: Request) -> dict[str, Any]:
    """A batch in dtypes that hold every source's. Raises if they differ by more than that."""
    each = [source._batch_specs(request) for source in sources]
    weights = next((specs["weights"] for specs in each if "weights" in specs), None)
    partial = {name for name in _OPTIONAL if not all(name in specs for specs in each)}
    left_out = {"indices", "weights", *partial}  # Slots mean nothing without their source.
    first, *others = ({n: s for n, s in specs.items() if n not in left_out} for specs in each)
    for other in others:
        leaves = nest.flatten_like(first, other, ("Each source's batch",))
        pairs = zip(nest.with_paths(first), leaves, strict=True)
        first = nest.pack(
            first, (_joint_spec(path, ours, theirs) for (path, ours), theirs in pairs)
        )
    return first if weights is None else first | {"weights": weights}


def _joint_spec(path: nest.Path, ours: Spec, theirs: Spec) -> Spec:
    """Axes of length 1 do not count, since only Dopamine's classes give a stack of 1 an axis."""
    shapes = [[size for size in spec.shape if size != 1] for spec in (ours, theirs)]
    kinds = {ours.dtype.kind, theirs.dtype.kind}
    if shapes[0] != shapes[1] or not (len(kinds) == 1 or kinds <= set("biu")):
        raise ValueError(
            f"The sources differ in {nest.key_of(path)}: {ours.dtype} {ours.shape[1:]}, and "
            f"{theirs.dtype} {theirs.shape[1:]}."
        )
    return Spec(min(ours.shape, theirs.shape, key=len), np.result_type(ours.dtype, theirs.dtype))
