"""Finds and decodes gin files. It imports nothing heavy, so a wrong name is refused at once."""

import codecs
import os
from pathlib import Path

from replay.util import checks, paths

MAX_BYTES = 2**20


def shipped_directory() -> Path:
    """Returns where the package's gin files are: inside it, or beside it in a checkout."""
    package = Path(__file__).parents[1]
    inside = package / "gin_configs"
    return inside if inside.is_dir() else package.with_name("gin_configs")


def shipped_names() -> list[str]:
    """Returns the bare names of the complete configurations that ship with the package."""
    return sorted(path.stem for path in shipped_directory().glob("[!_]*.gin"))


def locate(name: str | os.PathLike[str], beside: Path | None = None) -> Path:
    """Returns the file `name`, looked for in `beside`, the working directory and the package."""
    given = paths.local_path(name, "A gin file")
    for directory in filter(None, [beside, Path(), shipped_directory()]):
        for candidate in directory / given, directory / f"{given}.gin":
            if candidate.is_file():
                return candidate
    neighbours = [str(path) for path in given.parent.glob("*.gin")]
    hint = checks.suggestion(str(given), [*shipped_names(), *neighbours])
    hint = hint or f" The package has: {', '.join(shipped_names())}."
    raise FileNotFoundError(f"No gin file {os.fspath(name)!r}.{hint}")


def read(path: Path) -> str:
    """Returns the text of a gin file, however an editor has saved it."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is too large for a gin file: the limit is {MAX_BYTES} bytes.")
    data = path.read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ValueError(f"{path} is not a text file. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
