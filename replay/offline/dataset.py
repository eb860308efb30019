"""A dataset, and loading one from a file of any known format."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from replay.checkpoint.errors import reading
from replay.core.storage import available_memory
from replay.offline import shards
from replay.offline.files import READERS, ROLES, format_of, save_dataset
from replay.offline.formats import common
from replay.offline.store import draw_masks
from replay.offline.table import Table
from replay.util.checks import whole_number
from replay.util.paths import Location, is_url, path_or_url


class MDPDataset(Table):
    """A list of episodes. Rows are as in `Episode`, and an episode ends after each flag.

    An end in `episode_terminals` alone is a time limit. Rows after the last flag are an episode
    too, which is not terminal and which `append` continues.

    Arrays of the right dtype are not copied, and numpy refuses to resize them while the dataset
    lives. `create_mask` gives each transition a `mask` of `mask_size` fair coins.

    Attributes:
        trailing_rewards: `[E]`. What the action on an episode's last row earned, if a file gave
            that reward but not the observation that followed. It is in no transition.
    """

    def dump(self, fname: str | os.PathLike[str]) -> None:
        """Writes d3rlpy's first HDF5 layout, which holds these arrays as they are."""
        save_dataset(self, fname, "d3rlpy-0.91", overwrite=True)

    @classmethod
    def load(
        cls, fname: str | os.PathLike[str], create_mask: bool = False, mask_size: int = 1
    ) -> "MDPDataset":
        """`load_dataset`, with masks if wanted."""
        dataset = load_dataset(fname)
        if create_mask:
            dataset._store.masks = draw_masks(len(dataset.rewards), mask_size)
        return dataset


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
    if unknown := fields.keys() - set(ROLES):
        raise ValueError(f"fields may name the {', '.join(ROLES)}; got {sorted(unknown)}.")
    read, takes = READERS[name]
    given = {"suffixes": suffixes, "max_rows": max_rows, "episode_ends": episode_ends, **fields}
    for argument, value in (given | {"compress_image": compress_image or None}).items():
        if value is not None and argument not in {"observation", *takes}:
            raise ValueError(f"{argument} does not apply to {text}, whose format is {name}.")
    options = common.Options(
        MDPDataset,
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
