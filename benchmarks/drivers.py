"""Filling a buffer from CartPole: a driver against a hand-written Gymnasium loop."""

import itertools
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from benchmarks.harness import race, ratio, table
from replay import OutOfGraphReplayBuffer, drivers

STEPS = 1000


class Scripted(drivers.PyPolicy):
    """Takes actions that were drawn beforehand, so that the loop's own cost is all that shows."""

    def __init__(self, env: drivers.PyEnvironment) -> None:
        super().__init__(env.time_step_spec(), env.action_spec())
        self._choose = scripted_actions()

    def _action(self, time_step: drivers.TimeStep, policy_state: Any) -> drivers.PolicyStep:
        return drivers.PolicyStep(self._choose())


def scripted_actions() -> Callable[[], Any]:
    return itertools.cycle(np.random.default_rng(0).integers(2, size=10_007).tolist()).__next__


def random_actions() -> Callable[[], Any]:
    generator = np.random.default_rng(0)
    return lambda: generator.integers(2)


def random_policy(env: drivers.PyEnvironment) -> drivers.PyPolicy:
    return drivers.RandomPyPolicy(env.time_step_spec(), env.action_spec(), seed=0)


def cartpole() -> tuple[gymnasium.Env, OutOfGraphReplayBuffer]:
    env = gymnasium.make("CartPole-v1")
    return env, OutOfGraphReplayBuffer.from_env(env, replay_capacity=100_000, batch_size=32)


def by_hand(choose: Callable[[], Any]) -> Callable[[], None]:
    env, buffer = cartpole()

    def run() -> None:
        observation, _ = env.reset()
        for _ in range(STEPS):
            action = choose()
            following, reward, terminated, truncated, _ = env.step(action)
            buffer.add(observation, action, reward, terminated)
            observation = following
            if terminated or truncated:
                buffer.end_episode(observation)
                observation, _ = env.reset()
        buffer.end_episode(observation)

    return run


def by_driver(make_policy: Callable[[Any], drivers.PyPolicy]) -> Callable[[], None]:
    gym, buffer = cartpole()
    env, observer = drivers.GymnasiumEnvironment(gym), drivers.ReplayObserver(buffer)
    driver = drivers.PyDriver(env, make_policy(env), [observer], max_steps=STEPS)
    return lambda: observer.end_episodes(driver.run(env.reset())[0])


def main() -> None:
    rows = []
    for name, actions, policy in [
        ("random", random_actions(), random_policy),
        ("drawn beforehand", scripted_actions(), Scripted),
    ]:
        times = race({"hand": by_hand(actions), "driver": by_driver(policy)}, rounds=31)
        rows.append([name, times["hand"], times["driver"], ratio(times["driver"], times["hand"])])
    header = ["actions", "hand-written loop", "PyDriver", "ratio"]
    table(f"{STEPS:,} CartPole steps into a buffer", header, rows)


if __name__ == "__main__":
    main()
