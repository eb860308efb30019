"""cpprb's transition files: an npz whose `data` member is a pickled dict of arrays."""

import os
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np

from replay.checkpoint import members, npy, pickles
from replay.checkpoint.errors import reading
from replay.core.storage import available_memory
from replay.util.folders import Folder

File = str | os.PathLike[str] | BinaryIO
Arrays = dict[str, np.ndarray]
_VERSION = 1


def write_transitions(file: File, data: Arrays, nstep: bool, next_of: Mapping[str, str]) -> None:
    """`next_of` fields are written only where they are not the following row's own value."""
    cache: dict[int, Arrays] = {}
    for name, source in next_of.items():
        differs = data[name] != np.roll(data[source], -1, axis=0)
        for slot in np.flatnonzero(differs.any(axis=tuple(range(1, differs.ndim)))).tolist():
            cache[slot] = {other: data[other][slot] for other in next_of}
    content: dict[str, Any] = {
        **{"safe": not next_of, "version": _VERSION, "Nstep": nstep},
        "data": {name: array for name, array in data.items() if name not in next_of},
        "cache": cache if next_of else None,
        "next_of": np.array(list(next_of.values())) if next_of else None,
    }
    if not isinstance(file, str | os.PathLike):
        np.savez_compressed(file, **content)
        return
    directory, name = os.path.split(os.fspath(file).removesuffix(".npz") + ".npz")
    folder, temporary = Folder(directory or "."), f".{name}.part"
    try:
        with folder.create(temporary) as stream:
            np.savez_compressed(stream, **content)
        folder.rename(temporary, name)
        folder.sync()
    finally:
        folder.delete(temporary)


def read_transitions(file: File) -> tuple[Arrays, bool]:
    """Every field as `[N, ...]`, in the file's slot order, and whether n-step was applied."""
    path = os.fspath(file) if isinstance(file, str | os.PathLike) else getattr(file, "name", "file")
    with reading(str(path)), zipfile.ZipFile(file) as archive:
        if (version := _member(archive, "version")) != _VERSION:
            raise ValueError(f"it has version {version}, and only {_VERSION} is known")
        data = {name: np.asarray(array) for name, array in _member(archive, "data").items()}
        if len({len(array) for array in data.values()}) > 1:
            raise ValueError("its fields differ in length")
        if not _member(archive, "safe"):
            next_of = _member(archive, "next_of")
            _fill_in(data, () if next_of is None else np.ravel(next_of), _member(archive, "cache"))
        return data, bool(_member(archive, "Nstep"))


def _fill_in(data: Arrays, next_of: Iterable[str], cache: Mapping[int, Arrays] | None) -> None:
    data |= {f"next_{name}": np.roll(data[name], -1, axis=0) for name in next_of}
    for slot, values in (cache or {}).items():
        for name, value in values.items():
            data[name][slot] = value


def _member(archive: zipfile.ZipFile, name: str) -> Any:
    info = archive.getinfo(f"{name}.npy")
    limit = min(members.MAX_RATIO * info.compress_size, available_memory() // 3)
    if info.file_size > limit:
        raise ValueError(
            f"{name} declares {info.file_size:,} bytes, and at most {limit:,} are read"
        )
    with archive.open(info) as stream:
        header = npy.read_header(stream.read(npy.MAX_HEADER_BYTES), objects=True)
        stream.seek(header.size if header.dtype.hasobject else 0)
        content = stream.read(info.file_size)
    array = pickles.loads(content) if header.dtype.hasobject else npy.decode(content)[0]
    return array[()] if array.ndim == 0 else array
