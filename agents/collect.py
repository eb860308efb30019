"""Plays a trained agent through a driver, into a replay checkpoint or a record file."""

import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
from tqdm import tqdm

from agents.environments import TRUNCATED
from agents.trained import Trained
from replay import OutOfGraphReplayBuffer, drivers
from replay.core.fields import Field, convert
from replay.restore import restore_buffer


class RunEnvironment(drivers.PyEnvironment):
    """A run's environment behind the time-step protocol, with episodes as the agent knew them.

    A lost life that the agent took for an end is one here too, and the game then goes on.
    """

    def __init__(self, player: Trained, seeds: np.random.Generator) -> None:
        agent = player.agent
        self._game, self._limit = player.environment, player.max_steps_per_episode
        self._field = Field("observation", agent.observation_shape, agent.observation_dtype)
        self._num_actions, self._seeds = agent.num_actions, seeds
        self._over, self._steps, self._total = True, 0, 0.0
        self._observation: Any = None
        self.returns: list[float] = []  # Of whole games.

    def observation_spec(self) -> drivers.ArraySpec:
        return drivers.ArraySpec(self._field.shape, self._field.dtype, "observation")

    def action_spec(self) -> drivers.BoundedArraySpec:
        return drivers.BoundedArraySpec((), np.int32, 0, self._num_actions - 1, "action")

    def _reset(self) -> drivers.TimeStep:
        if self._over:
            if hasattr(self._game, "seed"):
                self._game.seed(int(self._seeds.integers(2**31)))
            self._see(self._game.reset())
            self._over, self._steps, self._total = False, 0, 0.0
        return drivers.restart(self._observation)

    def _step(self, action: Any) -> drivers.TimeStep:
        observation, reward, done, info = self._game.step(int(action))
        self._see(observation)
        self._steps, self._total = self._steps + 1, self._total + float(reward)
        self._over = getattr(self._game, "game_over", done) or self._steps >= self._limit
        if self._over:
            self.returns.append(self._total)
        if done and not (info or {}).get(TRUNCATED):
            return drivers.termination(self._observation, reward)
        build = drivers.truncation if done or self._over else drivers.transition
        return build(self._observation, reward)

    def _see(self, observation: Any) -> None:
        self._observation = convert(self._field, np.array(observation).reshape(self._field.shape))

    def close(self) -> None:
        getattr(self._game, "close", lambda: None)()


class Collection:
    """`steps` steps of an agent, with unclipped rewards. The last ends its episode as a time limit.

    The agent and its environment are closed with the `with` block.
    """

    def __init__(self, player: Trained, steps: int, seed: int, epsilon: float | None) -> None:
        seeds = np.random.default_rng(seed)
        self._agent, self._steps = player.agent, steps
        self._env = RunEnvironment(player, seeds)
        specs = self._env.time_step_spec(), self._env.action_spec()
        self._policy = drivers.AgentPolicy(
            *specs, player.agent, epsilon=epsilon, seed=int(seeds.integers(2**31))
        )
        self._episodes = drivers.NumberOfEpisodes()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._env.close()
        self._agent.close()

    def summary(self) -> str:
        """The episodes written, and the mean return of the games that were played to their end."""
        text, returns = f"{self._episodes.result():,} episodes", self._env.returns
        if returns:
            text += f"; mean return {statistics.fmean(returns):.1f} in {len(returns):,} whole games"
        return text

    def write_records(self, path: Path) -> None:
        """Writes `path` and its `.spec` file, which get their names only once they are whole."""
        partial = path.with_name(f"{path.name}.part")
        try:
            with drivers.TFRecordObserver(partial, self._policy.trajectory_spec, True) as observer:
                self._play(observer)
            os.replace(f"{partial}.spec", f"{path}.spec")
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
            Path(f"{partial}.spec").unlink(missing_ok=True)

    def write_checkpoint(self, directory: Path) -> None:
        """Writes checkpoint 0 of a buffer with the agent's settings, just large enough for all."""
        directory.mkdir(exist_ok=True)
        spare = self._agent.stack_size + self._agent.update_horizon
        # How many padding and final rows there are is known only afterwards, so the rows first go
        # into a buffer for the worst case, whose unused slots cost nothing.
        buffer = self._buffer(self._steps * (self._agent.stack_size + 1) + spare)
        self._play(drivers.ReplayObserver(buffer))
        capacity = int(buffer.add_count) + spare
        with tempfile.TemporaryDirectory(dir=directory) as scratch:
            buffer.save(scratch, 0)
            del buffer
            fitted = restore_buffer(scratch, 0, replay_capacity=capacity, storage="compressed")
        fitted.save(directory, 0)

    def _buffer(self, capacity: int) -> OutOfGraphReplayBuffer:
        agent = self._agent
        return OutOfGraphReplayBuffer(
            agent.observation_shape,
            agent.stack_size,
            capacity,
            batch_size=32,
            update_horizon=agent.update_horizon,
            gamma=agent.gamma,
            observation_dtype=agent.observation_dtype,
            storage="compressed",
        )

    def _play(self, write: Callable[[drivers.Trajectory], object]) -> None:
        taken = 0

        def observe(row: drivers.Trajectory) -> None:
            nonlocal taken
            if not row.is_boundary():
                taken += 1
                bar.update()
            cut = taken == self._steps and not row.is_boundary()
            write(row.replace(next_step_type=drivers.StepType.LAST) if cut else row)

        observers: list[Any] = [observe, self._episodes]
        driver = drivers.PyDriver(self._env, self._policy, observers, max_steps=self._steps)
        with tqdm(total=self._steps, unit=" steps", leave=False, disable=None) as bar:
            time_step, _ = driver.run(self._env.reset())
        for observer in observers:
            observer(drivers.boundary(time_step.observation, 0, (), 0, 1))
