"""Loading a dataset of any known format, and saving one."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from replay.checkpoint import list_checkpoints
from replay.checkpoint.errors import reading
from replay.core.storage import available_memory
from replay.offline import shards
from replay.offline.dataset import MDPDataset
from replay.offline.formats import checkpoints, common, cpprb, hdf5, minari, records
from replay.util import atomic
from replay.util.checks import whole_number
from replay.util.folders import open_folder
from replay.util.paths import Location, is_url, local_path, path_or_url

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
    text = path_or_url(path)
    if not is_url(text) and not os.path.exists(text):
        raise FileNotFoundError(f"There is no {text}.")
    if shards.locate(text):
        return "replay"
    if is_url(text):
        return None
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
    text = path_or_url(path)
    fields = dict(fields or {})
    name = format_of(text)
    if name is None and is_url(text):
        raise ValueError(
            f"There is no replay checkpoint at {text}. Other formats are read only from a local "
            "disk: download the dataset first."
        )
    if name is None:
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
    with reading(text):
        return read(text, options)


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
            (its 2.x layout), "d3rlpy-1.1" or "d3rlpy-0.91". Only "replay" can go to a URL.
        stack_size: Of a replay checkpoint. By default 4 for images, and otherwise 1.
    """
    target = check_target(path, format, stack_size, overwrite)
    if format == "replay":
        checkpoints.write(dataset, target, stack_size)
    elif format != "minari":
        with atomic.replacing(target) as new:
            hdf5.write(dataset, os.fspath(new), format)
    elif os.path.exists(target):  # Whatever else the folder holds stays.
        with atomic.replacing(os.path.join(target, "data")) as new:
            minari.write(dataset, os.fspath(new), target)
    else:
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(target) as new:
            new.mkdir()
            minari.write(dataset, os.fspath(new / "data"), target)


def check_target(path: Location, format: str, stack_size: int | None, overwrite: bool) -> str:
    """Raises unless a dataset can go there. In a folder, only one of its format is replaced."""
    if format not in WRITTEN:
        raise ValueError(f"format must be one of {', '.join(map(repr, WRITTEN))}; got {format!r}.")
    if stack_size is not None and whole_number("stack_size", stack_size) and format != "replay":
        raise ValueError(f"stack_size applies to replay checkpoints, not to {format}.")
    target = path_or_url(path)
    is_folder = format not in hdf5.LAYOUTS
    if format != "replay" or not is_url(target):
        local = local_path(target, f"A dataset of format {format!r}, unlike 'replay',")
        if not is_folder and not local.parent.is_dir():
            raise FileNotFoundError(f"Cannot write {local}: there is no directory {local.parent}.")
        if local.exists() and local.is_dir() != is_folder:
            raise FileExistsError(f"{local} must be a {'folder' if is_folder else 'file'}.")
        target = os.fspath(local)
    if format == "replay":
        taken = bool(suffixes := list_checkpoints(target))
        foreign = suffixes not in ([], ["0"]) or shards.INDEX in open_folder(target).names()
    else:
        taken = Path(target, "data" if is_folder else "").exists()
        foreign = is_folder and taken and minari.data_folder(target) is None
    if foreign:
        raise FileExistsError(f"{target} holds other data. Use another folder.")
    if taken and not overwrite:
        raise FileExistsError(f"{target} already holds data. Ask to overwrite it.")
    return target
