"""The JSON file that makes a set of gzip files one checkpoint."""

import dataclasses
import re
from typing import Any, NamedTuple

from replay.checkpoint.errors import reading, require_version
from replay.util import sealed
from replay.util.folders import Folder

FORMAT = "staged-replay"
NEWEST_VERSION = 2
MAX_BYTES = 64 << 20


class Member(NamedTuple):
    """One gzip member of a file."""

    size: int
    raw_size: int
    crc: int  # Of the compressed bytes, so that checking needs no inflating.


@dataclasses.dataclass
class Manifest:
    """A checkpoint's settings and small state, and the members of each item's file."""

    save_id: str
    settings: dict[str, Any]
    state: Any
    items: dict[str, list[Member]]
    retires: str | None  # The suffix of the checkpoint that this one makes stale.
    version: int = 1  # The lowest that can describe these files.

    def encode(self) -> bytes:
        return sealed.dumps({"format": FORMAT, "version": self.version, **vars(self)})


def read(folder: Folder, name: str) -> Manifest:
    """A manifest, after checking its checksum, version and form."""
    path = folder.path(name)
    with reading(path):
        body = sealed.loads(folder.read(name, MAX_BYTES))
        if body.pop("format") != FORMAT:
            raise ValueError("it is not a manifest")
        require_version(path, body["version"], NEWEST_VERSION)
        if not re.fullmatch("[0-9a-f]{16}", body["save_id"]):
            raise ValueError("its save id is malformed")
        body["items"] = {item: list(map(_member, listed)) for item, listed in body["items"].items()}
        return Manifest(**body)


def _member(numbers: list[Any]) -> Member:
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError(f"it lists a member as {numbers}")
    return Member(*numbers)
