"""Checking constructor arguments, and passing them from one class to the next."""

import inspect
import math
import numbers
from typing import Any

from replay.util.checks import whole_number

SET_BY_THE_AGENT = ["observation_shape", "stack_size", "update_horizon", "gamma"]
_ALWAYS_PASSED = frozenset(
    {
        *SET_BY_THE_AGENT,
        *("replay_capacity", "batch_size", "max_sample_attempts", "extra_storage_types"),
        *("observation_dtype", "terminal_dtype", "action_shape", "action_dtype"),
        *("reward_shape", "reward_dtype"),
    }
)


def check_window(update_horizon: int, gamma: float) -> None:
    if whole_number("update_horizon", update_horizon, -math.inf) < 1:
        raise ValueError("Update horizon must be positive.")
    if not isinstance(gamma, numbers.Real) or not 0 <= float(gamma) <= 1:
        raise ValueError("Discount factor (gamma) must be in [0, 1].")


def passed_on(cls: type, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments among `given` that `cls` takes.

    Options that are at their default are left out, so that a gin binding on `cls`, such as
    `OutOfGraphReplayBuffer.checkpoint_duration`, reaches through subclasses and wrappers.
    """
    parameters = inspect.signature(cls).parameters
    return {
        name: given[name]
        for name, parameter in parameters.items()
        if name in given and (name in _ALWAYS_PASSED or given[name] != parameter.default)
    }


def memory_for_wrapper(cls: Any, given: dict[str, Any]) -> Any:
    """The buffer that a wrapper with these arguments wraps."""
    horizon, capacity = given["update_horizon"], given["replay_capacity"]
    if whole_number("replay_capacity", capacity, 0) <= whole_number(
        "update_horizon", horizon, -math.inf
    ):
        raise ValueError(
            f"Update horizon ({horizon}) should be significantly smaller than replay capacity "
            f"({capacity})."
        )
    check_window(horizon, given["gamma"])
    if given["wrapped_memory"] is not None:
        return given["wrapped_memory"]
    return cls(**passed_on(cls, given))
