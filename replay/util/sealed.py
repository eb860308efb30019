"""JSON that carries a checksum of itself."""

import hashlib
import json
from typing import Any


def dumps(body: dict[str, Any], part: str | None = None) -> bytes:
    """Adds the key "sha256", which covers all other keys, or only `part`. A key takes a line."""
    body = json.loads(json.dumps(body))  # As a reader will see it: int keys sort as strings.
    body["sha256"] = _digest(body, part)
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in body.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def loads(data: bytes, part: str | None = None) -> dict[str, Any]:
    """Returns what `dumps` was given, or raises ValueError."""
    body = json.loads(data)
    if not isinstance(body, dict) or body.pop("sha256", None) != _digest(body, part):
        raise ValueError("its checksum is wrong")
    return body


def _digest(body: dict[str, Any], part: str | None) -> str:
    """Of the content, not of the bytes, so that a change of line endings does no harm."""
    if part is None:
        canonical = json.dumps(body, sort_keys=True, separators=(",", ":"))
    else:  # Stored runs fix this spelling, which has spaces.
        canonical = json.dumps(body.get(part), sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()
