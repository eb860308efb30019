"""The one place where a path that a caller gave is understood."""

import os
import re
import urllib.request
from pathlib import Path, PurePath

Location = str | os.PathLike[str]


def path_or_url(location: Location) -> str:
    """Returns a URL as it is, and a local path with `file://` and `~` resolved."""
    text = os.fsdecode(location)
    if isinstance(location, PurePath):
        # `Path("s3://bucket")` drops a slash. One letter before the colon is a Windows drive.
        text = re.sub(r"^([a-z][a-z0-9]+):/", r"\1://", text).replace("file://", "file:///", 1)
    if text.startswith("file://"):
        text = urllib.request.url2pathname(re.sub("^file://(localhost(?=/))?", "", text))
    return text if is_url(text) else os.path.expanduser(text)


def is_url(text: str) -> bool:
    """Whether a result of `path_or_url` names something that is not on a local disk."""
    return "://" in text


def local_path(location: Location, what: str = "The path") -> Path:
    """Returns a local path, and refuses a URL with a message that begins with `what`."""
    text = path_or_url(location)
    if is_url(text):
        raise ValueError(f"{what} must be on a local disk, got the URL {text}.")
    path = Path(text)
    # A Path drops the dot of "./~", and must not be taken for the home folder when passed on.
    return path if path_or_url(path) == str(path) else path.absolute()
