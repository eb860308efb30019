"""The score of a policy in an environment."""

import collections
import statistics
from typing import Any

import numpy as np

from replay.core.randomness import make_generator
from replay.offline.arrays import is_image
from replay.offline.scorers import Episodes, Scorer, view_for
from replay.util.checks import fraction, whole_number


def evaluate_on_environment(
    env: Any,
    n_trials: int = 10,
    epsilon: float = 0.0,
    render: bool = False,
    *,
    seed: int | None = None,
) -> Scorer:
    """The mean undiscounted return in an environment with Gymnasium's API, or Gym's old one.

    `seed` decides the random actions and, in Gymnasium, the episodes.
    """
    trials = whole_number("n_trials", n_trials)
    fraction(epsilon=epsilon)

    def environment(algo: Any, _: Episodes) -> float:
        generator = make_generator(seed)
        if seed is not None:
            env.action_space.seed(seed)
        starts = ({} if seed is None else {"seed": seed + trial} for trial in range(trials))
        return statistics.fmean(_play(env, algo, at, epsilon, render, generator) for at in starts)

    return Scorer(environment)


def _play(
    env: Any, algo: Any, start: dict[str, int], epsilon: float, render: bool, generator: Any
) -> float:
    first = env.reset(**start)
    with_info = isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)
    frame = np.array(first[0] if with_info else first)
    view = view_for(algo)
    total = 0.0
    count = view.frames(frame.shape)
    padding = frame if view.padding == "repeat" else np.zeros_like(frame)
    frames = collections.deque([padding] * count, count)
    join: Any = np.concatenate if is_image(frame.shape) else np.stack
    while True:
        frames.append(frame)
        if generator.random() < epsilon:
            action = env.action_space.sample()
        else:
            action = algo.predict((join(frames) if count > 1 else frame)[None])[0]
        observation, reward, *ends, _ = env.step(action)
        frame = np.array(observation)
        total += np.asarray(reward).item()
        if render:
            env.render()
        if any(ends):
            return total
