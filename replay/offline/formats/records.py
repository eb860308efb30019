"""TF-Agents' trajectory records. Their boundary row is an episode's final row."""

from typing import Any

import numpy as np

from replay.offline.formats import common
from replay.offline.formats.common import Options, Placement, UnfitError
from replay.offline.table import Table
from replay.util import nest

SPEC_SUFFIX = ".spec"
_NEEDED = "step_type", "next_step_type", "discount", "observation", "action", "reward"


def read(path: str, options: Options) -> Table:
    from replay.drivers.tfrecords.dataset import RecordFiles
    from replay.drivers.time_steps import FIRST, LAST

    blocks = []
    size = 0
    try:
        for record, gaps in RecordFiles(path, compress_image=options.compress_image).blocks(path):
            blocks.append([*_columns(path, record, options), gaps.numpy()])
            size += sum(column.nbytes for column in blocks[-1])
            options.require_room(path, size)
    except OSError as error:
        raise UnfitError(str(error)) from None
    if not blocks:
        raise UnfitError(f"{path} holds no records.")
    kinds, next_kinds, discounts, *rows, gaps = map(np.concatenate, zip(*blocks, strict=True))
    if kinds.ndim != 1 or discounts.ndim != 1:
        raise UnfitError(
            f"Each record of {path} must be one step, but has shape {kinds.shape[1:]}."
        )
    terminals = (discounts == 0) & (kinds != LAST)
    follows = np.append(~gaps[1:] & (kinds[1:] == next_kinds[:-1]) & (kinds[1:] != FIRST), False)
    placement = Placement(terminals, ~follows | (terminals & (next_kinds != LAST)))
    rows[2] = np.where(kinds != LAST, rows[2].T, 0).T  # A boundary row's action earns nothing.
    observations, actions, rewards = map(placement.column, rows)
    return placement.dataset(path, options, observations, actions, rewards)


def _columns(path: str, record: Any, options: Options) -> list[np.ndarray]:
    fields = record._asdict() if hasattr(record, "_asdict") else record
    if not isinstance(fields, dict) or not fields.keys() >= set(_NEEDED):
        raise UnfitError(f"The records of {path} are not trajectories, with {', '.join(_NEEDED)}.")
    columns = []
    for name in _NEEDED:
        parts = nest.with_paths(fields[name])
        leaves = {".".join(map(str, keys)): tensor.numpy() for keys, tensor in parts}
        chosen = options.observation_names(path, list(leaves)) if name == "observation" else leaves
        columns.append(common.joined([leaves[key] for key in chosen]))
    return columns
