"""What Gymnasium's vector environments, and those of ALE and EnvPool, say about their lanes."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode


def autoreset_mode(env: Any) -> AutoresetMode:
    """When a lane whose episode has ended is reset."""
    # Several vector environments can share one metadata dict, so their own word comes first.
    own = getattr(env.unwrapped, "autoreset_mode", None)
    return AutoresetMode(own or env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


def lanes_of(info: dict[str, Any], num_envs: int) -> np.ndarray:
    """The lanes that a result is for. An asynchronous environment answers for only some."""
    # With a mask beside it, the key is one that the single environments reported themselves.
    if "env_id" in info and "_env_id" not in info:
        return np.array(info["env_id"], np.int64)
    return np.arange(num_envs)


def episode_starts(info: dict[str, Any]) -> np.ndarray | None:
    """The frame at which each lane of ALE's vector environment was last reset; None for others.

    With `life_loss_info=True` it reports a terminal and plays on, which only this gives away.
    """
    if "env_id" not in info or "episode_frame_number" not in info:
        return None
    return np.asarray(info["frame_number"]) - np.asarray(info["episode_frame_number"])
