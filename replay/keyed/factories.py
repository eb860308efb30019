"""Building a keyed buffer, and its fields from an environment."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from replay.keyed.buffer import ReplayBuffer
from replay.keyed.prioritized import PrioritizedReplayBuffer


def create_buffer(
    size: int | float,
    env_dict: Mapping[str, Any] | None = None,
    *,
    prioritized: bool = False,
    **options: Any,
) -> ReplayBuffer:
    """A `PrioritizedReplayBuffer` or a `ReplayBuffer`."""
    return (PrioritizedReplayBuffer if prioritized else ReplayBuffer)(size, env_dict, **options)


def create_env_dict(env: Any, *, int_type: Any = None, float_type: Any = None) -> dict[str, Any]:
    """The fields `obs`, `next_obs`, `act`, `rew` and `done` of a Gymnasium `Env` or `VectorEnv`.

    The parts of a Tuple or Dict space are numbered, as in cpprb: `obs0`, `obs1` and so on.
    Discrete values get `int_type` (int32), and rewards `float_type` (float32).
    """
    import gymnasium

    prefix = "single_" if isinstance(env, gymnasium.vector.VectorEnv) else ""
    fields = {name: {"shape": 1, "dtype": float_type or np.float32} for name in ("rew", "done")}
    for names, kind in ((("obs", "next_obs"), "observation"), (("act",), "action")):
        for suffix, space in _parts(getattr(env, f"{prefix}{kind}_space"), ""):
            dtype = (
                space.dtype.type
                if isinstance(space, gymnasium.spaces.Box)
                else int_type or np.int32
            )
            fields |= {name + suffix: {"shape": space.shape or 1, "dtype": dtype} for name in names}
    return fields


def _parts(space: Any, suffix: str) -> Iterator[tuple[str, Any]]:
    if hasattr(space, "spaces"):
        parts = space.spaces.values() if isinstance(space.spaces, Mapping) else space.spaces
        for number, part in enumerate(parts):
            yield from _parts(part, f"{suffix}{number}")
    elif space.shape is None:
        raise TypeError(f"A space needs a fixed shape to be stored, got {space}.")
    else:
        yield suffix, space
