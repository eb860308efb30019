"""Plays a trained agent through a driver, into a replay checkpoint or a record file."""

import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
from tqdm import tqdm

from agents.episodes import Game
from agents.trained import Trained
from replay import OutOfGraphReplayBuffer, drivers
from replay.core.fields import Field, convert
from replay.restore import restore_buffer
from replay.util import atomic, checks


class RunEnvironment(drivers.PyEnvironment):
    """A run's environment behind the time-step protocol, with episodes as the agent knew them.

    A lost life that the agent took for an end is one here too, and the game then goes on.
    """

    def __init__(self, player: Trained, seeds: np.random.Generator) -> None:
        agent = player.agent
        self._environment = player.environment
        self._limit = player.max_steps_per_episode
        self._field = Field("observation", agent.observation_shape, agent.observation_dtype)
        self._num_actions = agent.num_actions
        self._seeds = seeds
        self._game: Game | None = None
        self._observation: Any = None
        self.returns: list[float] = []  # Of whole games.

    def observation_spec(self) -> drivers.ArraySpec:
        return drivers.ArraySpec(self._field.shape, self._field.dtype, "observation")

    def action_spec(self) -> drivers.BoundedArraySpec:
        return drivers.BoundedArraySpec((), np.int32, 0, self._num_actions - 1, "action")

    def _reset(self) -> drivers.TimeStep:
        if self._game is None or self._game.over:
            self._game = Game(self._environment, int(self._seeds.integers(2**31)), self._limit)
            self._see(self._game.first_observation)
            checks.finite("The observation", self._observation)
        return drivers.restart(self._observation)

    def _step(self, action: Any) -> drivers.TimeStep:
        assert self._game is not None
        step = self._game.step(int(action))
        self._see(step.observation)
        if self._game.over:
            self.returns.append(self._game.total)
        if step.terminal:
            return drivers.termination(self._observation, step.reward)
        checks.finite("The observation", self._observation)
        build = drivers.truncation if step.ended else drivers.transition
        return build(self._observation, step.reward)

    def _see(self, observation: Any) -> None:
        self._observation = convert(self._field, np.array(observation).reshape(self._field.shape))

    def close(self) -> None:
        getattr(self._environment, "close", lambda: None)()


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
        with (
            atomic.replacing(path) as new,
            drivers.TFRecordObserver(new, self._policy.trajectory_spec, True) as observer,
        ):
            self._play(observer)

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
            # The run's gin bindings are meant for the agent's buffer, not for this one.
            num_streams=1,
            channels_first=False,
            use_contiguous_trajectories=False,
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
