"""Which checkpoints of a folder make a dataset: all of its shards, or its newest snapshot."""

import json
import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from replay.checkpoint import list_checkpoints
from replay.checkpoint.errors import CheckpointMismatchError, reading
from replay.checkpoint.folder import Location, open_folder
from replay.checkpoint.saved import MAIN, Dopamines, Layout, Ours, open_checkpoint

LOGS = "replay_logs"
INDEX = "shards.json"  # Marks a folder of shards, and says at which step of its run each starts.
_FORMAT, _VERSION = "staged-replay shards", 1
_MAX_INDEX_BYTES = 16 << 20

Suffixes = int | str | Iterable[int | str] | None


class Shard(NamedTuple):
    saved: Ours | Dopamines
    layout: Layout
    # Whether its rows carry on from those of the shard before, as in the DQN Replay Dataset.
    continues: bool = False

    @property
    def is_final_dump(self) -> bool:
        """batch_rl's last file counts only the rows of its own lap, as if it had not wrapped."""
        return self.continues and self.layout.counts[0] < self.layout.capacity


def locate(path: Location) -> tuple[str, str | None] | None:
    """The folder of the checkpoints that `path` stands for, and the suffix if it names a file."""
    text = os.path.expanduser(os.fsdecode(path))
    if match := re.search(r"_ckpt\.([^/\\]+)\.(gz|json|bin)$", text):
        return os.path.dirname(text), match[1]
    for folder in text, *(open_folder(text).path(name) for name in (LOGS, "checkpoints")):
        if list_checkpoints(folder):
            return folder, None
    return None


def find(path: Location, suffixes: Suffixes = None) -> list[Shard]:
    """Opens the checkpoints, oldest first. Snapshots of one buffer overlap, so only one is used."""
    if (found := locate(path)) is None:
        raise FileNotFoundError(
            f"There are no replay checkpoints in {os.fsdecode(path)}. `replay convert` makes one "
            "from a dataset of another format."
        )
    folder, named = found
    present, suffixes = list_checkpoints(folder), named if suffixes is None else suffixes
    if suffixes is not None:
        wanted = [str(s) for s in ([suffixes] if isinstance(suffixes, int | str) else suffixes)]
        if not wanted or not set(wanted) <= set(present):
            raise FileNotFoundError(f"{folder} has the checkpoints {present}, and not {wanted}.")
        present = list(dict.fromkeys(wanted))
    elif read_index(folder) is None and not _is_dqn_replay(folder, present):
        present = present[-1:]
    shards: list[Shard] = []
    for suffix in present:
        shard = _open(folder, suffix)
        shards.append(shard._replace(continues=bool(shards) and _follows(shards[-1], shard)))
    return shards


def _open(folder: str, suffix: str) -> Shard:
    saved = open_checkpoint(folder, suffix)
    saved.require_kind(MAIN)
    return Shard(saved, saved.layout())


def _is_dump(shard: Shard) -> bool:
    """batch_rl writes a file whenever the cursor reaches the last slot."""
    capacity, count = shard.layout.capacity, shard.layout.counts.item(0)
    return isinstance(shard.saved, Dopamines) and count % capacity == capacity - 1


def _is_dqn_replay(folder: str, suffixes: list[str]) -> bool:
    if os.path.basename(os.path.normpath(folder)) == LOGS:
        return True
    try:
        return all(_is_dump(_open(folder, suffix)) for suffix in suffixes[:-1])
    except (FileNotFoundError, ValueError):  # What is left of an old snapshot does not matter.
        return False


def _follows(before: Shard, shard: Shard) -> bool:
    capacity, count = shard.layout.capacity, shard.layout.counts.item(0)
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
    with reading(folder.path(INDEX)), folder.open(INDEX) as file:
        index = json.loads(file.read(_MAX_INDEX_BYTES))
        check_version(index, _FORMAT, _VERSION, folder.path(INDEX))
        if not all(type(step) is int for step in index["first_steps"]):
            raise ValueError("its steps are not whole numbers")
        return list(index["first_steps"])


def write_index(directory: Location, first_steps: list[int]) -> None:
    content = {"format": _FORMAT, "version": _VERSION, "first_steps": first_steps}
    write_json(directory, INDEX, content)


def check_version(content: dict[str, Any], name: str, version: int, path: str) -> None:
    if content["format"] != name:
        raise ValueError(f"it is not a file of {name}")
    if content["version"] != version:
        raise CheckpointMismatchError(
            f"{path} has version {content['version']}, and this release reads version {version}. "
            "Upgrade staged-replay."
        )


def write_json(directory: Location, name: str, content: dict[str, Any]) -> None:
    """Replaces a small file, all or nothing."""
    folder = open_folder(directory)
    folder.make()
    with folder.create(f".{name}.new") as file:
        file.write(json.dumps(content).encode() + b"\n")
    folder.rename(f".{name}.new", name)
    folder.sync()
