"""The learner's end of a sharded buffer, which looks like a local one."""

import collections
import contextlib
import math
import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import gin
import numpy as np

from replay.buffer.requests import Request
from replay.buffer.schema import ReplayElement
from replay.buffer.source import Areas, Source
from replay.checkpoint import remove
from replay.checkpoint.background import Saves
from replay.circular_replay_buffer import CHECKPOINT_DURATION, MAX_SAMPLE_ATTEMPTS, Shape
from replay.compat import arguments
from replay.compat.intake import of_lane
from replay.compat.persistence import stale_suffix
from replay.core.randomness import make_generator
from replay.core.storage import make_columns
from replay.distributed import drawing, saving
from replay.distributed.cluster import connect, require_process
from replay.distributed.fleet import Fleet
from replay.distributed.layout import ShardMap
from replay.distributed.limiter import RateLimiter
from replay.distributed.priorities import Prioritizing
from replay.distributed.writer import Writer
from replay.util import forks
from replay.util.checks import not_negative, optional_seconds, optional_whole_number, whole_number
from replay.util.closing import Closing
from replay.util.folders import open_folder
from replay.util.paths import Location

_BLOCK_SIZE = 64
_RECENT_BATCHES = 64
_NEVER_GIVEN = (1 << 58) - 1  # A key of a generation that no shard reaches.
_SHORTEST_PAUSE = 0.001
_LONGEST_PAUSE = 0.05
_NOT_PASSED_ON = frozenset(
    {"self", "replay_capacity", "num_shards", "num_writers", "prioritized", "limiter"}
    | {"timeout", "max_staleness", "actor_options", "address"}
)


@gin.configurable(denylist=arguments.SET_BY_THE_AGENT)
class ShardedReplayBuffer(Prioritizing, Source, Closing):
    """`num_shards` ordinary buffers on Ray, which `num_writers` streams fill.

    It takes a local buffer's arguments, and these:

    Args:
        num_shards: How many actors hold the rows.
        num_writers: How many streams share `replay_capacity`. By default, one for each shard.
        prioritized: Whether the shards are prioritized buffers.
        limiter: When sampling or writing must wait. By default, only for the first row.
        timeout: Seconds that sampling waits before it raises TimeoutError. None is for ever.
        max_staleness: Seconds after which the shards are asked for their masses before a draw.
        address: Goes to `connect`.
        actor_options: Ray's options for each shard, such as `resources`.
    """

    def __init__(
        self,
        observation_shape: Shape,
        stack_size: int | Mapping[str, Any],
        replay_capacity: int = 1_000_000,
        batch_size: int = 32,
        update_horizon: int = 1,
        gamma: float = 0.99,
        *,
        num_shards: int = 1,
        num_writers: int | None = None,
        prioritized: bool = False,
        limiter: RateLimiter | None = None,
        timeout: float | None = 60.0,
        max_staleness: float = 0.1,
        address: str | None = None,
        actor_options: dict[str, Any] | None = None,
        alpha: float = 1.0,
        beta: float = 0.5,
        max_sample_attempts: int = MAX_SAMPLE_ATTEMPTS,
        extra_storage_types: Sequence[ReplayElement] | None = None,
        observation_dtype: Any = np.uint8,
        terminal_dtype: Any = np.uint8,
        action_shape: tuple[int, ...] = (),
        action_dtype: Any = np.int32,
        reward_shape: tuple[int, ...] = (),
        reward_dtype: Any = np.float32,
        checkpoint_duration: int | None = CHECKPOINT_DURATION,
        keep_every: int | None = None,
        compression_level: int = 1,
        seed: int | None = None,
        storage: str = "memory",
        storage_dir: str | os.PathLike[str] | None = None,
        channels_first: bool = False,
        use_cyclic_buffer: bool = True,
        num_actions: int | None = None,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in _NOT_PASSED_ON}
        if not prioritized:
            del options["alpha"], options["beta"]
            if (alpha, beta) != (1.0, 0.5):
                warnings.warn(
                    "alpha and beta have no effect without prioritized=True.", stacklevel=2
                )
        if storage != "disk" or storage_dir is None:  # A folder is checked on the shards' nodes.
            make_columns([], 1, 1, storage, storage_dir)  # Refuses bad options now, or warns.
            storage_dir = None
        self._generator = make_generator(optional_whole_number("seed", seed, 0))
        options["seed"] = int(self._generator.integers(2**31))
        options["storage_dir"] = storage_dir and saving.absolute(storage_dir)
        shards = whole_number("num_shards", num_shards)
        writers = shards if num_writers is None else whole_number("num_writers", num_writers)
        if writers < shards:
            raise ValueError(
                f"Each of the {shards} shards needs a writer, but there are {writers}."
            )
        if not isinstance(limiter := limiter or RateLimiter(), RateLimiter):
            raise ValueError(f"limiter must be a RateLimiter, got {limiter!r}.")
        stream_capacity = whole_number("replay_capacity", replay_capacity) // writers
        layout = ShardMap(shards, writers, stream_capacity, bool(prioritized), options)
        self._built_with = given = layout.arguments()
        # Writers and shards get checked options, so that they do not warn of them again.
        options.update({name: given[name] for name in options})
        self._layout = layout
        self._intake = layout.intake()
        self._priority_checks = layout.priority_checks()
        self._schema = layout.schema()
        self._schema.warn_of_hidden_names()
        if stream_capacity < self._schema.stack_size + given["update_horizon"]:
            raise ValueError(
                "There is not enough capacity to cover update_horizon and stack_size: each of the "
                f"{writers} writers has {stream_capacity} rows."
            )
        self._retention = given["checkpoint_duration"], given["keep_every"]
        self._timeout = optional_seconds("timeout", timeout)
        self._max_staleness = not_negative("max_staleness", max_staleness)
        self._batch_size = given["batch_size"]
        self._gamma = given["gamma"]
        self._areas = Areas()
        self._saves = Saves()
        self._recent_keys = collections.deque[np.ndarray](maxlen=_RECENT_BATCHES)
        self._beta = not_negative("beta", beta)
        self._process = os.getpid()
        # Guards the fleet and the own writers. It is not held while the limiter is waited for.
        self._lock = forks.new_lock()
        self._own_writers: dict[int, Writer] = {}
        self._closed = False
        with connect(address) as connection:
            self._fleet = Fleet(self._layout, limiter, actor_options or {})
            self._connection = connection.pop_all()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        setting = name.removeprefix("_")
        if setting in ("gamma", "update_horizon", "stack_size") and "_built_with" in vars(self):
            arguments.warn_if_changed(name, value, self._built_with[setting])

    # Writing.

    def writer(
        self, stream: int, block_size: int = _BLOCK_SIZE, timeout: float | None = 60.0
    ) -> Writer:
        """A writer for one stream, which sends `block_size` rows at a time."""
        timeout = optional_seconds("timeout", timeout)
        return self._new_writer(stream, whole_number("block_size", block_size), timeout, True)

    def add(self, *args: Any, stream: int = 0, **options: Any) -> None:
        """A local buffer's `add`. The limiter counts these rows, but never holds them back."""
        with self._lock:
            self._own_writer(stream).add(*args, **options)

    def add_batch(
        self, *args: Any, priority: Any = None, episode_end: Any = False, streams: Any = None
    ) -> None:
        """A local buffer's `add_batch`."""
        streams = range(self.num_streams) if streams is None else list(streams)
        if len(set(streams)) < len(streams):
            raise ValueError(f"streams must list different numbers, got {streams}.")
        args = args if priority is None else self._intake.with_priority(args, priority)
        with self._lock:
            writers = [self._own_writer(stream) for stream in streams]
            self._intake.rows(args, episode_end, len(writers))
            for lane, writer in enumerate(writers):
                ends = bool(of_lane(episode_end, lane))
                writer.add(*(of_lane(arg, lane) for arg in args), episode_end=ends)

    def end_episode(self, final_observation: Any, stream: int = 0) -> None:
        """A local buffer's `end_episode`, for rows that came through `add`."""
        with self._lock:
            self._own_writer(stream).end_episode(final_observation)

    def _new_writer(self, stream: int, size: int, timeout: float | None, limited: bool) -> Writer:
        stream = whole_number("stream", stream, 0, self.num_streams - 1)
        shard = self._open_fleet().links[self._layout.place_of(stream)[0]].actor
        return Writer(shard, self._layout, stream, size, timeout, limited)

    def _own_writer(self, stream: int) -> Writer:
        self._open_fleet()
        if stream not in self._own_writers:
            writer = self._new_writer(stream, _BLOCK_SIZE, self._timeout, False)
            writer._while_waiting = self._fleet.exchange
            self._own_writers[stream] = writer
        return self._own_writers[stream]

    # Sampling.

    def sample(self, batch_size: int | None = None) -> dict[str, Any]:
        """A local buffer's `sample`, once the limiter allows it. Rows are in order of shard."""
        return self._draw(Request("sample", (self._count(batch_size),)))

    def sample_sequences(self, batch_size: int | None, length: int) -> dict[str, Any]:
        """A local buffer's `sample_sequences`. The limiter counts each as one sample."""
        sizes = self._count(batch_size), whole_number("length", length)
        return self._draw(Request("sample_sequences", sizes))

    def sample_transition_batch(self, batch_size: int | None = None) -> tuple[Any, ...]:
        """Dopamine's tuple, which `get_transition_elements` describes."""
        request = Request("sample_transition_batch", (self._count(batch_size),))
        return tuple(self._draw(request).values())

    def get_transition_elements(self, batch_size: int | None = None) -> list[ReplayElement]:
        """What `sample_transition_batch` returns, in order."""
        count = self._count(batch_size)
        return self._schema.tuple_elements(count, self._schema.extras, self._layout.prioritized)

    def _widen(self, keys: np.ndarray, bits: int) -> np.ndarray:
        """The high bits say how often a shard was restored, so narrowed keys are looked up."""
        ones = (1 << bits) - 1
        with self._lock:
            recent = {key & ones: key for batch in self._recent_keys for key in batch.tolist()}
        recent[ones] = -1
        wide = [recent.get(key & ones, _NEVER_GIVEN) for key in keys.reshape(-1).tolist()]
        return np.array(wide, np.int64).reshape(keys.shape)

    def _can_plan(self) -> bool:
        return False

    def _batch_specs(self, request: Request) -> dict[str, Any]:
        index = np.dtype(np.int32 if self._layout.first_slots()[-1] < 2**31 else np.int64)
        return self._schema.batch_specs(request.args, self._layout.prioritized, index)

    def _draw(self, request: Request) -> dict[str, Any]:
        deadline = time.monotonic() + (math.inf if self._timeout is None else self._timeout)
        pause = _SHORTEST_PAUSE
        while True:
            with self._flushed() as fleet:
                if self._hindrance() or time.monotonic() - fleet.heard_at >= self._max_staleness:
                    fleet.exchange()
                for _ in range(1 + len(fleet.links)):  # Each failure rules out a shard.
                    if hindrance := self._hindrance():
                        break
                    batch = drawing.draw(fleet, self._layout, request, self._generator, self.beta)
                    if batch is not None:
                        fleet.samples += request.args[0]
                        if "keys" in batch:
                            self._recent_keys.append(batch["keys"].flatten())
                        return batch
            if time.monotonic() >= deadline:
                reason = hindrance or "no shard gave its part"
                raise TimeoutError(f"No batch could be sampled in {self._timeout:g} s: {reason}.")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _hindrance(self) -> str | None:
        fleet = self._fleet
        if reason := fleet.limiter._hindrance(fleet.rows, fleet.samples):
            return reason
        return None if fleet.masses().any() else "no shard that is up has a step to draw"

    # Sizes and counts, for which the shards are asked.

    def __len__(self) -> int:
        return sum(link.status.steps for link in self._refreshed().links)

    @property
    def add_count(self) -> int:
        return sum(link.status.add_count for link in self._refreshed().links)

    @property
    def nbytes(self) -> int:
        return sum(link.status.nbytes for link in self._refreshed().links)

    @property
    def num_streams(self) -> int:
        return self._layout.num_writers

    @property
    def dropped_updates(self) -> int:
        """How many updates were for a row that is gone, or for a shard that was down."""
        return self._refreshed().dropped_updates

    @property
    def lost_rows(self) -> int:
        """How many rows have died with their shards since this client was built."""
        return self._refreshed().lost_rows

    # Checkpoints and closing.

    def save(
        self, checkpoint_dir: Location, iteration_number: int, *, wait: bool = True
    ) -> Future[None] | None:
        """Checkpoints every shard, in a folder that all nodes can reach by this name.

        With `wait=False` it returns a future, as `replay.ReplayBuffer.save` does.
        """
        number = whole_number("iteration_number", iteration_number, -math.inf)
        directory = saving.absolute(checkpoint_dir)
        self._saves.wait()  # Other threads go on meanwhile.
        with self._flushed() as fleet:
            self._saves.settle()
            commit = saving.start_save(fleet, self._layout, directory, str(number), self.beta, wait)

            def finish() -> None:
                commit()
                if (stale := stale_suffix(number, *self._retention)) is not None:
                    remove(directory, stale)

            if not wait:
                return self._saves.start(open_folder(directory), finish)
            finish()
            return None

    def load(self, checkpoint_dir: Location, suffix: int | str, *, strict: bool = False) -> None:
        """Replaces the content of every shard. Open episodes are closed, and old keys expire."""
        with self._flushed() as fleet:
            self._saves.settle()
            self._beta = saving.load(fleet, self._layout, checkpoint_dir, suffix, strict)
            self._own_writers.clear()
        self._areas.restore()

    def close(self) -> None:
        """Ends the shards, and any local Ray that nothing else has asked for, after any save."""
        with self._saves.closing(), self._lock:
            if not self._closed and os.getpid() == self._process:  # A fork leaves them be.
                self._closed = True
                with self._connection:
                    self._fleet.close()

    def __reduce__(self) -> Any:
        raise TypeError("A ShardedReplayBuffer stays with its learner. Send a writer() instead.")

    def _open_fleet(self) -> Fleet:
        require_process(self._process)
        if self._closed:
            raise RuntimeError("This buffer is closed.")
        return self._fleet

    @contextlib.contextmanager
    def _flushed(self) -> Iterator[Fleet]:
        """Takes the lock, with all that came through `add` stored."""
        with self._lock:
            fleet = self._open_fleet()
            for writer in self._own_writers.values():
                if writer._has_rows():
                    writer.flush()
                    fleet.heard_at = -math.inf
            yield fleet

    def _refreshed(self) -> Fleet:
        with self._flushed() as fleet:
            fleet.exchange()
            return fleet
