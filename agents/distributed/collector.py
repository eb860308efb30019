"""A collector: the Ray actor that plays episodes with the learner's weights, and writes them."""

import contextlib
import importlib
import itertools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from agents import console
from agents.distributed.board import Report
from agents.environments.vector import open_environments
from agents.playing.loop import Loop, as_player, seed_drawer
from replay.distributed.cluster import import_ray


class CollectorSetup(NamedTuple):
    """What all collectors of a run share."""

    modules: list[str]  # Those that gave the learner's gin the names in `gin_config`.
    gin_config: str
    makers: bytes  # The environment's and the agent's, pickled: loading them imports TensorFlow.
    max_steps_per_episode: int | None
    clip_rewards: bool
    pull_period: int
    block_size: int
    num_envs: int
    info_keys: Sequence[str]


class Collector:
    """An actor, so that the learner can end it. `run` returns only by failing."""

    def run(
        self,
        setup: CollectorSetup,
        number: int,
        epsilon: float,
        seed: int,
        writer: Any,
        board: Any,
    ) -> None:
        environments, agent = _build(setup)
        draw_seed = seed_drawer(seed)
        agent.collect_into(writer.sink, epsilon, draw_seed())
        player = as_player(agent, setup.num_envs)
        loop = Loop(
            player, environments, draw_seed, setup.clip_rewards, setup.max_steps_per_episode
        )
        while (version := pull(board, agent)) is None:
            time.sleep(0.05)
        for pull_at in itertools.count(setup.pull_period, setup.pull_period):
            while loop.steps < pull_at:
                for game in loop.step():
                    info = {k: v for k, v in game.last.info.items() if k in setup.info_keys}
                    board.report.remote(Report(number, game.length, game.total, info))
            version = pull(board, agent, version)


def pull(board: Any, agent: Any, version: int | None = None) -> int | None:
    """Gives the agent the learner's weights, unless it has that version. Returns the one it has."""
    ray = import_ray()
    with contextlib.suppress(ray.exceptions.RayError):  # The old weights will do for now.
        weights = ray.get(board.newest.remote())
        if weights is not None and weights.version != version:
            agent.set_weights(ray.get(weights.reference))
            agent.training_steps = weights.version
            return weights.version
    return version


def _build(setup: CollectorSetup) -> tuple[Any, Any]:
    """The environments and the agent, on one thread of the CPU."""
    console.load_tensorflow()
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    from agents.config.loading import Loader  # It imports TensorFlow.

    for module in setup.modules:
        importlib.import_module(module)
    Loader().load_text(setup.gin_config)
    create_environment_fn, create_agent_fn = import_ray().cloudpickle.loads(setup.makers)
    limit = setup.max_steps_per_episode
    streams = range(setup.num_envs)
    environments = open_environments(create_environment_fn, limit, contextlib.ExitStack(), streams)
    return environments, create_agent_fn(environments.example, summary_writer=None)
