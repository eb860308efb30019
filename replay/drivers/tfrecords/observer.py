"""The observer that writes record files."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from replay.drivers.bridge import on_host, tensorflow, untraced
from replay.drivers.layout import RecordLayout
from replay.drivers.tfrecords import examples, spec_file
from replay.drivers.time_steps import FIRST, LAST
from replay.util.checks import whole_number
from replay.util.closing import Closing
from replay.util.paths import path_or_url


@untraced
class TFRecordObserver(Closing):
    """Writes each row to `output_path`, which it overwrites, and the spec to `<output_path>.spec`.

    Rows are unbatched with `py_mode`, and otherwise `[B, ...]`. With several lanes, an episode is
    held in memory until it ends, so that its rows are consecutive in the file. `compress_image`
    stores uint8 `[H, W, 1 or 3]` leaves as JPEGs, which loses detail.
    """

    def __init__(
        self,
        output_path: str | os.PathLike[str],
        tensor_data_spec: Any,
        py_mode: bool = False,
        compress_image: bool = False,
        image_quality: int = 95,
    ) -> None:
        self.output_path = path = path_or_url(output_path)
        self._layout = RecordLayout(tensor_data_spec)
        self._py_mode = py_mode
        examples.require_supported(self._layout.fields)
        quality = whole_number("image_quality", image_quality, 0, 100)
        self._quality = quality if compress_image else None
        keys = [field.name for field in self._layout.fields]
        self._step_type = keys.index("step_type") if "step_type" in keys else None
        description = spec_file.encode(self._layout.spec)
        tf = tensorflow()
        with _naming(path):
            tf.io.gfile.makedirs(os.path.dirname(path) or ".")
            self._file = _LaneWriter(path)
            with tf.io.TFRecordWriter(path + spec_file.SUFFIX) as writer:
                writer.write(description)
        self._lock = threading.Lock()
        self._finalizer = weakref.finalize(self, self._file.close)

    def __call__(self, record: Any) -> None:
        on_host(self._write, (record,))

    def flush(self) -> None:
        """Writes all that is held. With several lanes, that splits the episodes under way."""
        with self._lock, _naming(self.output_path):
            if self._finalizer.alive:
                self._file.flush()

    def close(self) -> None:
        """Writes all that is held, and closes the file."""
        with self._lock, _naming(self.output_path):
            self._finalizer()

    def _write(self, record: Any) -> None:
        rows = self._rows(record)
        with self._lock, _naming(self.output_path):
            if not self._finalizer.alive:
                raise ValueError(f"{self.output_path} has been closed.")
            for lane, row in enumerate(rows):
                if self._step_type is None or len(rows) == 1:
                    self._file.write(self._encode(row, gap=False))
                    continue
                step_type = row[self._step_type]
                gap = step_type != FIRST and not self._file.holds(lane)
                self._file.hold(lane, self._encode(row, gap))
                if step_type == LAST:
                    self._file.release(lane)

    def _rows(self, record: Any) -> list[Any]:
        leading = self._layout.leading_shape(record)
        if len(leading) != (0 if self._py_mode else 1):
            raise ValueError(
                "Rows must be unbatched with py_mode=True, and [B, ...] without it. Here "
                f"py_mode={self._py_mode}, and the axes in front of the spec's are {leading}."
            )
        columns = self._layout.columns(record, leading)
        return [columns] if self._py_mode else list(zip(*columns, strict=True))

    def _encode(self, row: list[np.ndarray], gap: bool) -> bytes:
        return examples.encode(self._layout.fields, row, self._quality, gap)


class _LaneWriter:
    """A TFRecord writer that can hold back each lane's records."""

    def __init__(self, path: str) -> None:
        self._writer = tensorflow().io.TFRecordWriter(path)
        self._held: dict[int, list[bytes]] = {}

    def write(self, record: bytes) -> None:
        self._writer.write(record)

    def holds(self, lane: int) -> bool:
        return lane in self._held

    def hold(self, lane: int, record: bytes) -> None:
        self._held.setdefault(lane, []).append(record)

    def release(self, lane: int) -> None:
        for record in self._held.pop(lane):
            self.write(record)

    def flush(self) -> None:
        for lane in sorted(self._held):
            self.release(lane)
        self._writer.flush()

    def close(self) -> None:
        self.flush()
        self._writer.close()


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except tensorflow().errors.OpError as error:
        raise OSError(f"Cannot write {path}: {error.message}") from None
