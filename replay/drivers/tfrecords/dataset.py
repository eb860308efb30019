"""Reading record files."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from replay.drivers.bridge import tensorflow, untraced
from replay.drivers.layout import RecordLayout
from replay.drivers.tfrecords import examples, framing, spec_file
from replay.drivers.time_steps import FIRST
from replay.drivers.trajectories import Trajectory
from replay.util.checks import whole_number
from replay.util.nest import without_lists
from replay.util.paths import path_or_url

File = str | os.PathLike[str]
# Rows are decoded a block at a time.
_BLOCK_BYTES = 1 << 22
_BLOCK_ROWS = 4096


def load_tfrecord_dataset(
    dataset_files: File | Iterable[File],
    buffer_size: int | None = 1000,
    as_experience: bool = False,
    as_trajectories: bool = False,
    add_batch_dim: bool = True,
    decoder: Callable[[Any], Any] | None = None,
    num_parallel_reads: int | None = None,
    compress_image: bool = False,
    spec: Any = None,
) -> Any:
    """A `tf.data.Dataset` of the rows of some files, in order, each as `[1, ...]`.

    Every file is read through first: one that is missing, damaged or of another spec raises
    an OSError that names it.

    Args:
        buffer_size: The least number of bytes to read at a time.
        as_experience: Give every pair of consecutive rows instead, as `[2, ...]`.
        as_trajectories: Give `Trajectory` objects, instead of plain named tuples.
        add_batch_dim: If False, single rows have no leading axis.
        decoder: Turns one serialized record into a row, in place of the spec.
        num_parallel_reads: How many blocks of rows are decoded at once. It keeps the order.
        compress_image: Whether the files were written with it.
        spec: The spec of a row, in place of the `.spec` files.
    """
    tf = tensorflow()
    files = RecordFiles(dataset_files, spec, compress_image, decoder)
    files.verify()
    read_size = max(framing.READ_BYTES, whole_number("buffer_size", buffer_size or 0, 0))

    @untraced
    def elements(path: Any) -> Any:
        rows = files.rows(path, read_size, num_parallel_reads)
        if as_experience:
            rows = _pairs(rows)
        elif add_batch_dim:
            rows = rows.batch(1, drop_remainder=True)
        return rows.map(untraced(lambda row, _: _as_trajectory(row) if as_trajectories else row))

    return tf.data.Dataset.from_tensor_slices(files.paths).flat_map(elements)


class RecordFiles:
    """Record files of one spec."""

    def __init__(
        self,
        files: File | Iterable[File],
        spec: Any = None,
        compress_image: bool = False,
        decoder: Callable[[Any], Any] | None = None,
    ) -> None:
        listed = [files] if isinstance(files, str | os.PathLike) else files
        self.paths = [path_or_url(file) for file in listed]
        if not self.paths:
            raise ValueError("dataset_files must name at least one file.")
        self._compress_image = compress_image
        self._decoder = decoder
        self._block_rows = _BLOCK_ROWS
        if decoder is None:
            self.layout = _shared_layout(self.paths) if spec is None else _layout_of(spec)
            row_bytes = sum(field.nbytes for field in self.layout.fields)
            self._block_rows = max(1, min(_BLOCK_ROWS, _BLOCK_BYTES // max(1, row_bytes)))
        tf = tensorflow()
        self._decode = tf.function(self._rows_of, [tf.TensorSpec([None], tf.string)])

    def blocks(self, path: str) -> Iterator[tuple[Any, Any]]:
        """One file's rows as tensors `[N, ...]`, each block with which rows follow a gap."""
        for records in framing.blocks(path, self._block_rows):
            try:
                yield self._decode(records)
            except (tensorflow().errors.OpError, UnicodeDecodeError) as error:
                raise OSError(f"{path} does not match its spec: {_reason(error)}") from None

    def verify(self) -> None:
        """Reads every file to its end. Only the framing is checked for a caller's decoder."""
        for path in self.paths:
            for _ in framing.blocks(path, 64) if self._decoder else self.blocks(path):
                pass

    def rows(self, path: Any, read_size: int, threads: int | None) -> Any:
        """A dataset of one file's rows, each with whether it follows a gap."""
        data = tensorflow().data
        records = data.TFRecordDataset(path, buffer_size=read_size)
        in_order = {"num_parallel_calls": threads, "deterministic": True} if threads else {}
        if self._decoder is None:
            blocks = records.batch(self._block_rows).map(self._decode, **in_order)
            if all(field.nbytes for field in self.layout.fields):
                return blocks.unbatch()
            # Slower, but `unbatch` crashes TensorFlow 2.19 and 2.20 on a field of no elements.
            return blocks.flat_map(untraced(lambda *block: data.Dataset.from_tensor_slices(block)))
        gaps = records.map(untraced(examples.follows_gap))
        return data.Dataset.zip(records.map(self._decoder, **in_order), gaps)

    @untraced
    def _rows_of(self, records: Any) -> tuple[Any, Any]:
        columns, gaps = examples.decode(self.layout.fields, records, self._compress_image)
        return self.layout.record(columns), gaps


def _reason(error: Exception) -> str:
    """The last words of a graph's error, without its stack of calls."""
    if isinstance(error, UnicodeDecodeError):  # TensorFlow's message quoted the record.
        return "a record is not a tf.train.Example."
    return str(error).rpartition("\n\t [[")[0].strip().rpartition("\n")[2] or str(error)


def _layout_of(spec: Any) -> RecordLayout:
    layout = RecordLayout(without_lists(spec))
    examples.require_supported(layout.fields)
    return layout


def _shared_layout(paths: list[str]) -> RecordLayout:
    layouts = []
    for path in (path + spec_file.SUFFIX for path in paths):
        try:
            layouts.append(_layout_of(spec_file.read(path)))
        except ValueError as error:
            raise OSError(f"{path} does not hold a spec that can be read: {error}") from None
        if (layouts[-1].spec, layouts[-1].fields) != (layouts[0].spec, layouts[0].fields):
            raise OSError(
                f"{path} differs from {paths[0]}{spec_file.SUFFIX}: it holds {layouts[-1].spec}, "
                f"and not {layouts[0].spec}."
            )
    return layouts[0]


def _pairs(rows: Any) -> Any:
    """Each row with its successor, unless the successor does not say what the row led to."""
    tf = tensorflow()

    @untraced
    def stack(now: Any, then: Any) -> Any:
        return tf.nest.map_structure(lambda *both: tf.stack(both), now, then)

    @untraced
    def consecutive(pair: Any, gaps: Any) -> Any:
        if getattr(pair, "_fields", None) != Trajectory._fields:
            return ~gaps[1]
        abandoned = (pair.step_type[1] == FIRST) & (pair.next_step_type[0] != FIRST)
        return ~gaps[1] & ~tf.reduce_any(abandoned & (pair.discount[0] != 0))

    return tf.data.Dataset.zip(rows, rows.skip(1)).map(stack).filter(consecutive)


def _as_trajectory(row: Any) -> Trajectory:
    fields = row._asdict() if hasattr(row, "_asdict") else row
    if not isinstance(fields, dict) or set(fields) != set(Trajectory._fields):
        raise ValueError(f"as_trajectories needs rows of {', '.join(Trajectory._fields)}.")
    return Trajectory(**fields)
