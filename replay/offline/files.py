"""Loading a dataset of any known format, and saving one."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from replay.checkpoint import list_checkpoints
from replay.checkpoint.errors import damaged, reading
from replay.core.storage import available_memory
from replay.offline import shards
from replay.offline.dataset import MDPDataset
from replay.offline.formats import checkpoints, common, cpprb, hdf5, minari, records
from replay.util.checks import whole_number
from replay.util.folders import Location

WRITTEN = "replay", *hdf5.LAYOUTS, "minari"
_ROLES = "observation", "next_observation", "action", "reward", "terminal"
# Each format's reader, and the arguments that only some formats take.
_READERS = {
    "replay": (checkpoints.read, {"suffixes", "max_rows"}),
    "d3rlpy": (hdf5.read, set()),
    "minari": (minari.read, set()),
    "cpprb": (cpprb.read, {"episode_ends", *_ROLES[1:]}),
    "tf_agents": (records.read, {"compress_image"}),
}


def format_of(path: Location) -> str | None:
    """Tells the format from the content, and not from the name. None if it is unknown."""
    text = os.path.expanduser(os.fsdecode(path))
    if "://" not in text and not os.path.exists(text):
        raise FileNotFoundError(f"There is no {text}.")
    if shards.locate(text):
        return "replay"
    if minari.data_folder(text):
        return "minari"
    if not os.path.isfile(text):
        return None
    with open(text, "rb") as file:
        start = file.read(8)
    for name, signature in ("d3rlpy", hdf5.SIGNATURE), ("cpprb", cpprb.SIGNATURE):
        if start.startswith(signature):
            return name
    is_record = os.path.exists(text + records.SPEC_SUFFIX) or ".tfrecord" in Path(text).suffix
    return "tf_agents" if is_record else None


def load_dataset(
    path: Location,
    *,
    suffixes: shards.Suffixes = None,
    max_rows: int | None = None,
    fields: Mapping[str, str | Sequence[str]] | None = None,
    episode_ends: Any = None,
    discrete_action: bool | None = None,
    channels_last: bool = False,
    compress_image: bool = False,
    max_bytes: int | None = None,
) -> MDPDataset:
    """Reads replay checkpoints or shards, or a file of d3rlpy, Minari, cpprb or TF-Agents.

    Args:
        suffixes: Which checkpoints. By default all shards, or the newest snapshot of a buffer.
        max_rows: Read only the oldest rows of the checkpoints.
        fields: `{"observation": name or names}` picks from a dict or tuple observation. For cpprb
            it also names the "next_observation", "action", "reward" and "terminal" fields.
        episode_ends: For cpprb: a flag for each row, for time limits that the rows do not show.
        discrete_action: By default, actions are discrete if they are single integers.
        channels_last: The file's images are `[H, W, C]`.
        compress_image: The records hold JPEGs.
        max_bytes: The most data that the file may declare. By default, the free memory.
    """
    text, fields = os.path.expanduser(os.fsdecode(path)), dict(fields or {})
    if (name := format_of(text)) is None:
        raise ValueError(
            f"{text} is not a dataset of a known format: a replay checkpoint, d3rlpy's HDF5, "
            "Minari, cpprb's npz, or TF-Agents' records with their .spec."
        )
    if unknown := fields.keys() - set(_ROLES):
        raise ValueError(f"fields may name the {', '.join(_ROLES)}; got {sorted(unknown)}.")
    read, takes = _READERS[name]
    given = {"suffixes": suffixes, "max_rows": max_rows, "episode_ends": episode_ends, **fields}
    for argument, value in (given | {"compress_image": compress_image or None}).items():
        if value is not None and argument not in {"observation", *takes}:
            raise ValueError(f"{argument} does not apply to {text}, whose format is {name}.")
    options = common.Options(
        available_memory() if max_bytes is None else whole_number("max_bytes", max_bytes),
        suffixes,
        None if max_rows is None else whole_number("max_rows", max_rows),
        *(fields, episode_ends, discrete_action, channels_last, compress_image),
    )
    if name == "replay":  # Its errors name the very file.
        return read(text, options)
    for module in {"d3rlpy": ["h5py"], "minari": ["h5py", "minari"]}.get(name, ()):
        common.from_extra(module)
    try:
        with reading(text):
            return read(text, options)
    except OSError as error:  # HDF5 reports some damage as the system's own errors.
        raise error if error.filename else damaged(text, error) from None


def save_dataset(
    dataset: MDPDataset,
    path: Location,
    format: str,
    *,
    stack_size: int | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a dataset, whole or not at all.

    Args:
        format: "replay" (checkpoint 0 in a folder), "minari" (a folder), or a file of "d3rlpy"
            (its 2.x layout), "d3rlpy-1.1" or "d3rlpy-0.91".
        stack_size: Of a replay checkpoint. By default 4 for images, and otherwise 1.
    """
    target = check_target(path, format, stack_size, overwrite)
    if format == "replay":
        checkpoints.write(dataset, os.fspath(target), stack_size)
    elif format == "minari":
        with _replacing(target / "data" if target.exists() else target) as temporary:
            if not target.exists():
                temporary.mkdir()
            data = temporary if target.exists() else temporary / "data"
            minari.write(dataset, os.fspath(data), os.fspath(target))
    else:
        with _replacing(target) as temporary:
            hdf5.write(dataset, os.fspath(temporary), format)


def check_target(path: Location, format: str, stack_size: int | None, overwrite: bool) -> Path:
    """Raises unless a dataset can go there. In a folder, only one of its format is replaced."""
    if format not in WRITTEN:
        raise ValueError(f"format must be one of {', '.join(map(repr, WRITTEN))}; got {format!r}.")
    if stack_size is not None and whole_number("stack_size", stack_size) and format != "replay":
        raise ValueError(f"stack_size applies to replay checkpoints, not to {format}.")
    target, is_folder = Path(os.fsdecode(path)).expanduser(), format not in hdf5.LAYOUTS
    if not is_folder and not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {target}: there is no directory {target.parent}.")
    if target.exists() and target.is_dir() != is_folder:
        raise FileExistsError(f"{target} must be a {'folder' if is_folder else 'file'}.")
    if format == "replay":
        taken = bool(suffixes := list_checkpoints(target))
        foreign = suffixes not in ([], ["0"]) or (target / shards.INDEX).exists()
    else:
        taken = (target / "data" if is_folder else target).exists()
        foreign = is_folder and taken and minari.data_folder(os.fspath(target)) is None
    if foreign:
        raise FileExistsError(f"{target} holds other data. Use another folder.")
    if taken and not overwrite:
        raise FileExistsError(f"{target} already holds data. Ask to overwrite it.")
    return target


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """Yields a path at which to write the file or the folder that then becomes `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.parent / f".saving-{secrets.token_hex(8)}"
    scratch.mkdir()
    try:
        yield scratch / "new"
        if target.is_dir():
            target.rename(scratch / "old")
        (scratch / "new").replace(target)
    finally:
        shutil.rmtree(scratch)
