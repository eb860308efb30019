"""What an agent remembers of each environment's open episode, above all the last few frames."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from agents.playing.episodes import NO_INFO, storable
from agents.playing.observations import Observations
from replay.util import nest


class FrameStack:
    """Holds `states`, [N, *obs, K], with the newest frame last and zeros before an episode.

    For dict observations, `shape` and `dtype` are dicts, and so is `states`.
    """

    def __init__(self, shape: Any, dtype: Any, stack_size: int, num_streams: int = 1) -> None:
        dtypes = dict(nest.paths(dtype))
        self.states = nest.from_paths(
            (path, np.zeros((num_streams, *size, stack_size), dtypes[path]))
            for path, size in nest.paths(shape)
        )

    def clear(self, stream: int) -> None:
        """Empties one stream's stack."""
        for _, states in nest.paths(self.states):
            states[stream] = 0

    def push(self, stream: int, observation: Any) -> None:
        """Drops one stream's oldest frame, and adds `observation`."""
        frames = dict(nest.paths(observation))
        for path, states in nest.paths(self.states):
            stack = states[stream]
            if stack.flags.c_contiguous:
                # One move of all the bytes is ten times as fast as a strided copy. What it spills
                # into each pixel's newest place is overwritten below.
                flat = stack.reshape(-1)
                flat[:-1] = flat[1:]
            else:
                stack[..., :-1] = stack[..., 1:]
            stack[..., -1] = frames[path]

    def newest(self, stream: int) -> Any:
        """Returns a copy of one stream's newest frame."""
        return nest.map_leaves(lambda states: states[stream, ..., -1].copy(), self.states)

    def of(self, streams: list[int]) -> Any:
        """Returns a copy of some streams' states: [len(streams), *obs, K]."""
        return nest.map_leaves(lambda states: states.take(streams, 0), self.states)


class OpenEpisodes:
    """Where each environment's episode stands."""

    def __init__(self, form: Observations, count: int) -> None:
        self.frames = FrameStack(form.shape, form.dtype, form.stack_size, count)
        self.observations: list[Any] = [None] * count  # The newest one,
        self.infos: list[Mapping[str, Any]] = [NO_INFO] * count  # what came with it,
        self.actions = [0] * count  # and the action that answered it.
        self._form = form

    def as_stored(self, stream: int) -> Any:
        """Returns a stream's newest observation as the buffer holds it."""
        return self._form.as_stored(self.observations[stream], self.infos[stream])

    def bundle(self) -> dict[str, Any]:
        """Returns a copy for a checkpoint. "state" and "action" are as in Dopamine's bundle."""
        streams = {"actions": self.actions, "infos": list(map(storable, self.infos))}
        return copy.deepcopy(
            {"state": self.frames.states, "action": self.actions[0], "streams": streams}
        )

    def restore(self, bundle: dict[str, Any]) -> None:
        """Takes its own items out of an agent's bundle."""
        self.frames.states = bundle.pop("state", self.frames.states)
        if streams := bundle.pop("streams", None):  # Format 1 has none.
            self.actions = streams["actions"]
            self.infos = streams["infos"]
        self.actions[0] = bundle.pop("action", self.actions[0])
        self.observations = [self.frames.newest(stream) for stream in range(len(self.actions))]
