"""Reading a TFRecord file, with errors that name it."""

import errno
from collections.abc import Iterator
from typing import Any

from replay.drivers.bridge import tensorflow

MAX_RECORD_BYTES = 1 << 30
READ_BYTES = 1 << 18
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4


def blocks(path: str, size: int) -> Iterator[Any]:
    """The records, `size` to a tensor. An OSError names a missing, truncated or corrupt file."""
    tf = tensorflow()
    if not tf.io.gfile.exists(path) or tf.io.gfile.isdir(path):
        raise FileNotFoundError(errno.ENOENT, "No such record file", path)
    options = tf.data.Options()  # Tuning this pipeline takes longer than reading a small file.
    options.experimental_optimization.apply_default_optimizations = options.autotune.enabled = False
    try:
        _check_lengths(path)
        records = tf.data.TFRecordDataset(path, buffer_size=READ_BYTES)
        yield from records.batch(size).with_options(options)
    except tf.errors.DataLossError:
        raise OSError(f"{path} is corrupt: a record does not match its checksum.") from None
    except tf.errors.OpError as error:
        raise OSError(f"Cannot read {path}: {error.message}") from None


def _check_lengths(path: str) -> None:
    """TensorFlow would allocate whatever length a record declares."""
    gfile = tensorflow().io.gfile
    size = gfile.stat(path).length
    start = 0
    with (gfile.GFile if "://" in path else open)(path, "rb") as file:
        while start < size:
            file.seek(start)
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            stop = start + _LENGTH_BYTES + length + 2 * _CHECKSUM_BYTES
            if stop > size:
                raise OSError(
                    f"{path} is truncated or corrupt, or not an uncompressed TFRecord file: the "
                    f"record at byte {start:,} runs past its end at {size:,}."
                )
            if length > MAX_RECORD_BYTES:
                raise OSError(
                    f"{path} has a record of {length:,} bytes; the limit is {MAX_RECORD_BYTES:,}."
                )
            start = stop
