"""Ape-X's agents, which learn by priority from the steps of collectors."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from agents.algorithms.dqn import DQNAgent
from agents.algorithms.recurrent import RecurrentAgent
from agents.config import registry
from agents.distributed.priorities import SMALLEST_PRIORITY, PrioritizingSink
from agents.learning.exploration import identity_epsilon
from agents.learning.learner import Batch, Roles
from agents.playing.episodes import Step
from replay import WrappedPrioritizedReplayBuffer
from replay.distributed import RateLimiter, ShardedReplayBuffer, remote_writer

_PATIENCE = 0.25  # Seconds after which a learner that is held back sees to its collectors.
_NOT_FOR_THE_BUFFER = ("use_staging", "device")


class DistributedAgent(DQNAgent):
    """An agent of the 'apex' schedule. Its periods count updates, not an environment's steps.

    The learner's is given a buffer by `open_replay`, and a collector's a sink by `collect_into`.
    Acting and exporting need neither, and so no Ray.
    """

    _collected: Any = None

    def open_replay(
        self, num_streams: int, address: str | None, num_shards: int | None = None
    ) -> Callable[..., Any]:
        """Builds the learner's buffer, and returns the function that makes writers for it.

        The rows are in this process, unless gin or `num_shards` asks for shards.
        """
        settings = dict(self._replay_settings)
        if not (num_shards or registry.bound(ShardedReplayBuffer)):
            self._replay = WrappedPrioritizedReplayBuffer(**settings, num_streams=num_streams)
            pace: dict[str, Any] = {"limiter": RateLimiter(), "sample_timeout": _PATIENCE}
            return functools.partial(remote_writer, self._replay.memory, **pace)
        staging = {name: settings.pop(name) for name in _NOT_FOR_THE_BUFFER}
        # Shards take the usual buffer's bindings wherever they have none of their own.
        usual = gin.get_bindings(WrappedPrioritizedReplayBuffer) | {"num_shards": num_shards or 1}
        skipped = {"staging_depth", "num_streams", *registry.bound(ShardedReplayBuffer)}
        taken = inspect.signature(ShardedReplayBuffer).parameters  # It refuses others that are set.
        usual = {n: v for n, v in usual.items() if n not in skipped and (n in taken or v)}
        settings |= {"num_writers": num_streams, "timeout": _PATIENCE, "address": address}
        memory = ShardedReplayBuffer(**usual | settings, prioritized=True)
        with warnings.catch_warnings(action="ignore"):  # That those bindings had no effect.
            self._replay = WrappedPrioritizedReplayBuffer(wrapped_memory=memory, **staging)
        return memory.writer

    def collect_into(self, sink: Any, epsilon: float, seed: int) -> None:
        """Has the agent explore with a fixed epsilon, and add its steps to `sink`."""
        self._collected = sink
        self._rng = np.random.default_rng(seed)
        self.epsilon_fn = identity_epsilon
        self.epsilon_train = epsilon

    @property
    def epsilon(self) -> float:
        """1 until the first update. An untrained network favours one action, and would bias all."""
        return super().epsilon if self.training_steps or self.eval_mode else 1.0

    def learn(self) -> bool:
        """Takes one update. False if the limiter has held it back for a while."""
        try:
            self._learn()
        except TimeoutError:
            return False
        self._write_summary()
        self._sync_and_reset()
        self.training_steps += 1
        return True

    def close(self) -> None:
        if self._replay is not None:
            super().close()

    def _build_replay_buffer(self, use_staging: bool) -> None:
        self._replay_settings = self._replay_arguments(use_staging)

    @property
    def _sink(self) -> Any:
        return self._collected

    def _train_step(self) -> None:
        if self._collected is None:
            raise ValueError("This agent learns from collectors: create_runner.schedule = 'apex'.")

    def _uses_priorities(self) -> bool:
        return True

    def _ignored_parameters(self) -> set[str]:
        exploring = {"epsilon_fn", "epsilon_train", "epsilon_decay_period", "exploration_mode"}
        entropy = {"entropy_fn", "entropic_index", "alpha"}
        pacing = {"min_replay_history", "update_period", "updates_per_step"}
        annealing = {"final_gamma", "final_update_horizon", "annealing_period"}
        return super()._ignored_parameters() | exploring | entropy | pacing | annealing


@gin.register
class ApexAgent(DistributedAgent):
    """Takes `DQNAgent`'s arguments. Priorities are `|TD error|`, and collectors give the first."""

    def collect_into(self, sink: Any, epsilon: float, seed: int) -> None:
        super().collect_into(PrioritizingSink(sink, self.gamma), epsilon, seed)

    def close_episode(self, stream: int, step: Step) -> None:
        super().close_episode(stream, step)
        if self._collected is not None:
            best = 0.0
            if not step.terminal:
                self._record_observation(step.observation, stream)
                legal = self.form.mask_of(step.observation, step.info) if self.action_masks else ...
                best = max(self.values_of(self._streams.frames.of([stream]))[0][legal], default=0)
            self._collected.release(stream, best)

    def _select_actions(self, streams: list[int]) -> list[int]:
        if self._collected is None:
            return super()._select_actions(streams)
        states = self._streams.frames.of(streams)
        infos = [self._streams.infos[stream] for stream in streams]
        values = self.values_of(states)
        actions = self.act_on(states, infos, values)
        choices = self.form.choices(states, infos)
        for stream, own, action, legal in zip(streams, values, actions, choices, strict=True):
            self._collected.release(stream, own[legal].max(), keep=self.update_horizon - 1)
            self._collected.taken[stream] = own[action]
        return actions

    def _penalised_loss(self, roles: Roles, batch: Batch) -> tf.Tensor:
        sample_losses = super()._penalised_loss(roles, batch)
        self._set_priorities(error_of_huber(sample_losses) + SMALLEST_PRIORITY)
        return sample_losses


@gin.register
class RecurrentApexAgent(DistributedAgent, RecurrentAgent):
    """Takes `RecurrentAgent`'s arguments. New steps get the largest priority so far."""


def error_of_huber(losses: tf.Tensor) -> tf.Tensor:
    """Returns |e|, given `losses.huber(e)`."""
    return tf.where(losses <= 0.5, tf.sqrt(2 * losses), losses + 0.5)
