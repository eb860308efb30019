"""Choosing a column for each field, after checking that the machine has room for them."""

import mmap
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import psutil

from replay.core.codecs.chunks import Chunks
from replay.core.codecs.delta import DeltaCodec
from replay.core.codecs.zstd import ZstdCodec
from replay.core.columns import Codec, Column, MemoryColumn
from replay.core.disk import DiskColumn, prepare_directory
from replay.core.encoded import MIN_ROW_BYTES, EncodedColumn
from replay.core.fields import Field
from replay.util.paths import Location, local_path, path_or_url

KINDS = ("memory", "compressed", "zstd", "disk")
# For the package's own buffers. Their user chose no storage, so advice on it would be of no use.
QUIETLY_COMPRESSED = "quietly compressed"
_CODECS: dict[str, Callable[[Field, Chunks], Codec]] = {
    "compressed": DeltaCodec,
    "zstd": ZstdCodec,
    QUIETLY_COMPRESSED: lambda field, chunks: DeltaCodec(field, chunks, warns=False),
}
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def make_columns(
    fields: Sequence[Field],
    capacity: int,
    num_streams: int,
    kind: str,
    directory: Location | None,
) -> dict[str, Column]:
    """A column of the given kind for each field."""
    if kind not in (*KINDS, QUIETLY_COMPRESSED):
        raise ValueError(f"storage must be one of {', '.join(map(repr, KINDS))}; got {kind!r}.")
    if kind == "disk":
        if directory is None:
            raise ValueError("storage='disk' needs storage_dir, the folder for its files.")
        return _on_disk(fields, capacity, local_path(directory, "storage_dir").absolute())
    if directory is not None:
        warnings.warn(f"storage_dir has no effect with storage={kind!r}.", stacklevel=2)
    packed = {f.name for f in fields if kind in _CODECS and f.nbytes >= MIN_ROW_BYTES}
    _warn_if_too_large(capacity * sum(f.nbytes for f in fields if f.name not in packed))
    return {
        field.name: EncodedColumn(field, capacity, num_streams, _CODECS[kind])
        if field.name in packed
        else MemoryColumn(_zeros(field, capacity))
        for field in fields
    }


def _zeros(field: Field, capacity: int) -> np.ndarray:
    shape = (capacity, *field.shape)
    try:
        return np.zeros(shape, field.dtype)
    except MemoryError:
        if sys.platform != "linux":
            raise
    # Linux refuses one block larger than RAM, although a run may never fill it. The caller has
    # been warned, so ask for address space alone.
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
    try:
        return np.ndarray(shape, field.dtype, mmap.mmap(-1, capacity * field.nbytes, flags))
    except (OSError, OverflowError):
        raise MemoryError(f"No room for {capacity:,} rows of {field.name}.") from None


def named_files(fields: Sequence[Field], capacity: int, prefix: Location) -> dict[str, Column]:
    """Columns on disk, in the files `<prefix>_<field>.dat`, which are left behind."""
    directory, start = os.path.split(path_or_url(prefix))
    return _on_disk(fields, capacity, local_path(directory, "mmap_prefix").absolute(), start)


def _on_disk(
    fields: Sequence[Field], capacity: int, directory: Path, prefix: str | None = None
) -> dict[str, Column]:
    prepare_directory(directory, capacity * sum(field.nbytes for field in fields))
    columns: dict[str, Column] = {}
    try:
        for field in fields:
            name = None if prefix is None else f"{prefix}_{field.name.replace(os.sep, '_')}.dat"
            columns[field.name] = DiskColumn(field, capacity, directory, name)
    except OSError:
        for column in columns.values():
            column.close()
        raise
    return columns


def available_memory() -> int:
    """The bytes of RAM that this process can hope for, within its container's limit."""
    limits = [psutil.virtual_memory().available]
    for path in _CONTAINER_LIMITS:
        try:
            limits.append(int(Path(path).read_text()))
        except (OSError, ValueError):  # No container, or no limit.
            continue
    return min(limits)


def _warn_if_too_large(needed: int) -> None:
    available = available_memory()
    if needed > available:
        warnings.warn(
            f"When full, this replay buffer needs {needed / 1e9:,.2f} GB of memory, but only "
            f"{available / 1e9:,.2f} GB of RAM is available. Lower the capacity, or use "
            "storage='compressed', 'zstd' or 'disk'.",
            RuntimeWarning,
            stacklevel=2,
        )
