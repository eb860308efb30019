"""One batch from several sources: splitting a query, joining the parts, and routing keys back."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from replay.buffer.queries import ByKeys, Query, Steps, TooFewRowsError, Tuples
from replay.buffer.sink import Sink
from replay.buffer.source import Plan, Source, plan_of
from replay.checkpoint import CheckpointMismatchError, commit, names
from replay.checkpoint.files import Manifest
from replay.checkpoint.saved import load_newest, open_of_kind
from replay.checkpoint.stored import checked_numbers, folder_of
from replay.core.fields import Field, convert
from replay.core.memory import address_of
from replay.core.outputs import ALIGNMENT, aligned_empty
from replay.core.priorities import Priorities
from replay.core.ring import as_keys, one_key, widen
from replay.core.storage import require_memory
from replay.util import Closing, nest
from replay.util.checks import not_negative
from replay.util.folders import Folder, open_folder
from replay.util.paths import Location

_KIND = "mix"
# Only the batches of Dopamine's classes have these. A mix keeps those that all its sources have.
_DOPAMINES = {"next_action", "next_reward", "sampling_probabilities"}


class Part(NamedTuple):
    """What one source is asked for, and where its rows go in the whole batch."""

    source: int
    query: Query
    places: tuple[Any, ...]  # An index for each leading axis that the parts share out.


def split(query: Query, shares: np.ndarray, fractions: np.ndarray) -> list[Part]:
    """A sampling query's parts. `fractions` has a random one for each batch, to round it with."""
    size = query.batch_size
    if np.count_nonzero(shares) == 1:
        return [Part(int(shares.argmax()), query, (slice(None),) * len(query.drawn))]
    ends = np.round(np.cumsum(shares) / shares.sum() * size, 6)
    ends = np.minimum((ends + fractions[:, None]).astype(int), size)  # [batches, sources]
    # A larger fraction never ends a part earlier, so batches with the same total are split alike.
    totals = ends.sum(axis=1)
    parts = []
    for total in sorted(set(totals.tolist())):
        batches = np.flatnonzero(totals == total)
        stops = ends[batches[0]].tolist()
        for source, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
            if stop > start and len(query.drawn) > 1:
                part = query.but(batch_size=stop - start, count=len(batches))
                parts.append(Part(source, part, (batches, slice(start, stop))))
            elif stop > start:
                parts.append(
                    Part(source, query.but(batch_size=stop - start), (slice(start, stop),))
                )
    return parts


def join(fields: Any, parts: Sequence[Part], batches: Sequence[Any]) -> Any:
    """The batch of these `fields`, from that of each part. It may keep a lone part's arrays."""
    if isinstance(fields, dict):  # A part may have further names.
        return {n: join(each, parts, [batch[n] for batch in batches]) for n, each in fields.items()}
    if not isinstance(fields, Field):
        return nest.map_structure(lambda field, *some: join(field, parts, some), fields, *batches)
    first = batches[0]
    is_whole = (first.shape, first.dtype) == (fields.shape, fields.dtype)
    if is_whole and address_of(first) % ALIGNMENT == 0:
        return first
    out = aligned_empty(fields.shape, fields.dtype)
    for part, array in zip(parts, batches, strict=True):
        axes = len(part.places)
        out[part.places] = array.reshape(array.shape[:axes] + fields.shape[axes:])
    return out


def joint_keys(keys: np.ndarray, source: int, bits: int) -> np.ndarray:
    """A source's keys, followed by its number in so many bits: JAX keeps a key's lowest."""
    return np.where(keys < 0, -1, keys << bits | source)


def routes(keys: np.ndarray, bits: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """The number of each source that has any of these keys, their flat places, and its own keys."""
    flat = keys.reshape(-1)
    sources = np.where(flat < 0, -1, flat & (1 << bits) - 1)
    for source in np.unique(sources[sources >= 0]).tolist():
        places = np.flatnonzero(sources == source)
        yield source, places, flat[places] >> bits


class Joint(Source, Closing):
    """A source whose rows are in `count` others. Each of its keys says in which.

    A subclass says how to reach those, and how a batch is shared out among them.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._bits = (count - 1).bit_length()

    def _call(self, calls: dict[int, Callable[[Any], Any]]) -> dict[int, Any]:
        """Calls each function with the source of its number."""
        raise NotImplementedError

    def _widen_for(self, number: int, keys: np.ndarray, bits: int) -> np.ndarray:
        """That source's `widen`."""
        raise NotImplementedError

    def widen(self, keys: np.ndarray, bits: int) -> np.ndarray:
        wide = widen(keys, 0, bits)  # Not negative, unless it is no key.
        for number, places, own in self._routes(wide):
            own = self._widen_for(number, own, bits - self._bits)
            wide.flat[places] = joint_keys(own, number, self._bits)
        return wide

    def valid_keys(self) -> np.ndarray:
        each = self._call_all("valid_keys").items()
        return np.concatenate([joint_keys(keys, number, self._bits) for number, keys in each])

    def episodes(self) -> dict[str, np.ndarray]:
        each = self._call_all("episodes")
        for number, episodes in each.items():
            episodes["key"] = joint_keys(episodes["key"], number, self._bits)
        return nest.map_structure(lambda *arrays: np.concatenate(arrays), *each.values())

    def get_episode(self, key: Any) -> dict[str, Any]:
        number, rows = self._call_with_key("get_episode", key)
        return rows | {"keys": joint_keys(rows["keys"], number, self._bits)}

    def remove_episode(self, key: Any) -> None:
        self._call_with_key("remove_episode", key)
        self.areas.drop()

    def _call_all(self, method: str) -> dict[int, Any]:
        return self._call(dict.fromkeys(range(self._count), operator.methodcaller(method)))

    def _call_with_key(self, method: str, key: Any) -> tuple[int, Any]:
        for number, _, own in self._routes(self._keys(one_key(key))):
            return self._call({number: operator.methodcaller(method, own)}).popitem()
        raise KeyError(f"Key {key} is not one that this {type(self).__name__} gave out.")

    def _keys(self, keys: Any) -> np.ndarray:
        array = as_keys(keys)
        return array.astype(np.int64) if array.dtype.itemsize == 8 else self.widen(array, 32)

    def _routes(self, keys: np.ndarray) -> list[tuple[int, np.ndarray, np.ndarray]]:
        return [route for route in routes(keys, self._bits) if route[0] < self._count]

    def _parts(self, query: Query, shares: Any) -> list[Part]:
        if isinstance(query, ByKeys):
            found = self._routes(self._keys(query.keys))
            parts = [Part(number, ByKeys(own), (places,)) for number, places, own in found]
            if sum(len(part.places[0]) for part in parts) < query.keys.size:
                raise KeyError(f"get needs keys that this source gave out, got {query.keys}.")
            return parts
        batches = math.prod(query.drawn[:-1])
        require_memory(f"{batches:,} batches", 64 * batches * query.batch_size)
        return split(query, shares, self.generator().random(batches))

    def _joined(self, query: Query, parts: list[Part], batches: list[Any]) -> dict[str, Any]:
        for place, (part, batch) in enumerate(zip(parts, batches, strict=True)):
            keys = joint_keys(batch["keys"], part.source, self._bits)
            weights = np.ones(keys.shape[: len(part.places)])  # For a source without priorities.
            batches[place] = {"weights": weights, **batch, "keys": keys}
            if "keys" in (rows := batch.get("unroll", {})):
                rows["keys"] = joint_keys(rows["keys"], part.source, self._bits)
        if not isinstance(query, ByKeys):
            return join(self.spec(query), parts, batches)
        flat = join(self.spec(Steps(query.keys.size)), parts, batches)
        return nest.map_leaves(lambda array: array.reshape(query.shape + array.shape[1:]), flat)


class Mix(Joint):
    """Draws each batch from `sources`, in order, with `shares` of it from each.

    Where a share of the batch is no whole number, it is rounded up or down at random, so that it is
    exact on average. While a source holds too few steps to give any, the others fill its share.
    Add to the sources themselves. They are saved, loaded and closed as one.
    """

    def __init__(self, sources: Sequence[Any], shares: Sequence[float]) -> None:
        self.sources: tuple[Any, ...] = tuple(sources)
        if strangers := [source for source in self.sources if not isinstance(source, Source)]:
            raise TypeError(f"Mix takes this package's buffers and sources, got {strangers[0]!r}.")
        self.shares = shares
        # Horizons may differ, since each row has its own `discount`.
        gammas = [source.gamma for source in self.sources]
        if not np.allclose(gammas, gammas[0], rtol=0, atol=1e-7):
            raise ValueError(
                f"The sources differ in gamma: {gammas}. Their rows would be targets for different "
                "value functions, so build each with the same gamma."
            )
        super().__init__(len(self.sources))
        # Staged batches and the rounding belong to the first source whose checkpoint keeps them.
        self._keeper = next((s for s in self.sources if s.saves_staged), self.sources[0])
        self.saves_staged = self._keeper.saves_staged
        self.areas = self._keeper.areas
        for source in self.sources:
            source.areas.mixes.add(self.areas)
        self.staged_as = f"Mix {self._shares.tolist()}"
        self._saves = commit.Saves()
        self._fields = functools.lru_cache(8)(functools.partial(_joint_fields, self.sources))
        self._fields(Steps(1))  # Refuses sources that do not fit together.
        self._prioritized = [source for source in self.sources if source.prioritized]

    def __reduce__(self) -> tuple[Any, ...]:
        return Mix, (self.sources, self.shares)

    @property
    def shares(self) -> Sequence[float]:
        """How much each source gives of the batches that are drawn from now on."""
        return tuple(self._shares.tolist())

    @shares.setter
    def shares(self, shares: Sequence[float]) -> None:
        checked = np.array([not_negative("A share", share) for share in shares])
        if len(checked) != len(self.sources) or abs(checked.sum() - 1) > 1e-6:
            raise ValueError(
                f"shares must be one for each of the {len(self.sources)} sources, and add up to 1; "
                f"got {list(shares)}."
            )
        self._shares = checked

    @property
    def batch_size(self) -> int:
        """The first source's."""
        return self.sources[0].batch_size

    @property
    def gamma(self) -> float:
        """That of every source."""
        return self.sources[0].gamma

    @property
    def update_horizon(self) -> int:
        """That of the source that `sink` adds to."""
        return self._keeper.update_horizon

    @property
    def add_count(self) -> int:
        """That of the source that `sink` adds to."""
        return self._keeper.add_count

    @property
    def sink(self) -> Sink:
        """Where recorders and agents add: to the first source that holds its own rows."""
        return self._keeper.sink

    @property
    def beta(self) -> float:
        """That of the first source that has priorities. Assigning it sets that of each."""
        return (self._prioritized or self.sources)[0].beta

    @beta.setter
    def beta(self, beta: float) -> None:
        for source in self._prioritized or [self._keeper]:  # Without any priorities, it refuses.
            source.beta = beta

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Passes each priority on to its row's source, if that has priorities."""
        keys = self._keys(keys)
        values = Priorities(1).check_many(priorities, keys.shape)  # Before any source is changed.
        if not self._prioritized:
            raise TypeError("None of this mix's sources has priorities.")
        for number, places, own in self._routes(keys):
            if (source := self.sources[number]) in self._prioritized:
                source.update_priorities(own, values[places])

    def update(self, keys: Any, **values: Any) -> None:
        """Passes each new value on to its row's source."""
        keys = self._keys(keys)
        known = self._fields(Steps(1))
        if unknown := values.keys() - known.keys():
            raise ValueError(f"update was given {min(unknown)!r}, which the sources do not store.")

        def checked(field: Field, value: Any) -> np.ndarray:
            row = field.but(shape=field.shape[1:], finite=field.name == "reward")
            return convert(row, value, keys.shape).reshape(-1, *row.shape)

        # All is checked and looked up before any source is changed.
        values = nest.map_structure(checked, {name: known[name] for name in values}, values)
        calls = []
        for number, places, own in self._routes(keys):
            if not hasattr(source := self.sources[number], "update"):
                raise TypeError(f"Some keys are of a {type(source).__name__}, which is read-only.")
            calls.append((source.update, own, nest.map_leaves(operator.itemgetter(places), values)))
        for update, own, parts in calls:
            update(own, **parts)

    @property
    def dropped_updates(self) -> int:
        """How many updates came too late, in all sources together."""
        return sum(getattr(source, "dropped_updates", 0) for source in self.sources)

    def spec(self, query: Query) -> dict[str, Any]:
        if isinstance(query, Steps):  # Its other arguments would only crowd the cache.
            return dict(
                self._fields(Steps(query.batch_size, count=query.count, unroll=query.unroll))
            )
        if isinstance(query, ByKeys):
            return _joint_fields(self.sources, query)
        return dict(self._fields(query))

    def read(self, query: Query) -> Any:
        def read(source: Source, part: Query) -> Any:  # A plan copies what a user's sampler gives.
            return plan_of(source, part).finish() if source.is_custom else part.ask(source)

        return self._joined(query, *self._ask_each(query, read))

    def plan(self, query: Query) -> Plan:
        parts, plans = self._ask_each(query, plan_of)
        return Plan(
            lambda: self._joined(query, parts, [plan.finish() for plan in plans]),
            all(plan.is_cheap for plan in plans),
            any(plan.draws_late for plan in plans),
        )

    def generator(self) -> np.random.Generator:
        return self._keeper.generator()

    def _call(self, calls: dict[int, Callable[[Any], Any]]) -> dict[int, Any]:
        return {number: call(self.sources[number]) for number, call in calls.items()}

    def _widen_for(self, number: int, keys: np.ndarray, bits: int) -> np.ndarray:
        return self.sources[number].widen(keys, bits)

    def _ask_each(
        self, query: Query, ask: Callable[[Source, Query], Any]
    ) -> tuple[list[Part], list[Any]]:
        """A query's parts, and the answer to each. A source that is still empty has none."""
        if isinstance(query, Tuples):
            raise TypeError(f"A Mix has no {query.call}. Ask one of its sources.")
        shares = self._shares
        while True:
            parts = self._parts(query, shares)
            answers: list[Any] = []
            try:
                for part in parts:
                    answers.append(ask(self.sources[part.source], part.query))
                return parts, answers
            except TooFewRowsError:
                shares = shares * (np.arange(len(shares)) != parts[len(answers)].source)
                if not shares.any():
                    raise

    # Checkpoints. Each source has an ordinary one in a folder, and the mix's manifest names those.

    def save(
        self, directory: Location, number: int, *, wait: bool = True, keep_last: int | None = None
    ) -> Future[None] | None:
        """`ReplayBuffer.save` for all sources. It counts only once every one is whole."""
        number, keep_last = checked_numbers(number, keep_last)
        self._saves.settle()
        folder = open_folder(directory).absolute()
        manifest = self._manifest()
        parts = zip(self.sources, manifest.parts(folder, str(number)), strict=True)
        futures = [source.save(part.location, number, wait=wait) for source, part in parts]

        def finish() -> None:
            # Each is asked, so that no source raises the error again at its next call.
            for error in filter(None, [future.exception() for future in futures if future]):
                raise error
            commit.write(folder, str(number), manifest, {}, keep_last)

        if not wait:
            return self._saves.start(folder, finish)
        finish()
        return None

    def load(self, directory: Location, number: int | None = None, **options: Any) -> Any:
        """`ReplayBuffer.load` for all sources and the shares, or else for none."""

        def load(number: int) -> None:
            parts, self.shares = self.check_load(directory, number, **options)
            for source, part in zip(self.sources, parts, strict=True):
                source.load(part.location, number, **options)

        self._saves.settle()
        return load_newest(directory, number, load)

    def check_load(
        self, directory: Location | Folder, number: int, **options: Any
    ) -> tuple[list[Folder], list[float]]:
        """Raises what `load` would. Returns each source's folder, and the saved shares."""
        saved = open_of_kind(directory, number, _KIND)
        parts = saved.manifest.parts(saved.folder, saved.suffix)
        if len(parts) != len(self.sources):
            raise CheckpointMismatchError(
                f"{saved} has {len(parts)} sources, but the mix has {len(self.sources)}."
            )
        for source, part in zip(self.sources, parts, strict=True):
            source.check_load(part, number, **options)
        return parts, saved.settings["shares"]

    def state_dict(self) -> dict[str, list[bytes]]:
        """A checkpoint's files, by their paths in its folder."""
        manifest = self._manifest()
        state = {names.manifest("0"): [manifest.encode()]}
        for number, source in enumerate(self.sources):
            part = names.part_folder("0", manifest.save_id, number)
            state |= {f"{part}/{name}": pieces for name, pieces in source.state_dict().items()}
        return state

    def load_state_dict(self, state: Mapping[str, list[bytes]], **options: Any) -> None:
        """`load`, from what `state_dict` gave."""
        parts: Any
        parts, self.shares = self.check_load(folder_of(state), 0, **options)
        for source, part in zip(self.sources, parts, strict=True):
            source.load_state_dict(part.files, **options)

    def close(self) -> None:
        """Waits for any save, and closes every source."""
        with self._saves.closing(), contextlib.ExitStack() as stack:
            for source in self.sources:
                stack.callback(source.close)

    def _manifest(self) -> Manifest:
        return Manifest(names.new_save_id(), {"kind": _KIND, "shares": self.shares}, None, {})


def _joint_fields(sources: Sequence[Source], query: Query) -> dict[str, Any]:
    """A batch in dtypes that hold every source's. Raises if they differ by more than that."""
    each = [source.spec(query) for source in sources]
    weights = next((fields["weights"] for fields in each if "weights" in fields), None)
    unshared = {name for name in _DOPAMINES if not all(name in fields for fields in each)}
    for fields in each:
        fields.pop("weights", None)
        # Slots mean nothing without their source, so a mix has already dropped them.
        if fields.pop("indices", None) or "next_reward" in fields:
            for name in unshared:
                fields.pop(name, None)
    first, *others = each
    for other in others:
        theirs = nest.flatten_like(first, other, ("Each source's batch",))
        first = nest.pack(first, map(_joint_field, nest.flatten(first), theirs))
    return first if weights is None else first | {"weights": weights}


def _joint_field(ours: Field, theirs: Field) -> Field:
    """Axes of length 1 do not count, since only Dopamine's classes give a stack of 1 an axis."""
    shapes = [[size for size in field.shape if size != 1] for field in (ours, theirs)]
    kinds = {ours.dtype.kind, theirs.dtype.kind}
    if shapes[0] != shapes[1] or not (len(kinds) == 1 or kinds <= set("biu")):
        raise ValueError(
            f"The sources differ in {ours.name}: {ours.dtype} {ours.shape[1:]}, and "
            f"{theirs.dtype} {theirs.shape[1:]}."
        )
    shape = min(ours.shape, theirs.shape, key=len)
    return Field(ours.name, shape, np.result_type(ours.dtype, theirs.dtype))
