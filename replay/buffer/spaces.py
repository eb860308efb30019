"""The shapes and dtypes that a Gymnasium environment's spaces call for."""

from typing import Any, Self

from replay.util import nest


class FromEnv:
    """Gives a buffer class its constructor for environments."""

    @classmethod
    def from_env(cls, env: Any, **options: Any) -> Self:
        """A buffer for the spaces of a Gymnasium `Env`, or of a `VectorEnv` with a stream each.

        `options` are the constructor's. `stack_size` defaults to 1.
        """
        return cls(**({"stack_size": 1} | settings_for(env) | options))


def settings_for(env: Any) -> dict[str, Any]:
    """Constructor arguments for a buffer that stores this `Env` or `VectorEnv`."""
    import gymnasium

    vector = isinstance(env, gymnasium.vector.VectorEnv)
    observations = env.single_observation_space if vector else env.observation_space
    actions = env.single_action_space if vector else env.action_space
    leaves = [
        (path, _array_space("observation", space)) for path, space in nest.paths(observations)
    ]
    settings = {
        "observation_shape": nest.from_paths((path, space.shape) for path, space in leaves),
        "observation_dtype": nest.from_paths((path, space.dtype) for path, space in leaves),
        "action_shape": _array_space("action", actions).shape,
        "action_dtype": actions.dtype,
        "num_streams": env.num_envs if vector else 1,
    }
    if isinstance(actions, gymnasium.spaces.Discrete) and actions.start == 0:
        settings["num_actions"] = int(actions.n)
    return settings


def _array_space(what: str, space: Any) -> Any:
    if space.shape is None or space.dtype is None:
        allowed = "arrays or dicts of arrays" if what == "observation" else "arrays"
        raise TypeError(
            f"{what.capitalize()}s must be {allowed}, but this {what} space is {space}. "
            "Flatten it with a Gymnasium wrapper first."
        )
    return space
