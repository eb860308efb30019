"""A collector: the Ray actor that plays episodes with the learner's weights, and writes them."""

import contextlib
import importlib
import time
from typing import Any, NamedTuple, NoReturn

import numpy as np

from agents import console
from agents.distributed.board import Report
from agents.distributed.priorities import PrioritizingWriter
from agents.environments import open_environment
from agents.episodes import play_episode
from replay.distributed import Writer
from replay.distributed.cluster import import_ray


class Job(NamedTuple):
    """What all collectors of a run share."""

    modules: list[str]  # Those that gave the learner's gin the names in `gin_config`.
    gin_config: str
    makers: bytes  # The environment's and the agent's, pickled: loading them imports TensorFlow.
    max_steps_per_episode: int
    clip_rewards: bool
    pull_period: int
    block_size: int


class Collector:
    """An actor, so that the learner can end it. `run` returns only by failing."""

    def run(
        self, job: Job, number: int, epsilon: float, seed: int, writer: Writer, board: Any
    ) -> NoReturn:
        environment, agent = _build(job)
        rng = np.random.default_rng(seed)
        rows = PrioritizingWriter(writer, agent.update_horizon, agent.gamma, job.block_size)
        player, puller = Player(agent, rows, epsilon, rng), Puller(agent, board, job.pull_period)
        puller.wait_for_weights()
        while True:
            limits = int(rng.integers(2**31)), job.max_steps_per_episode, job.clip_rewards
            steps, total = play_episode(player, environment, *limits, puller.count_step)
            board.report.remote(Report(number, steps, total))


class Player:
    """Acts with a fixed epsilon, and hands each step over with the values that it acted on."""

    def __init__(
        self, agent: Any, rows: PrioritizingWriter, epsilon: float, rng: np.random.Generator
    ) -> None:
        self._agent, self._rows, self._epsilon, self._rng = agent, rows, epsilon, rng

    def begin_episode(self, observation: Any) -> int:
        return self._act(*self._agent.observe(observation, first=True))

    def step(self, reward: float, observation: Any) -> int:
        self._rows.add(*self._last, reward, False)
        return self._act(*self._agent.observe(observation))

    def end_episode(
        self, reward: float, terminal: bool = True, final_observation: Any = None
    ) -> None:
        self._rows.add(*self._last, reward, terminal)
        if not terminal:
            self._rows.end_episode(*self._agent.observe(final_observation))

    def _act(self, observation: np.ndarray, values: np.ndarray) -> int:
        explores = self._rng.random() < self._epsilon
        action = int(self._rng.integers(len(values)) if explores else values.argmax())
        self._last = observation, values, action
        return action


class Puller:
    """Fetches the learner's weights every `period` steps, if there are newer ones."""

    def __init__(self, agent: Any, board: Any, period: int) -> None:
        self._agent, self._board, self._period = agent, board, period
        self._steps, self._version = 0, -1

    def wait_for_weights(self) -> None:
        while self._pull() < 0:
            time.sleep(0.05)

    def count_step(self) -> None:
        self._steps += 1
        if self._steps % self._period == 0:
            self._pull()

    def _pull(self) -> int:
        ray = import_ray()
        with contextlib.suppress(ray.exceptions.RayError):  # The old weights will do for now.
            weights = ray.get(self._board.newest.remote())
            if weights is not None and weights.version != self._version:
                self._agent.set_weights(ray.get(weights.reference))
                self._version = weights.version
        return self._version


def _build(job: Job) -> tuple[Any, Any]:
    """The environment and the agent, on one thread of the CPU."""
    console.load_tensorflow()
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    from agents.config.loading import Loader  # It imports TensorFlow.

    for module in job.modules:
        importlib.import_module(module)
    Loader().load_text(job.gin_config)
    create_environment_fn, create_agent_fn = import_ray().cloudpickle.loads(job.makers)
    environment = open_environment(create_environment_fn)
    return environment, create_agent_fn(environment, summary_writer=None)
