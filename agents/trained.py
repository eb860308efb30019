"""Rebuilds a run's agent and environment from its directory, without changing anything there."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import gin

from agents.atari import create_atari_environment
from agents.config.loading import Loader
from agents.factories import create_agent
from agents.runner import open_environment
from agents.runs import layout
from agents.runs.directory import RunDirectory


@dataclasses.dataclass
class Trained:
    """An agent in evaluation mode, and the environment that it was trained in."""

    agent: Any
    environment: Any
    max_steps_per_episode: int


def load(
    run: RunDirectory, weights: list[Any], gin_bindings: Sequence[str], allow_imports: bool
) -> Trained:
    """Configures gin as the run did, and gives a new agent `weights`."""
    loader = Loader(allow_imports)
    loader.load_file(run.path / layout.CONFIG)
    for binding in gin_bindings:
        loader.load_text(binding.strip())
    loader.check_values()
    if not _bound("Runner", "create_agent_fn") and not _bound("create_agent", "agent_name"):
        raise ValueError(f"{run.path} was not set up through gin, so its agent cannot be rebuilt.")
    for buffer in "WrappedReplayBuffer", "WrappedPrioritizedReplayBuffer":  # Nothing is stored.
        gin.bind_parameter(f"{buffer}.replay_capacity", 1000)
        for owner in buffer, buffer.replace("Wrapped", "OutOfGraph"):
            gin.bind_parameter(f"{owner}.storage", "memory")
            gin.bind_parameter(f"{owner}.storage_dir", None)
    settings = {**gin.get_bindings("Runner"), **gin.get_bindings("TrainRunner")}
    settings |= gin.get_bindings("OfflineRunner") | gin.get_bindings("ApexRunner")
    environment = open_environment(settings.get("create_environment_fn", create_atari_environment))
    agent = settings.get("create_agent_fn", create_agent)(environment, summary_writer=None)
    agent.set_weights(weights)
    agent.eval_mode = True
    return Trained(agent, environment, settings.get("max_steps_per_episode", 27000))


def _bound(name: str, parameter: str) -> bool:
    return gin.get_bindings(name, resolve_references=False).get(parameter) is not None
