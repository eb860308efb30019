"""Reading Gymnasium's spaces and environments. Gymnasium is imported only when needed."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from replay.buffer.schema import Spec, dotted
from replay.core.fields import as_array
from replay.util import nest

_SMALLEST_SCREEN = 20
_USUAL_STACKS = (4, 6, 8, 9, 12, 16)  # Of grey or colour frames; 3 channels are one frame.


def specs_for(name: str, space: Any) -> Any:
    """A nest of `Spec`s, from a space of fixed size or from an example value."""
    from gymnasium import spaces

    if isinstance(space, Mapping):
        if not all(isinstance(key, str) for key in space):
            raise TypeError(f"The keys of {name} must be strings, got {list(space)}.")
        return {key: specs_for(f"{name}.{key}", part) for key, part in space.items()}
    if isinstance(space, tuple) and all(type(size) is int and size > 0 for size in space):
        raise TypeError(
            f"{name} needs a Gymnasium space or an example value, but {space} looks like a shape. "
            f"Pass np.zeros({space}, dtype), or for a tuple of integers {(0,) * len(space)}."
        )
    if isinstance(space, tuple | spaces.Tuple):
        return tuple(specs_for(f"{name}.{place}", part) for place, part in enumerate(space))
    if isinstance(space, Spec):
        return space
    if isinstance(space, spaces.Discrete):
        return Spec((), space.dtype, range(space.start, space.start + space.n))
    if not isinstance(space, spaces.Space):
        example = as_array(name, space)
        return Spec(example.shape, example.dtype)
    if space.shape is None or space.dtype is None:
        raise unsupported(name, space, "of fixed size")
    return Spec(space.shape, space.dtype)


def unsupported(name: str, space: Any, needed: str) -> TypeError:
    """The error for a space that cannot be stored, with a way to make one that can."""
    wrapper = "TransformAction" if name.startswith("action") else "TransformObservation"
    return TypeError(
        f"The space of {name} must be {needed}, but it is {space}. Map it to a Box with "
        f"gymnasium.wrappers.{wrapper}(env, function, box)."
    )


def spaces_of(env: Any) -> tuple[Any, Any, int]:
    """The observation and action spaces of one environment, and how many environments there are."""
    if hasattr(env, "single_observation_space"):
        return env.single_observation_space, env.single_action_space, env.num_envs
    # Stable-Baselines3's vector environments have the single spaces under these names.
    return env.observation_space, env.action_space, getattr(env, "num_envs", 1)


def warn_if_stacked(env: Any, observation: Any, remedy: str) -> None:
    """Warns if an environment's observations, whose `Spec`s these are, seem to be stacks."""
    for path, spec in nest.with_paths(observation):
        if _has_stacking_wrapper(env) or is_like_stacked_screens(spec):
            warnings.warn(
                f"{dotted('observation', path)} has shape {spec.shape}, and looks like a stack of "
                f"frames. Each frame would be stored several times: pass {remedy}. If it is no "
                "stack, pass stacked=False.",
                stacklevel=3,
            )
            return


def _has_stacking_wrapper(env: Any) -> bool:
    while env is not None:
        if "FrameStack" in type(env).__name__:
            return True
        inner = vars(env) if hasattr(env, "__dict__") else {}
        env = inner.get("env") or inner.get("venv") or next(iter(inner.get("envs", ())), None)
    return False


def is_like_stacked_screens(spec: Spec) -> bool:
    """Whether an array has the shape that stacked frames usually have."""
    if len(spec.shape) not in (3, 4) or np.sort(spec.shape)[-2] < _SMALLEST_SCREEN:
        return False
    if len(spec.shape) == 4:
        return min(spec.shape) > 1
    return min(spec.shape) in _USUAL_STACKS and min(spec.shape) != spec.shape[1]
