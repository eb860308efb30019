"""The TensorFlow side of both trajectory buffers."""

import functools
import operator
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from replay.core.randomness import Randomness
from replay.drivers.bridge import on_host, tensorflow, untraced
from replay.drivers.layout import RecordLayout
from replay.drivers.passes import Pass
from replay.drivers.specs import ArraySpec, with_leading
from replay.util.checks import optional_whole_number, whole_number
from replay.util.nest import flatten, map_structure, without_lists

ID = ArraySpec((), np.int64)
_PROBABILITY = ArraySpec((), np.float32)
Shape = tuple[int | None, ...]


class BufferInfo(NamedTuple):
    """Where a sample came from, and the chance of drawing it."""

    ids: Any
    probabilities: Any


class TrajectoryBuffer:
    """Rows are kept in numpy. They go in as arrays or tensors, and come out as tensors.

    Inside a `tf.function`, every method is an op. `_pass_shape` and `_table` are written for lanes.
    """

    capacity: int
    batch_size: int
    _randomness: Randomness
    # Defaults for the pickles of releases that lacked these.
    scope = "TFUniformReplayBuffer"
    _drop_remainder = False
    _window_shift: int | None = None

    def __init__(
        self,
        data_spec: Any,
        scope: str,
        device: str,
        drop_remainder: bool,
        window_shift: int | None,
    ) -> None:
        self.data_spec = data_spec
        self.scope = scope
        self._layout = RecordLayout(data_spec)
        self._drop_remainder = drop_remainder
        self._window_shift = optional_whole_number("dataset_window_shift", window_shift)
        if device and "cpu" not in str(device).lower():
            warnings.warn(f"device={device!r}: ignored. Rows are kept on the host.", stacklevel=3)

    @untraced
    def get_next(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        time_stacked: bool = True,
    ) -> tuple[Any, BufferInfo]:
        """A sample `[sample_batch_size, num_steps, ...]`, and its `BufferInfo`.

        Without `time_stacked`, the sample is a tuple of `num_steps` that have no time axis.
        """
        batch = _axis("sample_batch_size", sample_batch_size)
        steps = _axis("num_steps", num_steps)
        row_shape, id_shape = self._sample_shapes(batch, steps)
        info = BufferInfo(with_leading(ID, id_shape), with_leading(_PROBABILITY, batch))
        specs = with_leading(self._layout.spec, row_shape), info
        with tensorflow().name_scope(self.scope):
            sample = functools.partial(self._sample, batch, steps)
            rows, info = on_host(sample, (), specs, fresh=True)
            if time_stacked or not steps:
                return rows, info
            if id_shape == row_shape:
                info = info._replace(ids=_unstacked(info.ids, len(batch), *steps))
            return _unstacked(rows, len(batch), *steps), info

    def as_dataset(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        num_parallel_calls: int | None = None,
        single_deterministic_pass: bool = False,
    ) -> Any:
        """An endless `tf.data.Dataset` of `get_next`, which sees the rows that are added later.

        With `single_deterministic_pass`, each iterator instead goes once, in order, through a
        copy of the rows that are held when it starts. Its `ids` are each row's episode, or else
        `lane * max_length` plus the row's place in `gather_all()`. The constructor's
        `dataset_window_shift` (by default `num_steps`) is the distance between its windows, and
        `dataset_drop_remainder` leaves out short batches and windows.
        """
        if single_deterministic_pass:
            batch = optional_whole_number("sample_batch_size", sample_batch_size)
            steps = optional_whole_number("num_steps", num_steps)
            return self._one_pass(Pass(batch, steps, self._window_shift, self._drop_remainder))

        @untraced
        def sample(_: Any) -> Any:
            return without_lists(self.get_next(sample_batch_size, num_steps))

        return tensorflow().data.Dataset.from_tensors(0).repeat().map(sample, num_parallel_calls)

    def _one_pass(self, order: Pass) -> Any:
        def elements() -> Iterator[Any]:
            table, indexes = self._table(order)
            for index in indexes:
                rows, ids = map_structure(operator.itemgetter(index), table)
                yield without_lists((rows, BufferInfo(ids, ())))

        specs = with_leading((self._layout.spec, BufferInfo(ID, ())), self._pass_shape(order))
        dataset = tensorflow().data.Dataset
        return dataset.from_generator(elements, output_signature=without_lists(specs))

    def _pass_shape(self, order: Pass) -> Shape:
        """The leading axes of what a pass gives. It refuses a pass that could give nothing."""
        lanes = self.batch_size
        length = self.capacity // lanes
        if order.drop_remainder and ((order.batch or 1) > lanes or (order.steps or 1) > length):
            raise ValueError(
                "With dataset_drop_remainder, ALL data will be dropped unless sample_batch_size is "
                f"at most {lanes} and num_steps at most {length}; got {order.batch}, {order.steps}."
            )
        return order.shape()

    def _table(self, order: Pass) -> tuple[Any, Iterable[np.ndarray]]:
        """Every row and its id as `[N, ...]`, and the indexes into them that make one pass."""
        rows = self._everything()
        lanes, held = flatten(rows)[0].shape[:2]
        ids = np.arange(self.capacity).reshape(lanes, -1)[:, :held]
        table = map_structure(lambda leaf: leaf.reshape(ids.size, *leaf.shape[2:]), (rows, ids))
        return table, order.over_lanes(np.arange(ids.size).reshape(ids.shape))

    @untraced
    def num_frames(self) -> Any:
        """The rows held, boundary rows included."""
        return on_host(self._num_frames, (), with_leading(ID, ()))

    @untraced
    def clear(self) -> None:
        """Forgets every row."""
        on_host(self._clear, ())

    def reseed(self, seed: int | None) -> None:
        """Draws from now on as a buffer built with this seed would."""
        self._randomness.reseed(seed)

    def _sample_shapes(self, batch: tuple[int, ...], steps: tuple[int, ...]) -> tuple[Shape, Shape]:
        """The leading axes of a sample's rows, and those of its ids."""
        raise NotImplementedError

    def _sample(self, batch: tuple[int, ...], steps: tuple[int, ...]) -> tuple[Any, BufferInfo]:
        raise NotImplementedError

    def _everything(self) -> Any:
        """Every row, as `[lanes, T, ...]`."""
        raise NotImplementedError

    def _num_frames(self) -> int:
        raise NotImplementedError

    def _clear(self) -> None:
        raise NotImplementedError


def _unstacked(tree: Any, axis: int, length: int) -> tuple[Any, ...]:
    gather = functools.partial(tensorflow().gather, axis=axis)
    return tuple(map_structure(functools.partial(gather, indices=t), tree) for t in range(length))


def _axis(name: str, size: int | None) -> tuple[int, ...]:
    return () if size is None else (whole_number(name, size),)
