"""The TensorFlow side of both trajectory buffers."""

import functools
from typing import Any, NamedTuple

import numpy as np

from replay.drivers.bridge import on_host, tensorflow, untraced
from replay.drivers.layout import Layout
from replay.drivers.specs import ArraySpec, with_leading
from replay.util.checks import whole_number
from replay.util.nest import without_lists

ID = ArraySpec((), np.int64)
_PROBABILITY = ArraySpec((), np.float32)
Shape = tuple[int | None, ...]


class BufferInfo(NamedTuple):
    """Where a sample came from, and the chance of drawing it."""

    ids: Any
    probabilities: Any


class TrajectoryBuffer:
    """Rows are kept in numpy. They go in as arrays or tensors, and come out as tensors.

    Inside a `tf.function`, every method is an op.
    """

    def __init__(self, data_spec: Any) -> None:
        self.data_spec = data_spec
        self._layout = Layout(data_spec)

    @untraced
    def get_next(
        self, sample_batch_size: int | None = None, num_steps: int | None = None
    ) -> tuple[Any, BufferInfo]:
        """A sample `[sample_batch_size, num_steps, ...]`, and its `BufferInfo`."""
        batch, steps = _axis("sample_batch_size", sample_batch_size), _axis("num_steps", num_steps)
        rows, ids = self._sample_shapes(batch, steps)
        info = BufferInfo(with_leading(ID, ids), with_leading(_PROBABILITY, batch))
        specs = with_leading(self._layout.spec, rows), info
        return on_host(functools.partial(self._sample, batch, steps), (), specs, fresh=True)

    def as_dataset(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        num_parallel_calls: int | None = None,
    ) -> Any:
        """An endless `tf.data.Dataset` of `get_next`, which sees the rows that are added later."""

        @untraced
        def sample(_: Any) -> Any:
            return without_lists(self.get_next(sample_batch_size, num_steps))

        return tensorflow().data.Dataset.from_tensors(0).repeat().map(sample, num_parallel_calls)

    @untraced
    def num_frames(self) -> Any:
        """The rows held, boundary rows included."""
        return on_host(self._num_frames, (), with_leading(ID, ()))

    @untraced
    def clear(self) -> None:
        """Forgets every row."""
        on_host(self._clear, ())

    def _sample_shapes(self, batch: tuple[int, ...], steps: tuple[int, ...]) -> tuple[Shape, Shape]:
        """The leading axes of a sample's rows, and those of its ids."""
        raise NotImplementedError

    def _sample(self, batch: tuple[int, ...], steps: tuple[int, ...]) -> tuple[Any, BufferInfo]:
        raise NotImplementedError

    def _num_frames(self) -> int:
        raise NotImplementedError

    def _clear(self) -> None:
        raise NotImplementedError


def _axis(name: str, size: int | None) -> tuple[int, ...]:
    return () if size is None else (whole_number(name, size),)
