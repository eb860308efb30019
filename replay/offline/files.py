"""The formats of datasets: telling which one a file has, and saving in one."""

import os
from pathlib import Path
from typing import Any

from replay.checkpoint import list_checkpoints
from replay.offline import shards
from replay.offline.formats import checkpoints, cpprb, hdf5, minari, records
from replay.offline.table import Table
from replay.util import atomic
from replay.util.checks import whole_number
from replay.util.folders import open_folder
from replay.util.paths import Location, is_url, local_path, path_or_url

WRITTEN = "replay", *hdf5.LAYOUTS, "minari"
ROLES = "observation", "next_observation", "action", "reward", "terminal"
# Each format's reader, and the arguments that only some formats take.
READERS: dict[str, tuple[Any, set[str]]] = {
    "replay": (checkpoints.read, {"suffixes", "max_rows"}),
    "d3rlpy": (hdf5.read, set()),
    "minari": (minari.read, set()),
    "cpprb": (cpprb.read, {"episode_ends", *ROLES[1:]}),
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


def save_dataset(
    dataset: Table,
    path: Location,
    format: str,
    *,
    stack_size: int | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a dataset, whole or not at all.

    One that came from Minari goes back there with the spaces that it declared. An integer space
    that its rows no longer fit is replaced, with a warning.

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
