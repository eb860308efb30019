"""Writing an engine, and what its front door adds, as a checkpoint."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from replay.checkpoint import members, names, npy, pickles, trees
from replay.checkpoint.commit import Transaction
from replay.checkpoint.files import MAX_ITEM_BYTES, MAX_PICKLE_BYTES
from replay.checkpoint.manifest import Manifest, Member
from replay.core.engine import Engine
from replay.core.ring import overlaps
from replay.util.folders import Folder, open_folder
from replay.util.paths import Location

Parts = Iterable[tuple[bytes, Member]]


def encode_attribute(name: str, value: Any) -> bytes:
    """Dopamine's rule: an array is stored as npy, and all else as a pickle."""
    is_array = isinstance(value, np.ndarray) and npy.on_disk(value.dtype) == value.dtype
    try:
        data = npy.encode(value) if is_array else pickles.dumps(value)
    except TypeError as error:
        raise TypeError(
            f"The buffer's attribute {name!r} cannot be saved: {error}. "
            "Attributes whose names start with an underscore are not saved."
        ) from error
    _check_size(name, len(data), MAX_ITEM_BYTES if is_array else MAX_PICKLE_BYTES)
    return data


def save(
    directory: Location | Folder,
    suffix: int | str,
    engine: Engine,
    settings: dict[str, Any],
    state: dict[str, Any] | None = None,
    *,
    items: Mapping[str, Iterable[bytes]] | None = None,
    level: int = 1,
    retires: str | None = None,
    version: int = 1,
) -> None:
    """Saves `engine`, whose lock the caller holds. Every front door saves through this.

    Args:
        settings: The front door's, as JSON values.
        state: Its own state, as a tree that may hold arrays.
        items: Its further files, each in pieces.
        retires: The suffix of a checkpoint to delete, once this one is whole.
        version: The lowest version of the format that can describe the files.
    """
    folder = open_folder(directory)
    suffix = names.check_suffix(suffix)
    ring = engine.ring
    priorities = engine.priorities
    engine.before_reading()
    settings = settings | {"num_streams": ring.num_streams, "padding": engine.padding}
    if lost := {n: f.dtype.name for n, f in ring.fields.items() if npy.on_disk(f.dtype) != f.dtype}:
        settings["dtypes"] = lost
    state = (state or {}) | {
        "counts": ring.counts.tolist(),
        "key_offsets": ring.key_offsets.tolist(),
        "lost_starts": engine.episodes.lost_starts.tolist(),
        "generator": engine.randomness.bits.state,
        "largest_priority": priorities.largest_seen if priorities else None,
    }
    records: list[bytes] = []
    tree = trees.encode(state, records)
    _check_size("staged batches", sum(map(len, records)), MAX_ITEM_BYTES)
    columns = {names.column(name): column.rows for name, column in ring.columns.items()}
    columns[names.FLAGS] = engine.episodes.flags
    if priorities is not None:
        columns[names.PRIORITIES] = priorities.raw

    with Transaction(folder, suffix) as transaction:
        save_id = transaction.save_id
        files = {
            item: _column_parts(rows, ring.capacity, ring.written(), save_id, level)
            for item, rows in columns.items()
        }
        files |= {
            item: _blob_parts(pieces, save_id, level) for item, pieces in (items or {}).items()
        }
        files[names.STATE] = _blob_parts(records, save_id, level)
        listed = {item: _write(transaction, item, parts) for item, parts in files.items()}
        transaction.commit(Manifest(save_id, settings, tree, listed, retires, version))


def _check_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"Cannot save {name}: {size:,} bytes, where loading allows {limit:,}.")


def _write(transaction: Transaction, item: str, parts: Parts) -> list[Member]:
    listed = []
    with transaction.create(item) as file:
        for data, member in parts:
            file.write(data)
            listed.append(member)
    return listed


def _blob_parts(blobs: Iterable[bytes], save_id: str, level: int) -> Iterator[tuple[bytes, Member]]:
    yield members.marked(b"", save_id)
    for blob in blobs:
        for start in range(0, len(blob), members.RAW_BYTES):
            yield members.deflate(blob[start : start + members.RAW_BYTES], level)


def _column_parts(
    rows: Any, capacity: int, written: list[range], save_id: str, level: int
) -> Iterator[tuple[bytes, Member]]:
    """The npy header, then members of whole rows. Those never written are one member, repeated."""
    yield members.marked(npy.encode_header((capacity, *rows.shape[1:]), rows.dtype), save_id)
    row_bytes = math.prod(rows.shape[1:]) * rows.dtype.itemsize
    step = max(1, members.RAW_BYTES // max(1, row_bytes))
    starts = range(0, capacity if row_bytes else 0, step)
    blocks = (range(start, min(start + step, capacity)) for start in starts)
    for used, run in itertools.groupby(blocks, lambda block: bool(overlaps(written, block))):
        if used:
            jobs = (functools.partial(_deflate_rows, rows, block, written, level) for block in run)
            yield from members.in_order(jobs, step * row_bytes)
        else:
            yield from (members.zeros(len(block) * row_bytes) for block in run)


def _deflate_rows(
    rows: Any, block: range, written: list[range], level: int
) -> tuple[bytes, Member]:
    parts = overlaps(written, block)
    if sum(map(len, parts)) == len(block):
        values = rows[block.start : block.stop]
    else:
        values = np.zeros((len(block), *rows.shape[1:]), rows.dtype)
        for part in parts:
            values[part.start - block.start : part.stop - block.start] = rows[
                part.start : part.stop
            ]
    return members.deflate(values.reshape(-1).view(np.uint8), level)
