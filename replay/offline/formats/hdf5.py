"""d3rlpy's three HDF5 layouts. Only the first has a dataset's own alignment of rewards."""

from typing import Any

import numpy as np

from replay.offline import arrays
from replay.offline.formats import common
from replay.offline.formats.common import Options, Placement, UnfitError
from replay.offline.table import Table

SIGNATURE = b"\x89HDF\r\n\x1a\n"
LAYOUTS = "d3rlpy", "d3rlpy-1.1", "d3rlpy-0.91"
_COLUMNS = "observations", "actions", "rewards"
_OWN_VERSION = "staged_replay_version"  # An attribute: d3rlpy's first layout has no version.


class Members:
    """Opens a file's arrays, and refuses those that are kept elsewhere or exceed the limit."""

    def __init__(self, file: Any, path: str, options: Options) -> None:
        self._file = file
        self._path = path
        self._options = options
        self._bytes = 0
        self._h5py = common.from_extra("h5py")

    def __contains__(self, name: str) -> bool:
        return self._file.id.links.exists(name.encode())

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise ValueError(f"it has no {name!r}")
        member = self._open(name.encode(), self._file.id.links.get_info(name.encode()).type)
        if not isinstance(member, self._h5py.h5d.DatasetID):
            raise ValueError(f"{name!r} is not an array")
        return member

    def check_all(self) -> None:
        links: list[tuple[bytes, int]] = []
        self._file.id.links.visit(lambda name, info: links.append((name, info.type)), info=True)
        for link in links:
            self._open(*link)

    def _open(self, name: bytes, link_type: int) -> Any:
        if link_type != self._h5py.h5l.TYPE_HARD:
            raise ValueError(f"{name.decode()!r} is a link")
        member = self._h5py.h5o.open(self._file.id, name)
        if not isinstance(member, self._h5py.h5d.DatasetID):
            return member
        settings = member.get_create_plist()
        if settings.get_external_count() or settings.get_layout() == self._h5py.h5d.VIRTUAL:
            raise ValueError(f"{name.decode()!r} is kept in another file")
        self._bytes += member.get_space().get_simple_extent_npoints() * member.get_type().get_size()
        self._options.require_room(self._path, self._bytes)
        return member

    def lazy(self, name: str) -> Any:
        return self._h5py.Dataset(self[name], readonly=True)

    def array(self, name: str) -> Any:
        return self.lazy(name)[()]

    def read_into(self, member: Any, out: np.ndarray) -> None:
        """Many times faster than slicing, for the small arrays of one episode."""
        if member.shape != out.shape:
            raise ValueError(f"an array has shape {member.shape}, expected {out.shape}")
        member.read(self._h5py.h5s.ALL, self._h5py.h5s.ALL, out)


def read(path: str, options: Options) -> Table:
    with common.from_extra("h5py").File(path, "r") as file:
        members = Members(file, path, options)
        version = members.array("version") if "version" in members else None
        if version == b"2.1" and "num_episodes" in members:
            return _read_episodes(members, path, options)
        if version not in (None, b"1.0") or file.attrs.get(_OWN_VERSION, 1) != 1:
            found = version or file.attrs[_OWN_VERSION]
            raise UnfitError(f"{path} has version {found!r}, which this release cannot read.")
        if "observations" not in members:
            raise UnfitError(f"{path} is not one of d3rlpy's files: it has no 'observations'.")
        return _read_flat(members, path, options, arrivals=version is None)


def _read_flat(members: Members, path: str, options: Options, arrivals: bool) -> Table:
    terminals = ends = arrays.as_flags("terminals", members.array("terminals"))
    if "episode_terminals" in members:
        ends = arrays.as_flags("episode_terminals", members.array("episode_terminals"))
    discrete = bool(members.array("discrete_action")) if "discrete_action" in members else None
    columns = {name: members.lazy(name) for name in _COLUMNS}
    arrays.require_same_length(**columns, terminals=terminals, episode_terminals=ends)
    if not arrivals:
        placement = Placement(terminals, ends | terminals)
        observations, actions, rewards = map(placement.column, columns.values())
        return placement.dataset(path, options, observations, actions, rewards, discrete)
    whole = [column[()] for column in columns.values()]
    dataset = common.make_dataset(path, options, *whole, terminals, ends, discrete=discrete)
    if "trailing_rewards" in members:
        dataset.trailing_rewards[:] = members.array("trailing_rewards")
    return dataset


def _read_episodes(members: Members, path: str, options: Options) -> Table:
    count = int(members.array("num_episodes"))
    parts: list[str] = []
    if count < 1:
        raise UnfitError(f"{path} holds no episodes.")
    while f"observations_0_{len(parts)}" in members:
        parts.append(str(len(parts)))
    chosen = [f"_{part}" for part in options.observation_names(path, parts)] if parts else [""]
    patterns = [*(f"observations_{{}}{part}" for part in chosen), "actions_{}", "rewards_{}"]
    lengths = []
    terminated = []
    for number in range(count):
        lengths.append(members[f"rewards_{number}"].shape[0])
        terminated.append(np.empty((), np.bool_))
        members.read_into(members[f"terminated_{number}"], terminated[-1])
    if not all(lengths):
        raise ValueError("an episode has no rows")
    lasts = np.cumsum(lengths) - 1
    terminals, ends = np.zeros((2, lasts[-1] + 1), bool)
    terminals[lasts] = terminated
    ends[lasts] = True
    placement = Placement(terminals, ends)
    starts = placement.starts.tolist()

    def column(pattern: str) -> np.ndarray:
        first = members.lazy(pattern.format(0))
        options.require_room(path, placement.size * (first.nbytes // lengths[0]))
        out = np.zeros((placement.size, *first.shape[1:]), first.dtype)
        for number, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            members.read_into(members[pattern.format(number)], out[start : start + length])
        return out

    *observed, actions, rewards = map(column, patterns)
    return placement.dataset(path, options, common.joined(observed), actions, rewards)


def write(dataset: Table, path: str, layout: str) -> None:
    writers = dict(zip(LAYOUTS, (_write_episodes, _write_steps, _write_rows), strict=True))
    with common.from_extra("h5py").File(path, "w") as file:
        writers[layout](dataset, file)


def _write_rows(dataset: Table, file: Any) -> None:
    for name in *_COLUMNS, "terminals", "episode_terminals", "trailing_rewards":
        file[name] = getattr(dataset, name)
    file["discrete_action"] = dataset.is_action_discrete()
    file["create_mask"] = False
    file["mask_size"] = 1
    file.attrs[_OWN_VERSION] = 1


def _write_steps(dataset: Table, file: Any) -> None:
    episodes = common.as_steps(dataset)
    lasts = np.cumsum([len(episode.rewards) for episode in episodes]) - 1
    for name in _COLUMNS:
        file[name] = np.concatenate([getattr(episode, name) for episode in episodes])
    terminals, ends = np.zeros((2, lasts[-1] + 1), np.float32)
    terminals[lasts] = [episode.terminal for episode in episodes]
    ends[lasts] = 1
    file["terminals"] = terminals
    file["episode_terminals"] = ends
    file["discrete_action"] = dataset.is_action_discrete()
    file["version"] = "1.0"


def _write_episodes(dataset: Table, file: Any) -> None:
    for number, episode in enumerate(common.as_steps(dataset)):
        file[f"observations_{number}"] = episode.observations
        file[f"actions_{number}"] = episode.actions.reshape(len(episode.actions), -1)
        file[f"rewards_{number}"] = episode.rewards[:, None]
        file[f"terminated_{number}"] = episode.terminal
    file["columns"] = [*_COLUMNS, "terminated"]
    file["num_episodes"] = len(dataset)
    file["version"] = "2.1"
