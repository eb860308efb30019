"""Rainbow: a categorical (C51) head and loss, on n-step returns and prioritized replay."""

from collections.abc import Callable
from typing import Any

import gin
import keras
import numpy as np
import tensorflow as tf

from agents import losses, networks, optimizers
from agents.dqn_agent import DQNAgent
from agents.learner import Batch, Roles
from replay.prioritized_replay_buffer import WrappedPrioritizedReplayBuffer
from replay.util import checks


@gin.configurable
class RainbowAgent(DQNAgent):
    """Learns a distribution over `num_atoms` returns from `vmin` (default -vmax) to `vmax`.

    With `final_beta`, the buffer's beta moves there in a line over `beta_period` training steps.
    `options` are `DQNAgent`'s; `double_dqn`, `dueling` and `noisy` make this the full Rainbow.
    """

    def __init__(
        self,
        num_actions: int,
        *,
        network: Callable[..., Any] = networks.RainbowNetwork,
        num_atoms: int = 51,
        vmin: float | None = None,
        vmax: float = 10.0,
        replay_scheme: str = "prioritized",
        optimizer: keras.optimizers.Optimizer | None = None,
        final_beta: float | None = None,
        beta_period: int = 1000000,
        **options: Any,
    ) -> None:
        vmin = -vmax if vmin is None else vmin
        if not vmin < vmax:
            raise ValueError(f"vmin must be below vmax, got {vmin} and {vmax}.")
        checks.at_least(2, num_atoms=num_atoms)
        checks.one_of("replay_scheme", replay_scheme, ["prioritized", "uniform"])
        checks.fraction(final_beta=final_beta)
        checks.positive(beta_period=beta_period)
        self.num_atoms = num_atoms
        self.support = np.linspace(vmin, vmax, num_atoms, dtype=np.float32)
        self.replay_scheme = replay_scheme
        optimizer = optimizers.default_adam() if optimizer is None else optimizer
        super().__init__(num_actions, network=network, optimizer=optimizer, **options)
        self._betas = (self._replay.beta, self._replay.beta if final_beta is None else final_beta)
        self._beta_period = beta_period

    def _head(self, torso: networks.Torso, states: keras.KerasTensor) -> tuple[Any, Any]:
        return states, self._action_outputs(torso, torso.encode(states), self.num_atoms)

    def _own_network(self, name: str) -> keras.Model:
        return self.network(self.num_actions, self.num_atoms, tf.constant(self.support), name=name)

    def _outputs(self, network: keras.Model, states: Any, training: bool) -> Any:
        outputs = network(states, training=training)
        return getattr(outputs, "logits", outputs)

    def _values(self, outputs: Any) -> Any:
        return keras.ops.sum(keras.ops.softmax(outputs) * self.support, axis=-1)

    def _loss(self, roles: Roles, batch: Batch) -> tf.Tensor:
        support = tf.constant(self.support)
        atoms = losses.bellman_targets(batch["reward"], batch["discount"], support[None])
        masses = tf.nn.softmax(self._next_outputs(roles, batch))
        targets = losses.project_distribution(atoms, masses, support)
        return -tf.reduce_sum(targets * tf.nn.log_softmax(self._chosen_outputs(roles, batch)), 1)

    def _build_replay_buffer(self, use_staging: bool) -> Any:
        return WrappedPrioritizedReplayBuffer(**self._replay_arguments(use_staging))

    def _store_transition(
        self,
        last_observation: np.ndarray,
        action: int,
        reward: float,
        is_terminal: bool,
        **row: Any,
    ) -> None:
        if row.get("priority") is None:
            row["priority"] = "max" if self.replay_scheme == "prioritized" else 1.0
        super()._store_transition(last_observation, action, reward, is_terminal, **row)

    def _learn(self) -> tf.Tensor:
        if self.replay_scheme == "uniform":
            return super()._learn()
        first, final = self._betas
        self._replay.beta = first + (final - first) * min(
            self.training_steps / self._beta_period, 1
        )
        batch = self._replay.sample()
        sample_losses = self._update(batch)
        self._replay.update_priorities(batch["keys"], np.sqrt(sample_losses.numpy() + 1e-10))
        return sample_losses
