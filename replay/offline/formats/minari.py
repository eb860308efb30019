"""Minari datasets, through the `minari` package. An episode of T steps has T + 1 observations."""

import json
import math
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from replay.checkpoint.errors import reading
from replay.offline import arrays
from replay.offline.episode import Episode
from replay.offline.formats import common
from replay.offline.formats.common import Options, Placement, UnfitError
from replay.offline.formats.hdf5 import Members
from replay.offline.formats.minari_spaces import Declared, as_values, spaces_for, with_declared_axes
from replay.offline.table import Table
from replay.util import nest

_METADATA = "metadata.json"
_MAIN = "main_data.hdf5"
_MAX_METADATA_BYTES = 64 << 20


def data_folder(path: str) -> Path | None:
    """The `data` folder, given it, its parent or one of its two files."""
    given = Path(path)
    folders = [given.parent] if given.name in (_METADATA, _MAIN) else [given / "data", given]
    return next((folder for folder in folders if (folder / _METADATA).is_file()), None)


def read(path: str, options: Options) -> Table:
    folder = data_folder(path)
    assert folder is not None
    _check(folder, path, options)
    source = common.from_extra("minari").MinariDataset(folder)
    spaces = _leaves(source.observation_space)
    chosen = options.observation_names(path, list(spaces))
    observed = []
    taken = []
    earned = []
    terminated = []
    for episode in source.iterate_episodes():
        leaves = _leaves(episode.observations)
        observed.append(common.joined([np.asarray(leaves[name]) for name in chosen]))
        if not isinstance(actions := episode.actions, np.ndarray):
            raise UnfitError(f"{path} has actions of {source.action_space}, not arrays.")
        steps = {"actions": actions, "rewards": episode.rewards, "later": observed[-1][1:]}
        arrays.require_same_length(**steps, terminations=episode.terminations)
        taken += [actions, np.zeros_like(actions, shape=(1, *actions.shape[1:]))]
        earned += [episode.rewards, [0]]
        terminated += [episode.terminations, [False]]
    if not observed:
        raise UnfitError(f"{path} holds no episodes.")
    terminals = np.concatenate(terminated).astype(bool)
    ends = np.zeros(len(terminals), bool)
    ends[np.cumsum(list(map(len, observed))) - 1] = True
    ends |= terminals & ~np.roll(ends, -1)  # Some datasets go on after a termination.
    placement = Placement(terminals, ends)
    columns = [np.concatenate(pieces) for pieces in (observed, taken, earned)]
    if placement.size > len(ends):
        columns = list(map(placement.column, columns))
    dataset = placement.dataset(path, options, columns[0], columns[1], columns[2])
    dataset._declared_spaces = Declared(
        spaces[chosen[0]] if len(chosen) == 1 else None,
        source.action_space,
        options.channels_last and columns[0].ndim == 4,
    )
    if isinstance(source.action_space, Discrete):
        dataset._declared_actions = int(source.action_space.start + source.action_space.n)
    return dataset


def _leaves(tree: Any) -> dict[str, Any]:
    """The parts of an observation, or of its space, by dotted name."""
    return {".".join(key): part for key, part in nest.paths(_as_dict(tree))}


def _as_dict(tree: Any) -> Any:
    tree = getattr(tree, "spaces", tree)
    if isinstance(tree, tuple):
        tree = dict(enumerate(tree))
    return {str(k): _as_dict(v) for k, v in tree.items()} if isinstance(tree, dict) else tree


def _check(folder: Path, path: str, options: Options) -> None:
    """Looks at what the files declare, before Minari acts on it."""
    with reading(os.fspath(folder / _METADATA)), (folder / _METADATA).open("rb") as file:
        metadata = json.loads(file.read(_MAX_METADATA_BYTES))
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise UnfitError(
            f"{path} does not record its spaces. Minari would run its environment's code to find "
            "them, so load it there and save it again, if you trust it."
        )
    items = _items(json.loads(metadata["observation_space"]))
    options.require_room(path, 8 * _items(json.loads(metadata["action_space"])) + 8 * items)
    options.require_room(path, (metadata["total_steps"] + metadata["total_episodes"]) * (items + 8))
    if metadata["data_format"] == "hdf5":
        if not os.path.isfile(main := os.fspath(folder / _MAIN)):
            raise ValueError(f"it has no {_MAIN}")
        with reading(main), common.from_extra("h5py").File(main, "r") as file:
            Members(file, path, options).check_all()


def _items(space: Any) -> int:
    """How many numbers one value of a serialized space has."""
    parts = space.get("subspaces")
    if parts is None:
        return math.prod(space.get("shape", ()))
    return sum(map(_items, parts.values() if isinstance(parts, dict) else parts))


def write(dataset: Table, path: str, final_path: str) -> None:
    """Writes the folder that will be `final_path`/data. Frames are stored without loss."""
    minari = common.from_extra("minari")
    if lost := np.count_nonzero(dataset.trailing_rewards):
        warnings.warn(
            f"Minari has no place for {lost} rewards whose next observation is unknown.",
            stacklevel=3,
        )
    spaces = spaces_for(dataset)
    storage = minari.dataset.minari_storage.MinariStorage.new(
        os.path.abspath(path), spaces.observation, spaces.action, jpeg_encoding=False
    )
    storage.update_episodes(_buffers(minari, dataset.episodes, spaces))
    storage.update_metadata({"dataset_id": _id(final_path), "minari_version": minari.__version__})


def _buffers(minari: Any, episodes: list[Episode], spaces: Declared) -> Iterator[Any]:
    for episode in filter(len, episodes):
        last = np.arange(len(episode)) == len(episode) - 1
        observations = with_declared_axes(episode.observations, spaces)
        yield minari.data_collector.EpisodeBuffer(
            observations=as_values(observations, spaces.observation),
            actions=as_values(episode.actions[:-1], spaces.action),
            rewards=episode.rewards[1:].astype(np.float64),
            terminations=last & episode.terminal,
            truncations=last & (not episode.terminal),
            infos={},
        )


def _id(path: str) -> str:
    """The path below Minari's root, or else the folder's name in the form that an id must have."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    folder = Path(path).resolve()
    name = folder.relative_to(root).as_posix() if root in folder.parents else folder.name
    name = re.sub(r"[^-\w/]", "_", name)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"
