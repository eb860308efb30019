"""The JSON file that makes a set of gzip files one checkpoint."""

import dataclasses
import hashlib
import json
import re
from typing import Any, NamedTuple

from replay.checkpoint.errors import CheckpointMismatchError, reading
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
    save_id: str
    settings: dict[str, Any]
    state: Any
    items: dict[str, list[Member]]
    retires: str | None  # The suffix of the checkpoint that this one makes stale.
    version: int = 1  # The lowest that can describe these files.

    def encode(self) -> bytes:
        body = {"format": FORMAT, "version": self.version, **vars(self)}
        body["sha256"] = _digest(body)
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in body.items())
        return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def read(folder: Folder, name: str) -> Manifest:
    path = folder.path(name)
    with reading(path), folder.open(name) as file:
        data = file.read(min(folder.size(name), MAX_BYTES) + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"a manifest has at most {MAX_BYTES:,} bytes")
        body = json.loads(data.decode("utf-8-sig"))
        if body.pop("sha256", None) != _digest(body) or body.pop("format") != FORMAT:
            raise ValueError("its checksum is wrong")
        if (version := body["version"]) not in range(1, NEWEST_VERSION + 1):
            raise CheckpointMismatchError(
                f"{path} has format version {version}, and this release reads up to version "
                f"{NEWEST_VERSION}. Upgrade staged-replay."
            )
        if not re.fullmatch("[0-9a-f]{16}", body["save_id"]):
            raise ValueError("its save id is malformed")
        items = {item: list(map(_member, members)) for item, members in body["items"].items()}
        return Manifest(**(body | {"items": items}))


def _member(numbers: list[Any]) -> Member:
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError(f"it lists a member as {numbers}")
    return Member(*numbers)


def _digest(body: dict[str, Any]) -> str:
    """Of the content, not of the bytes, so that a change of line endings does no harm."""
    canonical = json.dumps(body, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()
