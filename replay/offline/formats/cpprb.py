"""cpprb's `save_transitions` files. Each row has its next observation, and no episode ends."""

import zipfile

import numpy as np

from replay.keyed.files import read_transitions
from replay.offline import arrays
from replay.offline.formats import common
from replay.offline.formats.common import Options, Placement, UnfitError
from replay.offline.table import Table

SIGNATURE = b"PK\x03\x04"
_USUAL = {"observation": "obs", "action": "act", "reward": "rew", "terminal": "done"}


def read(path: str, options: Options) -> Table:
    with zipfile.ZipFile(path) as archive:
        if not {"data.npy", "Nstep.npy"} <= set(archive.namelist()):
            raise UnfitError(f"{path} is an archive, but not one that cpprb wrote.")
        options.require_room(path, sum(member.file_size for member in archive.infolist()))
    data, n_step = read_transitions(path)
    if n_step:
        raise UnfitError(f"{path} holds n-step sums, from which single steps cannot be had back.")
    found = _fields(path, data, options)
    observations = found["observation"]
    following = found["next_observation"]
    if not len(observations) or following.shape != observations.shape:
        raise UnfitError(f"{path} does not hold observations, each with a next one of its shape.")
    terminals = arrays.as_flags("terminals", found["terminal"])
    differs = (following[:-1] != observations[1:]).any(axis=tuple(range(1, observations.ndim)))
    ends = terminals | np.append(differs, True)
    if options.episode_ends is not None:
        given = arrays.as_flags("episode_ends", options.episode_ends)
        if len(given) != len(ends):
            raise UnfitError(f"{path} has {len(ends)} rows, but episode_ends has {len(given)}.")
        ends |= given
    placement = Placement(terminals, ends, next_known=True)
    placed = placement.column(observations)
    placed[placement.finals] = following[placement.lasts]
    actions = placement.column(found["action"])
    rewards = placement.column(found["reward"])
    return placement.dataset(path, options, placed, actions, rewards)


def _fields(path: str, data: dict[str, np.ndarray], options: Options) -> dict[str, np.ndarray]:
    chosen = {k: [v] if isinstance(v, str) else v for k, v in (_USUAL | {**options.fields}).items()}
    chosen.setdefault("next_observation", [f"next_{name}" for name in chosen["observation"]])
    for role, wanted in chosen.items():
        if absent := [name for name in wanted if name not in data]:
            raise UnfitError(
                f"{path} has no field {absent[0]!r}. Say which of {list(data)} is the {role}: "
                f"fields={{{role!r}: ...}}, or --field {role}=..."
            )
    return {role: common.joined([data[name] for name in names]) for role, names in chosen.items()}
