"""Which checkpoints of a folder make a dataset: all of its shards, or its newest snapshot."""

import contextlib
import json
import os
import re
import warnings
from collections.abc import Iterable
from typing import NamedTuple

from replay.checkpoint import list_checkpoints
from replay.checkpoint.errors import reading, require_version
from replay.checkpoint.saved import MAIN, TRANSITIONS, Dopamines, Layout, Ours, open_checkpoint
from replay.util.folders import open_folder
from replay.util.paths import Location, path_or_url

LOGS = "replay_logs"
INDEX = "shards.json"  # Marks a folder of shards, and says at which step of its run each starts.
_SNAPSHOTS = "checkpoints"  # The folder in which a run saves its one buffer again and again.
_FORMAT = "staged-replay shards"
_VERSION = 1
_MAX_INDEX_BYTES = 16 << 20

Suffixes = int | str | Iterable[int | str] | None


class StoredShard(NamedTuple):
    """One checkpoint of a dataset, opened but not yet read."""

    saved: Ours | Dopamines
    layout: Layout
    # Whether its rows carry on from those of the shard before, as in the DQN Replay Dataset.
    continues: bool = False
    # batch_rl's last file counts only the rows of its own lap, as if it had not wrapped.
    is_final_dump: bool = False

    @property
    def rows_held(self) -> int:
        return int(self.layout.counts.clip(max=self.layout.stream_capacity).sum())


def locate(path: Location) -> tuple[str, str | None] | None:
    """The folder of the checkpoints that `path` stands for, and the suffix if it names a file."""
    text = path_or_url(path)
    if match := re.search(r"_ckpt\.([^/\\]+)\.(gz|json|bin)$", text):
        return os.path.dirname(text), match[1]
    for folder in text, *(open_folder(text).path(name) for name in (LOGS, _SNAPSHOTS)):
        if list_checkpoints(folder):
            return folder, None
    return None


def find(path: Location, suffixes: Suffixes = None) -> list[StoredShard]:
    """Opens the checkpoints, oldest first. Snapshots of one buffer overlap, so only one is used."""
    if (found := locate(path)) is None:
        raise FileNotFoundError(
            f"There are no replay checkpoints in {os.fsdecode(path)}. `replay convert` makes one "
            "from a dataset of another format."
        )
    folder, named = found
    present = list_checkpoints(folder)
    suffixes = named if suffixes is None else suffixes
    if suffixes is not None:
        several = isinstance(suffixes, Iterable) and not isinstance(suffixes, str)
        wanted = list(map(str, suffixes if several else [suffixes]))  # type: ignore[arg-type]
        if not wanted or not set(wanted) <= set(present):
            raise FileNotFoundError(f"{folder} has the checkpoints {present}, and not {wanted}.")
        present = list(dict.fromkeys(wanted))
    elif (index := read_index(folder)) is None and not _is_dqn_replay(folder, present):
        if len(present) > 1 and folder != open_folder(path).path(_SNAPSHOTS):
            warnings.warn(
                f"Of the checkpoints in {folder}, only the newest is used: they are taken for "
                f"snapshots of one buffer. If they are shards, pass suffixes={present}. To use one "
                f"without this warning, pass suffixes={present[-1]!r}.",
                stacklevel=1,  # So it shows once, however many readers open the folder.
            )
        present = present[-1:]
    # The index is written just before the newest shard, which may therefore not be there yet.
    elif lost := [n for n in range(len(index or ()) - 1) if str(n) not in present]:
        warnings.warn(f"{folder} has lost its shards {lost}, which are left out.", stacklevel=2)
    shards: list[StoredShard] = []
    for suffix in present:
        shard = _open(folder, suffix)
        continues = bool(shards) and _follows(shards[-1], shard)
        shards.append(shard._replace(continues=continues, is_final_dump=_is_final(folder, shard)))
    return shards


def _open(folder: str, suffix: str) -> StoredShard:
    saved = open_checkpoint(folder, suffix)
    saved.require_kind(MAIN, TRANSITIONS)
    return StoredShard(saved, saved.layout())


def _is_dump(shard: StoredShard) -> bool:
    """batch_rl writes a file whenever the cursor reaches the last slot."""
    capacity = shard.layout.capacity
    count = shard.layout.counts.item(0)
    return isinstance(shard.saved, Dopamines) and count % capacity == capacity - 1


def _is_final(folder: str, shard: StoredShard) -> bool:
    """It shows only beside the file before it, whether or not that one is to be read."""
    suffix = shard.saved.suffix
    layout = shard.layout
    if (
        isinstance(shard.saved, Ours)
        or not suffix.isdecimal()
        or layout.counts[0] >= layout.capacity
    ):
        return False
    try:
        return _follows(_open(folder, str(int(suffix) - 1)), shard)
    except (FileNotFoundError, ValueError):
        return False


def _is_dqn_replay(folder: str, suffixes: list[str]) -> bool:
    if os.path.basename(os.path.normpath(folder)) == LOGS:
        return True
    dumps = {}
    for suffix in suffixes:
        # What is left of an old snapshot does not matter. A damaged dump is reported when opened.
        with contextlib.suppress(FileNotFoundError, ValueError):
            dumps[suffix] = _is_dump(_open(folder, suffix))
    if len(dumps) > 1 or suffixes[-1] not in dumps:
        dumps.pop(suffixes[-1], None)  # The last file may stop anywhere.
    return bool(dumps) and all(dumps.values())


def _follows(before: StoredShard, shard: StoredShard) -> bool:
    capacity = shard.layout.capacity
    count = shard.layout.counts.item(0)
    if not (_is_dump(before) and isinstance(shard.saved, Dopamines)):
        return False
    numbers = before.saved.suffix, shard.saved.suffix
    adjacent = all(map(str.isdecimal, numbers)) and int(numbers[0]) + 1 == int(numbers[1])
    final = adjacent and count < capacity - 1
    return before.layout.capacity == capacity and (
        final or count == before.layout.counts[0] + capacity
    )


def read_index(directory: Location) -> list[int] | None:
    """The first step of each shard, or None if the folder has no index."""
    folder = open_folder(directory)
    if INDEX not in folder.names():
        return None
    with reading(folder.path(INDEX)):
        index = json.loads(folder.read(INDEX, _MAX_INDEX_BYTES))
        if index["format"] != _FORMAT:
            raise ValueError(f"it is not a file of {_FORMAT}")
        require_version(folder.path(INDEX), index["version"], _VERSION)
        if not all(type(step) is int for step in index["first_steps"]):
            raise ValueError("its steps are not whole numbers")
        return list(index["first_steps"])


def write_index(directory: Location, first_steps: list[int]) -> None:
    """Replaces the index, all or nothing."""
    folder = open_folder(directory)
    content = {"format": _FORMAT, "version": _VERSION, "first_steps": first_steps}
    folder.make()
    folder.write(INDEX, json.dumps(content).encode() + b"\n")
