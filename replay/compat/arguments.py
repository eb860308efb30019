"""Checking the constructor arguments of Dopamine's classes, and passing them on."""

import functools
import inspect
import math
import numbers
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from replay.buffer import spaces
from replay.buffer.hindsight import Hindsight
from replay.buffer.mix import Mix
from replay.buffer.replay_buffer import ReplayBuffer
from replay.buffer.requests import Request
from replay.buffer.schema import ReplayElement, Spec
from replay.core.fields import make_field
from replay.util import nest
from replay.util.checks import one_of, optional_whole_number, plain, whole_number

SET_BY_THE_AGENT = ["observation_shape", "stack_size", "update_horizon", "gamma"]
# Dopamine passed these on, given or not, so a gin binding on the inner class never reached them.
_ALWAYS_PASSED = frozenset(
    {
        *SET_BY_THE_AGENT,
        *("replay_capacity", "batch_size", "max_sample_attempts", "extra_storage_types"),
        *("observation_dtype", "terminal_dtype", "action_shape", "action_dtype"),
        *("reward_shape", "reward_dtype"),
    }
)

# Agents give these to every wrapper, or they can be spelled in several ways.
_NOT_COMPARED = frozenset(
    {"seed", "checkpoint_duration", "keep_every", "extra_storage_types"}
    | {name for name in _ALWAYS_PASSED if name.endswith("_dtype")}
)
# The least value of each whole number. Those of the second group may be None.
_WHOLE = {"replay_capacity": 0, "batch_size": 1, "update_horizon": 1, "max_sample_attempts": 0}
_WHOLE_OR_NONE = {"checkpoint_duration": 1, "keep_every": 1, "num_actions": 1, "seed": 0}

Constructor = TypeVar("Constructor", bound=Callable[..., None])


def notes_given_names(constructor: Constructor) -> Constructor:
    """Has a constructor keep, as `_given_names`, the arguments that a caller or gin gave it."""
    signature = inspect.signature(constructor)

    @functools.wraps(constructor)
    def noting(self: Any, *args: Any, **keywords: Any) -> None:
        self._given_names = {*list(signature.parameters)[1 : 1 + len(args)], *keywords}
        constructor(self, *args, **keywords)

    noting.__signature__ = signature  # type: ignore[attr-defined]  # gin does not unwrap.
    return noting  # type: ignore[return-value]


def passed_on(cls: type, values: dict[str, Any]) -> dict[str, Any]:
    """The arguments for `cls`, from the `locals()` of a constructor that notes its given names.

    Options that nobody gave are left out, so that a gin binding on `cls`, such as
    `OutOfGraphReplayBuffer.checkpoint_duration`, reaches through subclasses and wrappers.
    """
    wanted = _ALWAYS_PASSED | values["self"]._given_names
    return {name: values[name] for name in inspect.signature(cls).parameters if name in wanted}


def with_defaults(cls: type, given: dict[str, Any]) -> dict[str, Any]:
    """Every argument of `cls`: those given, and the defaults of the others."""
    bound = inspect.signature(cls).bind(**given)
    bound.apply_defaults()
    return dict(bound.arguments)


def checked(given: dict[str, Any]) -> dict[str, Any]:
    """A buffer's arguments, with whole numbers as ints and extras as `ReplayElement`s."""
    check_window(given["update_horizon"], given["gamma"])
    result = {name: value for name, value in given.items() if name not in ("self", "__class__")}
    for name, least in _WHOLE.items():
        result[name] = whole_number(name, given[name], least)
    for name, least in _WHOLE_OR_NONE.items():
        result[name] = optional_whole_number(name, given[name], least)
    result["compression_level"] = whole_number(
        "compression_level", given["compression_level"], 0, 9
    )
    result["extra_storage_types"] = [ReplayElement(*e) for e in given["extra_storage_types"] or ()]
    defaults = dict(given.get("sample_defaults") or {})
    for name in defaults:
        one_of("A name in sample_defaults", name, ("newest", "replace"))
    request = Request("sample", (1,), tuple(defaults.items()))
    result["sample_defaults"] = dict(request.checked(None).options) or None
    result["channels_first"] = bool(given["channels_first"])
    action = make_field("action", given["action_shape"], given["action_dtype"])
    if result["num_actions"] and action.dtype.kind not in "iu":
        warnings.warn(f"num_actions has no effect on actions of {action.dtype}.", stacklevel=2)
        result["num_actions"] = None
    if given["use_contiguous_trajectories"] and (given["stacked"] or given["padding"] != "zero"):
        raise ValueError("use_contiguous_trajectories works only with single frames and zeros.")
    return result


def storage_signature(argument: Callable[[str], Any]) -> list[ReplayElement]:
    """What each row holds, for a buffer whose arguments this function gives by name."""
    values = ("observation", "action", "reward")
    return [
        *(ReplayElement(v, argument(f"{v}_shape"), argument(f"{v}_dtype")) for v in values),
        ReplayElement("terminal", (), argument("terminal_dtype")),
        *argument("extra_storage_types"),
    ]


def check_window(update_horizon: int, gamma: float) -> None:
    """Raises Dopamine's errors."""
    if whole_number("update_horizon", update_horizon, -math.inf) < 1:
        raise ValueError("Update horizon must be positive.")
    if not isinstance(plain(gamma), numbers.Real) or not 0 <= plain(gamma) <= 1:
        raise ValueError("Discount factor (gamma) must be in [0, 1].")


def memory_for_wrapper(cls: Any, values: dict[str, Any]) -> Any:
    """The buffer that a wrapper wraps, from the `locals()` of its constructor."""
    horizon = whole_number("update_horizon", values["update_horizon"], -math.inf)
    capacity = whole_number("replay_capacity", values["replay_capacity"], 0)
    if capacity <= horizon:
        raise ValueError(
            f"Update horizon ({horizon}) should be significantly smaller than replay capacity "
            f"({capacity})."
        )
    check_window(horizon, values["gamma"])
    if values["wrapped_memory"] is not None:
        _warn_of_unused(cls, values, values["wrapped_memory"])
        return values["wrapped_memory"]
    if values["observation_shape"] is None or values["stack_size"] is None:
        raise TypeError("A wrapper needs observation_shape and stack_size, or a wrapped_memory.")
    return cls(**passed_on(cls, values))


def _warn_of_unused(cls: type, values: dict[str, Any], memory: Any) -> None:
    """Callers repeat their memory's settings, so only those that are known to differ count."""
    while isinstance(memory, Hindsight | Mix):
        memory = memory.buffer if isinstance(memory, Hindsight) else memory.sources[0]
    defaults = {name: p.default for name, p in inspect.signature(cls).parameters.items()}
    in_force = {name: value for name, value in defaults.items() if name not in _ALWAYS_PASSED}
    in_force |= getattr(memory, "_built_with", {})
    if isinstance(memory, ReplayBuffer):
        in_force |= memory._settings() | memory._arguments | {"num_streams": memory.num_streams}
        in_force |= {"replay_capacity": memory.capacity, "stack_size": memory.stack_size}
        in_force |= {"padding": in_force["stack_padding"], "beta": getattr(memory, "beta", 0.5)}
    given = values["self"]._given_names & in_force.keys() - _NOT_COMPARED
    if unused := [name for name in sorted(given) if _differs(values[name], in_force[name])]:
        warnings.warn(
            f"{', '.join(unused)}: no effect, since wrapped_memory has its own settings.",
            stacklevel=2,
        )


def warn_if_changed(name: str, value: Any, in_force: Any) -> None:
    """Warns of an assignment to a setting that is fixed when the buffer is built."""
    if _differs(value, in_force):
        warnings.warn(
            f"Assigning {name} has no effect: the buffer goes on with {in_force!r}. Build another "
            "one, and load a checkpoint of this one into it.",
            stacklevel=3,
        )


def _differs(left: Any, right: Any) -> bool:
    return not np.array_equal(np.asarray(left, object), np.asarray(right, object))


def settings_for(env: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Constructor arguments for a buffer that stores this `Env` or `VectorEnv`."""
    observation_space, action_space, num_streams = spaces.spaces_of(env)
    observation = spaces.specs_for("observation", observation_space)
    action = spaces.specs_for("action", action_space)
    if not all(isinstance(spec, Spec) for _, spec in (*nest.paths(observation), ((), action))):
        raise TypeError(
            "Observations must be arrays or dicts of arrays, and actions arrays, but the "
            f"observation space is {observation_space} and the action space {action_space}. "
            "replay.ReplayBuffer takes any nesting."
        )
    if "stacked" not in options:
        spaces.warn_if_stacked(env, observation, "stacked=True, its stack_size and channels_first")
    settings = {
        "observation_shape": nest.map_structure(lambda spec: spec.shape, observation),
        "observation_dtype": nest.map_structure(lambda spec: spec.dtype, observation),
        "action_shape": action.shape,
        "action_dtype": action.dtype,
        "num_streams": num_streams,
        "stack_size": 1,
    }
    if action.choices and action.choices.start == 0:
        settings["num_actions"] = len(action.choices)
    return settings | options
