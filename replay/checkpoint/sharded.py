"""Checkpoints of a sharded buffer: an ordinary one for each shard, and an index that names them.

`list_checkpoints`, `remove`, `verify` and `describe` take either kind, and need no Ray.
"""

import contextlib
import dataclasses
import math
import os
import re
from typing import Any

from replay.checkpoint import background, names, survey
from replay.checkpoint import commit as single
from replay.checkpoint.errors import PROBLEMS, reading, require_version
from replay.util import sealed
from replay.util.folders import Folder, open_folder
from replay.util.paths import Location

FORMAT = "staged-replay shards"
VERSION = 1
_MAX_BYTES = 1 << 20
_PART = re.compile(r"shards_ckpt\.(?P<suffix>.+)\.(?:json|(?P<id>[0-9a-f]{16})-\d+)")
_ADDED_UP = (
    *("capacity", "num_streams", "rows", "steps", "episodes"),
    *("bytes_on_disk", "bytes_in_memory"),
)


@dataclasses.dataclass
class Index:
    """What the client adds to its shards' files. The lists have an entry for each shard."""

    save_id: str
    num_writers: int
    rows: list[int]
    generations: list[int]
    lead: float
    dropped_updates: int
    beta: float


def folders(directory: Location, suffix: str, save_id: str, num_shards: int) -> list[str]:
    """The folder in which each shard keeps its part of a save."""
    folder = open_folder(directory)
    return [folder.path(f"shards_ckpt.{suffix}.{save_id}-{shard}") for shard in range(num_shards)]


def commit(directory: Location, suffix: str, index: Index) -> None:
    """Makes the shards' folders count, and deletes those of any other save of this number."""
    folder = open_folder(directory)
    seen = set(map(folder.path, folder.names()))
    if not seen.issuperset(folders(directory, suffix, index.save_id, len(index.rows))):
        raise OSError(f"A shard's files are not in {folder.location}. All nodes must share it.")
    body = {"format": FORMAT, "version": VERSION, **vars(index)}
    folder.write(_index_name(suffix), sealed.dumps(body))
    _remove_folders(folder, suffix, spared=index.save_id)


def read(directory: Location, suffix: str) -> Index:
    """The index of a checkpoint, checked."""
    folder = open_folder(directory)
    name = _index_name(suffix)
    with reading(folder.path(name)):
        body = sealed.loads(folder.read(name, _MAX_BYTES))
        if body.pop("format") != FORMAT:
            raise ValueError("it is not an index of shards")
        require_version(folder.path(name), body.pop("version"), VERSION)
        index = Index(**body)
        counts = [*index.rows, *index.generations, index.num_writers, index.dropped_updates]
        if not (
            re.fullmatch("[0-9a-f]{16}", index.save_id)
            and 0 < len(index.rows) == len(index.generations)
            and all(type(count) is int and count >= 0 for count in counts)
            and math.isfinite(index.lead)
            and 0 <= index.beta < math.inf
        ):
            raise ValueError("a value is out of range")
        return index


def list_checkpoints(directory: Location) -> list[str]:
    """The suffixes that have any replay file in a folder, whole or not, lowest number first."""
    suffixes = _suffixes(directory)
    files = filter(names.is_standard, open_folder(directory).names())
    suffixes |= {names.split(name)[1] for name in files}
    return sorted(suffixes, key=lambda text: (int(text) if text.isdecimal() else -1, text))


def remove(directory: Location, suffix: int | str) -> None:
    """Deletes a replay checkpoint, or what is left of it. No other process may be saving there."""
    single.remove(directory, suffix)
    if str(suffix) in _suffixes(directory):
        folder = open_folder(directory)
        folder.delete(_index_name(str(suffix)))
        _remove_folders(folder, str(suffix))


def verify(directory: Location, suffix: int | str) -> list[str]:
    """Reads every file of a checkpoint, and returns a message for each that is missing or bad."""
    try:
        parts = _parts(directory, str(suffix))
    except PROBLEMS as error:
        return [str(error)]
    return [problem for part in parts for problem in survey.verify(part, suffix)]


def describe(directory: Location, suffix: int | str) -> dict[str, Any]:
    """A checkpoint's fields, fill, episodes, returns and sizes, as JSON values.

    `episodes` counts those that have ended. `returns` is over those that are held from start to
    end, with the components of a vector reward added up. Shards are added up too, and their mean
    returns are weighted by their `episodes`.
    """
    parts = [survey.describe(part, suffix) for part in _parts(directory, str(suffix))]
    if str(suffix) not in _suffixes(directory):
        return parts[0]
    whole = parts[0] | {key: sum(part[key] for part in parts) for key in _ADDED_UP}
    if scored := [(part["episodes"], part["returns"]) for part in parts if part["returns"]]:
        whole["returns"] = {
            "mean": sum(n * returns["mean"] for n, returns in scored) / sum(n for n, _ in scored),
            "min": min(returns["min"] for _, returns in scored),
            "max": max(returns["max"] for _, returns in scored),
        }
    return whole | {"format": f"{FORMAT} {VERSION}", "num_shards": len(parts)}


def _parts(directory: Location, suffix: str) -> list[Any]:
    """The folders of the ordinary checkpoints that this one is made of."""
    if suffix not in _suffixes(directory):
        return [directory]
    index = read(directory, suffix)
    return folders(directory, suffix, index.save_id, len(index.rows))


def _index_name(suffix: str) -> str:
    return f"shards_ckpt.{names.check_suffix(suffix)}.json"


def _suffixes(directory: Location) -> set[str]:
    """Those of the sharded checkpoints in a folder."""
    background.wait_for(folder := open_folder(directory))
    matches = map(_PART.fullmatch, folder.names())
    return {match["suffix"] for match in matches if match}


def _remove_folders(folder: Folder, suffix: str, spared: str | None = None) -> None:
    for match in filter(None, map(_PART.fullmatch, folder.names())):
        if match["suffix"] != suffix or match["id"] in (None, spared):
            continue
        single.remove(folder.path(match[0]), suffix)
        with contextlib.suppress(OSError):  # Behind a URL, a folder goes with its last file.
            os.rmdir(folder.path(match[0]))
