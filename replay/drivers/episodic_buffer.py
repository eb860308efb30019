"""TF-Agents' episodic buffers, whose capacity counts episodes."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from replay.checkpoint import frozen
from replay.core.randomness import Randomness
from replay.drivers.bridge import on_host, shape_of, tensorflow, untraced
from replay.drivers.episode_store import NO_EPISODE, EpisodeStore, Piece
from replay.drivers.layout import RecordLayout
from replay.drivers.passes import Pass
from replay.drivers.specs import with_leading
from replay.drivers.trajectories import Trajectory
from replay.drivers.trajectory_buffer import ID, BufferInfo, Shape, TrajectoryBuffer
from replay.util.checks import whole_number

Keep = Callable[[np.ndarray], object]  # Takes the next ids, in the same step that stores the rows.


class EpisodicReplayBuffer(TrajectoryBuffer):
    """The newest `capacity` episodes, under ids that rise from 0.

    A sample is a whole episode, chosen uniformly. With `num_steps` it is a slice of one that is
    long enough, chosen in proportion to length. Its `BufferInfo` holds the episode's id.

    Args:
        completed_only: Sample and gather only the episodes that have ended.
        begin_episode_fn: Says which rows start an episode; by default `is_first`.
        end_episode_fn: Says which rows complete one; by default `is_last`. Later rows still join.
    """

    def __init__(
        self,
        data_spec: Any,
        capacity: int = 1000,
        completed_only: bool = False,
        begin_episode_fn: Callable[[Any], Any] | None = None,
        end_episode_fn: Callable[[Any], Any] | None = None,
        seed: int | None = None,
        *,
        name_prefix: str = "EpisodicReplayBuffer",
        device: str = "cpu:*",
        dataset_drop_remainder: bool = False,
        dataset_window_shift: int | None = None,
    ) -> None:
        super().__init__(
            data_spec, name_prefix, device, dataset_drop_remainder, dataset_window_shift
        )
        if not (begin_episode_fn or hasattr(data_spec, "step_type")) or not (
            end_episode_fn or hasattr(data_spec, "next_step_type")
        ):
            raise ValueError(
                "data_spec is not a Trajectory, so pass begin_episode_fn and end_episode_fn."
            )
        self.capacity = whole_number("capacity", capacity)
        self._store = EpisodeStore(self._layout.fields, self.capacity)
        self._completed_only = completed_only
        self._begins = begin_episode_fn or Trajectory.is_first
        self._ends = end_episode_fn or Trajectory.is_last
        self._randomness = Randomness(seed)

    def __getstate__(self) -> dict[str, Any]:
        inside = ("_layout", "_store", "_randomness")
        attributes = {name: value for name, value in vars(self).items() if name not in inside}
        with self._store.lock:
            content = {"episodes": self._store.snapshot(), "generator": self._randomness.bits.state}
        state = frozen.freeze(lambda _: None, self._randomness)  # There are no files to write.
        return state | content | {"attributes": attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._randomness = Randomness(0)
        if "episodes" not in state:  # An older pickle, which holds the objects themselves.
            self._randomness.bits.state = state.pop("_generator").bit_generator.state
            vars(self).update(state)
            return
        vars(self).update(state["attributes"])
        self._layout = RecordLayout(self.data_spec)
        self._store = EpisodeStore(self._layout.fields, self.capacity)
        self._store.restore(state["episodes"])
        self._randomness.bits.state = state["generator"]
        frozen.resume(self._randomness, state)

    @untraced
    def create_episode_ids(self, num_episodes: int | None = None) -> Any:
        """Ids of -1 for that many lanes, or one such id. The first add gives out real ones."""
        return tensorflow().constant(_no_episodes(num_episodes))

    @untraced
    def add_batch(self, items: Any, episode_ids: Any) -> Any:
        """Adds a row `[B, ...]` to each of the episodes `[B]`, and returns the ids for the next.

        A lane gets a new id at -1, or where an episode begins. Rows for an evicted id are dropped.
        """
        inputs = items, episode_ids, self._begins(items), self._ends(items)
        return on_host(self._add_batch, inputs, _specs_like(episode_ids))

    @untraced
    def add_sequence(self, items: Any, episode_id: Any) -> Any:
        """Adds one lane's rows `[T, ...]`, and returns the id of the last one's episode."""
        inputs = items, episode_id, self._begins(items), self._ends(items)
        return on_host(self._add_sequence, inputs, with_leading(ID, ()))

    @untraced
    def gather_all(self) -> Any:
        """The episodes, oldest first, one after another: `[1, T, ...]`."""
        specs = with_leading(self._layout.spec, (1, None))
        return on_host(self._everything, (), specs, fresh=True)

    # TF-Agents' users call these three, although they are private there too.

    @untraced
    def _maybe_end_batch_episodes(self, batch_episode_ids: Any, end_episode: Any = False) -> None:
        on_host(self._complete, (batch_episode_ids, end_episode))

    @untraced
    def _completed_episodes(self) -> Any:
        return on_host(lambda: self._ids(completed_only=True), (), with_leading(ID, (None,)))

    @untraced
    def _get_episode(self, episode_id: Any) -> Any:
        return on_host(self._episode, (episode_id,), with_leading(self._layout.spec, (None,)))

    def _add_batch(
        self, items: Any, episode_ids: Any, begins: Any, ends: Any, keep: Keep = lambda _: None
    ) -> np.ndarray:
        store = self._store
        given = np.asarray(episode_ids)
        columns = self._layout.columns(items, given.shape)
        rows = [column.reshape(given.size, *column.shape[given.ndim :]) for column in columns]
        begins = _for_each("begin_episode_fn", begins, given.shape) | (given == NO_EPISODE)
        ends = _for_each("end_episode_fn", ends, given.shape)
        with store.lock:
            store.require_issued(given)
            ids = given.astype(np.int64)
            ids[begins] = store.count + np.arange(np.count_nonzero(begins))
            pieces = [
                Piece(episode, [column[lane : lane + 1] for column in rows], ends.item(lane))
                for lane, episode in enumerate(ids.reshape(-1).tolist())
            ]
            store.write(pieces, lambda: keep(ids))
        return ids

    def _add_sequence(
        self, items: Any, episode_id: Any, begins: Any, ends: Any, keep: Keep = lambda _: None
    ) -> int:
        store = self._store
        shape = self._layout.leading_shape(items)
        if len(shape) != 1 or np.ndim(episode_id):
            raise ValueError(
                f"add_sequence takes rows [T, ...] and one id, got rows of shape {shape} and the "
                f"id {episode_id}."
            )
        columns = self._layout.columns(items, shape)
        begins = _along("begin_episode_fn", begins, shape[0], default_row=0)
        ends = _along("end_episode_fn", ends, shape[0], default_row=shape[0] - 1)
        edges = sorted({0, *np.flatnonzero(begins).tolist(), shape[0]})
        with store.lock:
            store.require_issued(np.asarray(episode_id))
            episode = int(episode_id)
            new_ids = itertools.count(store.count)
            pieces = []
            for start, stop in itertools.pairwise(edges):
                if begins[start] or episode == NO_EPISODE:
                    episode = next(new_ids)
                rows = [column[start:stop] for column in columns]
                pieces.append(Piece(episode, rows, bool(ends[start:stop].any())))
            store.write(pieces, lambda: keep(np.array(episode, np.int64)))
        return episode

    def _complete(self, episode_ids: Any, ends: Any) -> None:
        store = self._store
        ids = np.asarray(episode_ids)
        with store.lock:
            store.require_issued(ids)
            ended = ids[_for_each("end_episode", ends, ids.shape)].tolist()
            store.write([Piece(episode, store.no_rows, True) for episode in ended])

    def _ids(self, completed_only: bool) -> np.ndarray:
        with self._store.lock:
            ids = self._store.ids()
            return ids[self._store.completed[ids % self.capacity] != 0] if completed_only else ids

    def _episode(self, episode_id: Any) -> Any:
        with self._store.lock:
            if not self._store.holds(int(episode_id)):
                raise ValueError(f"The buffer holds no episode {episode_id}.")
            return self._layout.record(self._store.rows(int(episode_id)))

    def _everything(self) -> Any:
        store = self._store
        with store.lock:
            columns = store.joined(list(map(store.rows, self._ids(self._completed_only).tolist())))
        return self._layout.record(column[None] for column in columns)

    def _pass_shape(self, order: Pass) -> Shape:
        if order.steps is None:
            return self._sample_shapes((order.batch,) if order.batch else (), ())[0]
        return order.shape()

    def _table(self, order: Pass) -> tuple[Any, Iterable[np.ndarray]]:
        store = self._store
        with store.lock:
            ids = self._ids(self._completed_only)
            lengths = store.lengths[ids % self.capacity]
            columns = store.joined(list(map(store.rows, ids.tolist())))
        episodes = np.split(np.arange(lengths.sum()), lengths.cumsum())[:-1]
        table = self._layout.record(columns), np.repeat(ids, lengths)
        return table, order.over_episodes(episodes)

    def _sample_shapes(self, batch: tuple[int, ...], steps: tuple[int, ...]) -> tuple[Shape, Shape]:
        if batch and not steps:
            raise ValueError("Episodes differ in length, so sample_batch_size needs num_steps.")
        return batch + (steps or (None,)), batch

    def _sample(self, batch: tuple[int, ...], steps: tuple[int, ...]) -> tuple[Any, BufferInfo]:
        store = self._store
        with store.lock:
            ids, lengths, chances = self._choose(math.prod(batch), steps)
            sizes = np.full_like(lengths, steps[0]) if steps else lengths
            starts = self._randomness.generator().integers(lengths - sizes + 1)
            runs = zip(ids.tolist(), starts.tolist(), (starts + sizes).tolist(), strict=True)
            columns = store.joined([[c[a:b] for c in store.rows(id_)] for id_, a, b in runs])
        rows = (column.reshape(*batch, sizes[0], *column.shape[1:]) for column in columns)
        info = BufferInfo(ids.reshape(batch), (chances / (lengths - sizes + 1)).reshape(batch))
        return self._layout.record(rows), info

    def _choose(self, count: int, steps: tuple[int, ...]) -> tuple[np.ndarray, ...]:
        """The ids, lengths and chances of `count` episodes."""
        ids = self._ids(self._completed_only)
        lengths = self._store.lengths[ids % self.capacity]
        weights = (lengths >= math.prod(steps)) * (lengths if steps else 1)
        if not weights.any():
            kind = "completed episode" if self._completed_only else "episode"
            raise RuntimeError(f"Cannot sample: no {kind} has {math.prod(steps)} or more rows.")
        chances = weights / weights.sum()
        chosen = self._randomness.generator().choice(len(ids), count, p=chances)
        return ids[chosen], lengths[chosen], chances[chosen]

    def _num_frames(self) -> int:
        return int(self._store.lengths.sum())

    def _clear(self) -> None:
        with self._store.lock:
            self._store.clear()


class StatefulEpisodicReplayBuffer:
    """Keeps the episode ids of `num_episodes` lanes, so that `add_batch` is an observer.

    Without `num_episodes` it keeps one id, for unbatched rows and for `add_sequence`.
    """

    def __init__(
        self, replay_buffer: EpisodicReplayBuffer, num_episodes: int | None = None
    ) -> None:
        if not isinstance(replay_buffer, EpisodicReplayBuffer):
            raise TypeError(f"Expected an EpisodicReplayBuffer, got {replay_buffer!r}.")
        self._buffer = replay_buffer
        self._ids = _no_episodes(num_episodes)

    @property
    def episode_ids(self) -> Any:
        """The episode that each lane is in."""
        return on_host(lambda: self._ids, (), _specs_like(self._ids))

    @untraced
    def add_batch(self, items: Any) -> Any:
        """Adds a row to each lane's episode, and returns `episode_ids`."""
        return self._add(self._buffer._add_batch, items)

    @untraced
    def add_sequence(self, items: Any) -> Any:
        """Adds the rows `[T, ...]` of a single lane, and returns `episode_ids`."""
        return self._add(self._buffer._add_sequence, items)

    def _add(self, add: Callable[..., Any], items: Any) -> Any:
        def keep(ids: np.ndarray) -> None:
            self._ids = ids

        def run(rows: Any, begins: Any, ends: Any) -> Any:
            return add(rows, self._ids, begins, ends, keep)

        inputs = items, self._buffer._begins(items), self._buffer._ends(items)
        return on_host(run, inputs, _specs_like(self._ids))


def _no_episodes(lanes: int | None) -> np.ndarray:
    shape = () if lanes is None else whole_number("num_episodes", lanes)
    return np.full(shape, NO_EPISODE, np.int64)


def _specs_like(ids: Any) -> Any:
    return with_leading(ID, shape_of(ids))


def _for_each(name: str, answers: Any, shape: tuple[int, ...]) -> np.ndarray:
    if np.shape(answers) not in ((), shape):
        raise ValueError(f"{name} must give one bool or {shape} of them, got {np.shape(answers)}.")
    return np.full(shape, answers, np.bool_)


def _along(name: str, answers: Any, length: int, default_row: int) -> np.ndarray:
    """An answer for each row of a sequence. A single answer is about `default_row` alone."""
    flags = _for_each(name, answers, (length,))
    return flags if np.ndim(answers) else flags & (np.arange(length) == default_row)
