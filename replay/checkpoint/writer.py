"""Writing an engine, and what its front door adds, as a checkpoint."""

import contextlib
import copy
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np

from replay.checkpoint import background, names, npy, pickles, trees
from replay.checkpoint.commit import Transaction
from replay.checkpoint.files import MAX_ITEM_BYTES, MAX_PICKLE_BYTES
from replay.checkpoint.manifest import Manifest, Member
from replay.checkpoint.packing import Packer
from replay.checkpoint.reuse import Earlier, Run
from replay.core.engine import Engine
from replay.core.snapshots import Snapshot
from replay.util.folders import Folder, open_folder
from replay.util.paths import Location

_BACKGROUND_SHARE = 0.25  # Of the cores. The others are left to the caller.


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
    saves: background.Saves,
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
    wait: bool = True,
) -> Future[None] | None:
    """Saves `engine`, whose lock the caller holds. Every front door saves through this.

    Args:
        saves: The front door's earlier ones, which this one follows.
        settings: The front door's, as JSON values.
        state: Its own state, as a tree that may hold arrays.
        items: Its further files, each in pieces that no later change affects.
        retires: The suffix of a checkpoint to delete, once this one is whole.
        version: The lowest version of the format that can describe the files.
        wait: If False, a thread writes the files, and its future is returned.
    """
    folder = open_folder(directory) if wait else open_folder(directory).absolute()
    suffix = names.check_suffix(suffix)
    if folder.is_lasting:  # A pickle is no place for the error of a save.
        saves.settle()
        background.wait_for(folder)
    ring = engine.ring
    priorities = engine.priorities
    settings = copy.deepcopy(settings) | {
        "num_streams": ring.num_streams,
        "padding": engine.padding,
        "compression_level": level,
    }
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
    blobs = {**(items or {}), names.STATE: records}
    content = Manifest("", settings, tree, {}, retires, version)
    snapshot = engine.snapshot()

    def write() -> None:
        try:
            _write_files(folder, suffix, snapshot, blobs, content, 1 if wait else _BACKGROUND_SHARE)
        finally:
            snapshot.close()

    try:
        if folder.is_lasting:
            engine.follow(snapshot)
        if not wait:
            return saves.start(folder, write, then=snapshot.detach)
        write()
        return None
    except BaseException:  # Or else adds would wait for a reader that never comes.
        snapshot.close()
        raise


def _check_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"Cannot save {name}: {size:,} bytes, where loading allows {limit:,}.")


def _write_files(
    folder: Folder,
    suffix: str,
    snapshot: Snapshot,
    blobs: Mapping[str, Iterable[bytes]],
    content: Manifest,
    share: float,
) -> None:
    """Lists the files in `content`, and commits it. It works on a `share` of the cores."""
    level = content.settings["compression_level"]
    # Those that the caller may be waiting for come first.
    columns = {names.FLAGS: snapshot.flags}
    if snapshot.priorities is not None:
        columns[names.PRIORITIES] = snapshot.priorities
    for name in sorted(snapshot.columns, key=lambda name: name not in snapshot.lent):
        columns[names.column(name)] = snapshot.columns[name]
    with Transaction(folder, suffix) as transaction:
        content.save_id = save_id = transaction.save_id
        packer = Packer(save_id, level, share, snapshot.earlier_files)
        for item, blocks in columns.items():
            content.items[item] = _write(transaction, item, packer.column(item, blocks))
        for item, pieces in blobs.items():
            content.items[item] = _write(transaction, item, packer.blob(pieces))
        transaction.commit(content)
    snapshot.files = Earlier(folder.absolute(), suffix, content.items, level)


def _write(transaction: Transaction, item: str, runs: Generator[Run, None, None]) -> list[Member]:
    listed = []
    with transaction.create(item) as file, contextlib.closing(runs):
        for data, members in runs:
            file.write(data)
            listed += members
    return listed
