"""DQN: how it plays, stores its steps, learns and saves itself. Every other agent extends it."""

import contextlib
import copy
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import gin
import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from agents import losses
from agents.config import parameters, registry, settings
from agents.dopamine import compat
from agents.learning import devices, exploration, holdings, learner, networks, optimizers
from agents.learning.learner import Batch, Learner, Roles
from agents.playing.episodes import NO_INFO, Step
from agents.playing.frame_stack import OpenEpisodes
from agents.playing.observations import MASK, Observations
from agents.runs import archive, layout
from replay import checkpoint
from replay.buffer.environments import fields_for
from replay.buffer.queries import Steps
from replay.buffer.schema import ReplayElement
from replay.circular_replay_buffer import WrappedReplayBuffer
from replay.util import checks, nest, paths

# Once the agent is built, these are part of its buffer, its networks or its compiled update.
_FIXED = {
    *("gamma", "cumulative_gamma", "update_horizon", "stack_size", "action_masks", "use_staging"),
    *("network", "online_convnet", "target_convnet", "dueling", "support", "num_atoms"),
    *("optimizer", "double_dqn", "two_estimators", "jit_compile", "munchausen", "random_shift"),
}
_COUNTS = (
    *("num_actions", "stack_size", "update_period", "updates_per_step", "target_update_period"),
    *("max_tf_checkpoints_to_keep", "summary_writing_frequency", "annealing_period"),
)
# These describe the process or the moment, or are saved by name, so they are no plain attributes.
_NOT_SAVED = (
    *("eval_mode", "num_envs", "_rng", "_replay", "_has_priorities", "_in_force"),
    *("_manages_files", "_last_observation", "_rest", "_called"),
)

_log = logging.getLogger(__name__)


@gin.register
@settings.follows_the_rule
@dataclasses.dataclass(eq=False, repr=False)
class DQNAgent(settings.Configurable):
    """Deep Q-learning. Another agent overrides `_head`, `_values` and `_loss`.

    A network's outputs are [B, A, N]: N numbers for each of A actions, and here N is 1.
    Each parameter is an attribute, and docs/agents.md describes them.
    """

    num_actions: int
    observation_shape: Any = compat.NATURE_DQN_OBSERVATION_SHAPE
    observation_dtype: Any = np.uint8
    stack_size: int = compat.NATURE_DQN_STACK_SIZE
    network: Callable[..., Any] = networks.NatureNetwork
    gamma: float = 0.99
    update_horizon: int = 1
    min_replay_history: int = 20000
    update_period: int = 4
    target_update_period: int = 8000
    epsilon_fn: Callable[..., float] = exploration.linearly_decaying_epsilon
    epsilon_train: float = 0.01
    epsilon_eval: float = 0.001
    epsilon_decay_period: int = 250000
    tf_device: str = "/cpu:*"
    eval_mode: bool = False
    use_staging: bool = True
    max_tf_checkpoints_to_keep: int = 4
    optimizer: keras.Optimizer | None = None
    summary_writer: Any = None
    summary_writing_frequency: int = 500
    allow_partial_reload: bool = False
    _: dataclasses.KW_ONLY
    double_dqn: bool = False
    two_estimators: bool = False
    dueling: bool = False
    noisy: bool = False
    exploration_mode: str = "epsilon-greedy"
    entropy_fn: exploration.EntropyFn = exploration.tsallis_entropy
    entropic_index: float = 0.5
    alpha: float = 0.1
    cql_weight: float = 0.0
    action_masks: bool = False
    munchausen: bool = False
    temperature: float = 0.03
    bonus_scale: float = 0.9
    bonus_floor: float = -1.0
    target_update_rate: float = 1.0
    random_shift: int = 0
    final_gamma: float | None = None
    final_update_horizon: int | None = None
    annealing_period: int = 10000
    reset_period: int | None = None
    reset_layers: dict[Any, float] | None = None
    updates_per_step: int = 1
    jit_compile: bool = False
    seed: int | None = None

    _CIRCUMSTANCES = (
        *("num_actions", "observation_shape", "observation_dtype"),
        *("summary_writer", "summary_writing_frequency"),
    )

    def __post_init__(self) -> None:
        devices.prepare()
        compat.warn_of_dead_hooks(type(self), compat.AGENT_HOOKS)
        self._check_settings()
        self.tf_device = devices.available(self.tf_device)
        self.cumulative_gamma = self.gamma**self.update_horizon
        self.num_envs = 1
        self.training_steps = 0
        self.scalar_writer: Any = None  # Takes what a loss logs, if there is no summary_writer.
        # Is told each stream's extras, also in evaluation.
        self.on_extras: Callable[[int, dict[str, Any]], None] | None = None
        self._rng = np.random.default_rng(
            np.random.randint(2**31) if self.seed is None else self.seed
        )

        self.form = Observations(
            self.observation_shape,
            self.observation_dtype,
            self.stack_size,
            self.num_actions,
            self.action_masks,
        )
        self.observation_shape = self.form.shape
        self.observation_dtype = self.form.dtype
        if self.random_shift:
            self.form.require_images("random_shift", self.random_shift)
        self.extras = {
            name: fields_for(name, space) for name, space in self._extra_spaces().items()
        }
        self._streams = OpenEpisodes(self.form, 1)
        self._last_observation: Any = None
        self._rest: dict[str, Any] = {}  # Of the step being stored: what Dopamine's hook lacks.
        self._called: set[str] = set()  # An option is refused if an override bypasses its method.
        self._open_replay()
        self._manages_files = True
        self._write_archive: Callable[[Path, Any], None] = archive.write

        with tf.device(self.tf_device), networks.building(int(self._rng.integers(2**31))):
            self._seeds = keras.random.SeedGenerator()
            trainer = Learner(
                self._built_network,
                self._penalised_loss,
                self.optimizer or self._default_optimizer(),
                double_dqn=self.double_dqn,
                two_estimators=self.two_estimators,
                jit_compile=self.jit_compile,
                device=self.tf_device,
                generators=[self._seeds],
                attributes=vars(self),
            )
        # With two estimators, these are the first one's.
        self.online_convnet = trainer.online[0]
        self.target_convnet = trainer.target[0]
        self.optimizer = trainer.optimizers[0]
        self._learner = trainer
        self._act = [
            learner.compiled(
                functools.partial(self._estimate, noise), self.jit_compile, self.tf_device
            )
            for noise in (False, True)
        ]
        if self.reset_period:
            self._reset_shares()  # It refuses a name that no layer has.

    def close(self) -> None:
        """Stops the replay buffer's workers."""
        self._replay.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Settings.

    def _check_settings(self) -> None:
        # A number may have come as an array or a tensor.
        for field in dataclasses.fields(DQNAgent):
            if field.type in (int, float, int | None, float | None):
                vars(self)[field.name] = checks.plain(vars(self)[field.name])
        for name in _COUNTS:
            vars(self)[name] = checks.whole_number(name, vars(self)[name])
        checks.positive(alpha=self.alpha, entropic_index=self.entropic_index)
        checks.positive(epsilon_decay_period=self.epsilon_decay_period)
        checks.at_least(0, min_replay_history=self.min_replay_history, cql_weight=self.cql_weight)
        checks.fraction(epsilon_train=self.epsilon_train, epsilon_eval=self.epsilon_eval)
        checks.one_of("exploration_mode", self.exploration_mode, ["epsilon-greedy", "entropy"])
        checks.positive(target_update_rate=self.target_update_rate)
        checks.fraction(target_update_rate=self.target_update_rate, final_gamma=self.final_gamma)
        checks.optional_whole_number("final_update_horizon", self.final_update_horizon)
        checks.optional_whole_number("reset_period", self.reset_period)
        self.random_shift = checks.whole_number("random_shift", self.random_shift, 0)
        self.seed = checks.optional_whole_number("seed", self.seed, 0)
        if self.munchausen:
            checks.positive(temperature=self.temperature)
            checks.fraction(bonus_scale=self.bonus_scale)
            if not self.bonus_floor <= 0:
                raise ValueError(f"bonus_floor must not be above 0, got {self.bonus_floor!r}.")
        if self.double_dqn and self.two_estimators:
            raise ValueError("double_dqn and two_estimators are alternatives: set only one.")

    def _ignored_parameters(self) -> set[str]:
        ignored = {"entropy_fn", "entropic_index", "alpha"}
        if self.exploration_mode == "entropy":
            ignored = {"epsilon_fn", "epsilon_train", "epsilon_decay_period"}
        if not self.munchausen:
            ignored |= {"temperature", "bonus_scale", "bonus_floor"}
        if not self._anneals():
            ignored.add("annealing_period")
        if not self.reset_period:
            ignored.add("reset_layers")
        if self.summary_writer is None and not compat.overridden(self, ["_loss"]):  # Nothing logs.
            ignored.add("summary_writing_frequency")
        return ignored

    def _setting(self, name: str, argument: Any) -> Any:
        """Returns a constructor's argument, to which the rule for settings has been applied."""
        return argument

    def _constructed(self) -> None:
        super()._constructed()
        chosen = {name: registry.as_text(each.value) for (_, name), each in self._in_force.items()}
        self._attributes = holdings.PlainAttributes(vars(self), chosen, _NOT_SAVED)
        # Updates can wait for each other if nothing looks in between, as a user's hook might. That
        # pays only for a small network under XLA.
        is_plain = not (self.two_estimators or self._uses_priorities())
        is_small = networks.is_torso(self.network, networks.DenseNetwork)
        joins = parameters.is_our_own(type(self)) and is_plain and is_small and self.jit_compile
        self._training = self._learner.joining if joins else contextlib.nullcontext

    def __setattr__(self, name: str, value: Any) -> None:
        is_fixed = name in _FIXED and "_learner" in vars(self)
        if is_fixed and not np.array_equal(vars(self).get(name, value), value):
            raise AttributeError(
                f"{name} cannot change, as this agent's buffer and networks are built. Give it to "
                "the constructor, or make it a class attribute."
            )
        super().__setattr__(name, value)

    # The networks.

    def _head(self, torso: networks.Torso, states: keras.KerasTensor) -> tuple[Any, ...]:
        """Returns the inputs and outputs of the network that `torso` starts, and any `parts`."""
        return states, self._action_outputs(torso, torso.encode(states), 1)

    def _action_outputs(self, torso: networks.Torso, features: Any, atoms: int) -> Any:
        shape = (self.num_actions, atoms)
        return networks.action_outputs(torso, features, shape, self.dueling, self.noisy)

    def _create_network(self, name: str) -> keras.Model:
        if not networks.is_torso(self.network):
            if self.dueling or self.noisy:
                raise ValueError(
                    "dueling and noisy shape the head, so network must be a Torso class."
                )
            return self._own_network(name)
        return networks.with_head(
            self.network(), networks.inputs_like(self.state), self._head, name
        )

    def _own_network(self, name: str) -> keras.Model:
        """Builds a network that has its own head, as Dopamine's do."""
        return self.network(self.num_actions, name=name)

    def _built_network(self, name: str) -> keras.Model:
        """Returns a new network after one call, at which Keras makes any missing weights."""
        network = self._create_network(name)
        self._outputs(network, nest.map_leaves(tf.constant, self.state), False)
        return network

    def _default_optimizer(self) -> keras.Optimizer:
        return optimizers.RMSPropFromOne(0.00025, rho=0.95, epsilon=1e-5, centered=True)

    def _outputs(self, network: keras.Model, states: Any, training: bool) -> Any:
        outputs = network(states, training=training)
        return outputs.q_values[:, :, None] if hasattr(outputs, "q_values") else outputs

    def _values(self, outputs: Any) -> Any:
        """Reduces outputs [B, A, N] to action values [B, A], with `keras.ops`."""
        return keras.ops.mean(outputs, axis=-1)

    # The loss.

    def _loss(self, roles: Roles, batch: Batch) -> tf.Tensor:
        """Returns each sample's loss: [B]."""
        return losses.huber(self._targets(roles, batch) - self._chosen_outputs(roles, batch))[:, 0]

    def _penalised_loss(self, roles: Roles, batch: Batch) -> tf.Tensor:
        batch = self.form.unpack(batch)
        for name in "state", "next_state":
            if name in batch:
                batch[name] = self._shifted(batch[name])
        loss = self._loss(roles, batch)
        if self.munchausen and "_targets" not in self._called:
            raise ValueError("munchausen has no effect, since this _loss does not call _targets.")
        if not self.cql_weight:
            return loss
        values = self._values(self._outputs(roles.online, batch["state"], True))
        values = losses.only_legal(values, batch.get(MASK))
        return loss + self.cql_weight * losses.conservative_penalty(values, batch["action"])

    def _shifted(self, states: Any) -> Any:
        """Returns states with `random_shift` applied, as the batch's are already."""
        if not self.random_shift:
            return states
        return self.form.shifted(states, self.random_shift, self._seeds)

    def _targets(self, roles: Roles, batch: Batch) -> tf.Tensor:
        """Returns reward + discount * the next outputs, with Munchausen's bonus: [B, N]."""
        rewards = batch["reward"]
        if self.munchausen:
            self._called.add("_targets")
            values = self._values(self._outputs(roles.evaluator, batch["state"], self.noisy))
            log_policy = losses.log_policy(values, batch.get(MASK), self.temperature)
            taken = losses.take_actions(log_policy[:, :, None], batch["action"])[:, 0]
            rewards += self.bonus_scale * tf.maximum(self.temperature * taken, self.bonus_floor)
        return losses.bellman_targets(rewards, batch["discount"], self._next_outputs(roles, batch))

    def _chosen_outputs(self, roles: Roles, batch: Batch) -> tf.Tensor:
        """Returns the online outputs for the action that was taken: [B, N]."""
        outputs = self._outputs(roles.online, batch["state"], True)
        return losses.take_actions(outputs, batch["action"])

    def _next_outputs(self, roles: Roles, batch: Batch) -> tf.Tensor:
        """Returns the evaluator's outputs for the selector's best next action: [B, N]."""
        outputs = ranked = self._outputs(roles.evaluator, batch["next_state"], self.noisy)
        if roles.selector is not roles.evaluator:
            ranked = self._outputs(roles.selector, batch["next_state"], self.noisy)
        return self._of_next_action(outputs, ranked, batch)

    def _of_next_action(self, outputs: tf.Tensor, ranked: tf.Tensor, batch: Batch) -> tf.Tensor:
        """Reduces outputs [B, A, N] to those of the action that is best by `ranked`: [B, N].

        With `munchausen`, it takes their mean under the softmax policy, and adds its entropy.
        """
        values = self._values(ranked)
        mask = batch.get(f"next_{MASK}")
        if not self.munchausen:
            best = tf.argmax(losses.only_legal(values, mask), 1)
            return tf.stop_gradient(losses.take_actions(outputs, best))
        log_policy = losses.log_policy(values, mask, self.temperature)[:, :, None]
        soft = tf.exp(log_policy) * (outputs - self.temperature * log_policy)
        return tf.stop_gradient(tf.reduce_sum(soft, axis=1))

    def _torso_features(self, network: keras.Model, states: Any, training: bool = True) -> Any:
        """Returns what a network's torso makes of states: [B, F]."""
        if "parts" not in vars(network):
            raise ValueError("_torso_features needs a network that is built on a Torso class.")
        return network.parts["torso"](states, training=training and network in self._learner.online)

    def _log_scalar(self, name: str, value: Any) -> None:
        """Within `_loss`, sends the mean of `value` to TensorBoard and to `logged_scalars`."""
        self._learner.log_scalar(name, value)

    def _set_priorities(self, priorities: Any) -> None:
        """Within `_loss`, gives the batch's new priorities [B], in place of the losses' roots."""
        self._learner.set_priorities(priorities)

    @property
    def logged_scalars(self) -> dict[str, float]:
        """What the loss gave to `_log_scalar` in the last update."""
        return {name: float(value) for name, value in self._learner.scalars.items()}

    # Acting.

    @property
    def epsilon(self) -> float:
        """The present chance of a random action."""
        if self.eval_mode:
            return self.epsilon_eval
        return self.epsilon_fn(
            self.epsilon_decay_period,
            self.training_steps,
            self.min_replay_history,
            self.epsilon_train,
        )

    def act_on(
        self, states: Any, infos: Sequence[Mapping[str, Any]] = (), values: Any = None
    ) -> list[int]:
        """Returns an action for each of the states [B, *obs, K]. It explores, and stores nothing.

        Args:
            infos: What the environments gave with the newest observations. They may hold masks.
            values: The action values [B, A], in place of `values_of(states)`.
        """
        choices = self.form.choices(states, infos)
        by_entropy = self.exploration_mode == "entropy" and not self.eval_mode
        epsilon = self.epsilon
        actions = []
        for place, legal in enumerate(choices):
            if not by_entropy and self._rng.random() < epsilon:
                actions.append(int(legal[self._rng.integers(len(legal))]))
                continue
            if values is None:  # The network is called only if some action needs it.
                values = self.values_of(states)
            if by_entropy:
                entropy = self.entropy_fn, self.entropic_index, self.alpha
                policy = exploration.entropy_policy(values[place][legal], *entropy)
                actions.append(int(self._rng.choice(legal, p=policy)))
            else:
                actions.append(int(legal[values[place][legal].argmax()]))
        return actions

    def values_of(self, states: Any) -> np.ndarray:
        """Returns the values [B, A] to act on, with the layers' noise while training."""
        return self._estimates(states, self.noisy and not self.eval_mode).max(0)

    def q_values(self, states: ArrayLike) -> np.ndarray:
        """Returns the action values [B, A] of states [B, *obs, K], without noise."""
        return self._estimates(states).max(0)

    def _estimates(self, states: Any, noisy: bool = False) -> np.ndarray:
        """Returns the action values by each of the E estimators: [E, B, A]."""
        states = self.form.arrays_of(states)
        count = len(self.form.parts_of(states)[0])
        # Each batch size is compiled anew, so sizes are rounded up to a power of two.
        size = count if count == self.num_envs else 1 << (count - 1).bit_length()
        if size > count:
            states = nest.map_leaves(lambda part: np.resize(part, (size, *part.shape[1:])), states)
        return self._act[noisy](states).numpy()[:, :count]

    def _estimate(self, noisy: bool, states: Any) -> tf.Tensor:
        online = self._learner.online
        with learner.frozen_statistics(online):
            return tf.stack([self._values(self._outputs(each, states, noisy)) for each in online])

    # What the scorers of `replay.offline` ask for. There, a stack's frames follow the batch axis.

    frame_padding = "zero"
    stack_vectors = True
    reward_scaler = None

    @property
    def n_frames(self) -> int:
        return self.stack_size

    def predict(self, x: ArrayLike) -> np.ndarray:
        """Returns the greedy actions [B] for observations [B, K, *obs], or [B, *obs] if K is 1."""
        states, legal = self.form.from_scorer(x)
        return np.where(legal, self.q_values(states), -np.inf).argmax(axis=1)

    def predict_value(self, x: ArrayLike, action: Any = None, with_std: bool = False) -> Any:
        """Returns the values [B] of `action`, or of the greedy actions.

        `with_std` adds the spread between the estimators, which is zero if there is only one.
        """
        estimates = self._estimates(self.form.from_scorer(x)[0])
        _, count, actions = estimates.shape
        chosen = self.predict(x) if action is None else np.reshape(action, -1)
        if len(chosen) != count or not np.isin(chosen, range(actions)).all():
            raise ValueError(f"action must be {count} numbers in [0, {actions}).")
        values = estimates[:, np.arange(count), chosen.astype(int)]  # [E, B]
        return (values.max(0), values.std(0)) if with_std else values.max(0)

    # Playing one environment.

    def begin_episode(self, observation: ArrayLike, info: Mapping[str, Any] | None = None) -> int:
        """Starts an episode at `observation`, and returns its first action."""
        return self.choose_actions({0: Step(observation, info=info or NO_INFO, first=True)})[0]

    def step(
        self, reward: float, observation: ArrayLike, info: Mapping[str, Any] | None = None
    ) -> int:
        """Takes what the last action brought, and returns the next action."""
        return self.choose_actions({0: Step(observation, checks.plain(reward), info or NO_INFO)})[0]

    def end_episode(
        self,
        reward: float,
        terminal: bool = True,
        final_observation: ArrayLike | None = None,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        """Ends the episode. At a time limit, pass `terminal=False` and the last observation.

        Without that observation there is nothing to bootstrap from, and the last step is not
        learned from.
        """
        last = Step(
            final_observation, checks.plain(reward), info or NO_INFO, terminal=bool(terminal)
        )
        self.close_episode(0, last)

    # Playing any number of environments. Each is a stream of the buffer.

    def set_num_envs(self, count: int, spare: int = 0) -> None:
        """Prepares a new agent to play `count` environments, and `spare` more in evaluation."""
        if count != self.num_envs or spare:
            compat.require_hooks_for_streams(self)
            self.num_envs = count
            self._streams = OpenEpisodes(self.form, count + spare)
        if self._replay is None:
            return
        if self._sink.num_streams == 1 < count:
            self._replay.close()
            self._open_replay()
        if self._sink.num_streams != count:
            raise ValueError(
                f"num_envs is {count}, but the buffer has num_streams={self._sink.num_streams}. "
                "Set Runner.num_envs, and give a buffer of your own as many streams."
            )

    def choose_actions(self, steps: Mapping[int, Step]) -> list[int]:
        """Stores the newest step of some streams, trains if due, and returns an action for each."""
        for stream, step in steps.items():
            self._follow_step(stream, step)
        if not self.eval_mode:
            with self._training():
                for _ in steps:
                    self._train_step()
        streams = list(steps)
        actions = [self._select_action()] if streams == [0] else self._select_actions(streams)
        for stream, action in zip(streams, actions, strict=True):
            self._streams.actions[stream] = action
        return actions

    def close_episode(self, stream: int, step: Step) -> None:
        """Takes the step that ends a stream's episode."""
        self._follow_step(stream, step._replace(ended=True))

    @property
    def state(self) -> Any:
        """The states that the agent acts on, one for each environment: [N, *obs, K]."""
        return self._streams.frames.states

    @state.setter
    def state(self, states: Any) -> None:
        self._streams.frames.states = states

    # Dopamine's attributes.
    action = compat.of_the_first_stream(lambda self: self._streams.actions)
    _observation = compat.of_the_first_stream(lambda self: self._streams.observations)

    def as_observation(self, observation: Any) -> Any:
        """Returns a checked copy of what an environment has shown."""
        observation = self.form.copy_of(observation)  # The buffer checks the cast.
        _require_finite("The observation", observation)
        return observation

    def _select_action(self) -> int:
        return self._select_actions([0])[0]

    def _select_actions(self, streams: list[int]) -> list[int]:
        """Returns an action for each of these streams, whose `state` is up to date."""
        infos = [self._streams.infos[stream] for stream in streams]
        return self.act_on(self._streams.frames.of(streams), infos)

    def _follow_step(self, stream: int, step: Step) -> None:
        """Moves a stream on to its newest observation, and stores the step that led there."""
        if step.first:
            self._observe(stream, step)
            return
        checks.finite("The reward", step.reward)
        extras = self._extras_of(stream, step)
        before = self._streams.as_stored(stream)
        after = self._final_observation(step) if step.ended else self._observe(stream, step)
        if self.eval_mode:
            return
        truncated = step.ended and not step.terminal and compat.knows_time_limits(self._replay)
        is_lost = after is None
        self._rest = {
            "next_observation": before if is_lost else after,
            "truncated": truncated,
            "autoreset": is_lost,  # A sink then ignores the next observation.
            **extras,
        }
        action = self._streams.actions[stream]
        keyword = compat.stream_keyword(stream)
        self._store_transition(before, action, step.reward, step.ended and not truncated, **keyword)
        if self._rest and truncated:  # An override has added the step by itself, as in Dopamine.
            self._replay.end_episode(after, stream)

    def _observe(self, stream: int, step: Step) -> Any:
        """Takes an observation that an action will answer, and returns its stored form."""
        info = step.info
        if self.action_masks:  # The mask is copied: an environment may reuse its array.
            info = {**info, MASK: self.form.legal_actions(step.observation, info)}
        keyword = compat.stream_keyword(stream)
        if step.first:
            self._reset_state(**keyword)
        self._last_observation = self._streams.observations[stream]
        self._record_observation(step.observation, **keyword)
        self._streams.infos[stream] = info
        return self._streams.as_stored(stream)

    def _final_observation(self, step: Step) -> Any:
        if step.observation is None:
            return None
        if step.terminal:  # Its value is multiplied by 0, so it needs no mask, but must be finite.
            finite = functools.partial(np.nan_to_num, posinf=0, neginf=0)
            observation = nest.map_leaves(finite, self.form.copy_of(step.observation))
            return self.form.as_stored(observation, {MASK: np.zeros(self.num_actions)})
        return self.form.as_stored(self.as_observation(step.observation), step.info)

    def _reset_state(self, stream: int = 0) -> None:
        # New arrays, since a caller may have kept the last episode's state.
        self.state = nest.map_leaves(np.copy, self.state)
        self._streams.frames.clear(stream)

    def _record_observation(self, observation: ArrayLike, stream: int = 0) -> None:
        self._streams.observations[stream] = self.as_observation(observation)
        self._streams.frames.push(stream, self._streams.observations[stream])

    # The buffer.

    @property
    def replay(self) -> Any:
        """The agent's buffer."""
        return self._replay

    @property
    def _sink(self) -> Any:
        return compat.sink_of(self._replay)

    def _open_replay(self) -> None:
        """Builds the buffer, and refuses one whose batches do not follow the agent's settings."""
        self._replay = replay = self._build_replay_buffer(self.use_staging)
        self._has_priorities = compat.has_priorities(replay)
        if compat.is_foreign(replay):
            return
        batch = nest.map_structure(lambda field: field.zeros(), replay.spec(Steps(1)))
        states = self.form.unpack(batch)["state"]
        for name, theirs, ours in (
            ("gamma", replay.gamma, self.gamma),
            ("update_horizon", replay.update_horizon, self.update_horizon),
            ("shape of a state", _shapes(states), _shapes(self.state)),
        ):
            if theirs != ours:
                replay.close()
                raise ValueError(f"The buffer's {name} is {theirs}, but the agent's is {ours}.")

    def _build_replay_buffer(self, use_staging: bool) -> Any:
        return WrappedReplayBuffer(**self._replay_arguments(use_staging))

    def _replay_arguments(self, use_staging: bool) -> dict[str, Any]:
        arguments = {
            **self.form.buffer_settings(),
            "update_horizon": self.update_horizon,
            "gamma": self.gamma,
            "use_staging": use_staging,
            "channels_first": False,
            "device": self.tf_device,
            "seed": int(self._rng.integers(2**31)),
            # The buffer's files are deleted together with the weights that they belong to.
            "checkpoint_duration": None,
            "keep_every": None,
        }
        # Where the agent needs neither of these, gin may bind them.
        if self.num_envs > 1:
            arguments["num_streams"] = self.num_envs
        if self.extras:
            arguments["extra_storage_types"] = [
                ReplayElement(name, field.shape, field.dtype) for name, field in self.extras.items()
            ]
        return arguments

    @property
    def draws_plain_batches(self) -> bool:
        """Whether each update takes what a buffer's `sample()` gives, without any arguments."""
        return type(self)._sample_batch is DQNAgent._sample_batch and not self._anneals()

    def _store_transition(
        self,
        last_observation: Any,
        action: int,
        reward: float,
        is_terminal: bool,
        priority: Any = None,
        stream: int = 0,
    ) -> None:
        """Adds one step to the buffer. What Dopamine's arguments do not say of it is in `_rest`."""
        rest = self._rest or {"next_observation": self._observation, "truncated": False}
        self._rest = {}
        step = last_observation, action, reward
        self._sink.add(*step, terminated=is_terminal, stream=stream, priority=priority, **rest)

    def _extra_spaces(self) -> Mapping[str, Any]:
        """Returns a Gymnasium space, or an example, for each further value that a step stores."""
        return {}

    def _extra_values(self, state: Any, action: int, result: Step) -> Mapping[str, Any]:
        """Returns the extras for the step from `state`, [*obs, K], that brought `result`."""
        return {}

    def _extras_of(self, stream: int, result: Step) -> Mapping[str, Any]:
        if not self.extras or (self.eval_mode and not self.on_extras):
            return {}
        state = nest.map_leaves(lambda states: states[stream].copy(), self.state)
        action = self._streams.actions[stream]
        values = dict(self._extra_values(state, action, result._replace(stream=stream)))
        if values.keys() != self.extras.keys():
            raise ValueError(
                f"_extra_values must return {list(self.extras)}, as _extra_spaces says, got "
                f"{list(values)}."
            )
        if self.on_extras:
            self.on_extras(stream, values)
        return values

    # Training.

    def learn_from(self, batch: Batch) -> None:
        """Takes one training step on a batch from elsewhere, as a buffer's `sample` gives it."""
        checks.finite("The batch's reward", batch.get("reward", 0))
        if self.form.has_floats:  # Images are not fetched from the device to be looked at.
            for name in batch.keys() & {"state", "next_state"}:
                _require_finite(f"The batch's {name}", batch[name])
        self._update(batch)
        self._write_summary()
        self._sync_and_reset()
        self.training_steps += 1

    def _train_step(self) -> None:
        """Counts one step of one environment, and does the training that then falls due."""
        # However short the warm-up, nothing can be sampled before some stream has a whole window.
        horizon = max(self.update_horizon, self.final_update_horizon or 0)
        window = self.num_envs * (self.stack_size + horizon)
        if self._replay.add_count > max(self.min_replay_history, window):
            if self.training_steps % self.update_period == 0:
                for _ in range(self.updates_per_step):
                    self._learn()
                self._write_summary()
            self._sync_and_reset()
        self.training_steps += 1

    def _sync_and_reset(self) -> None:
        steps = self.training_steps
        if steps % self.target_update_period == 0:
            self._sync_targets()
        if self.reset_period and steps and steps % self.reset_period == 0:
            with tf.device(self.tf_device), networks.building(int(self._rng.integers(2**31))):
                self._learner.reset(self._built_network, self._reset_shares())

    def _reset_shares(self) -> list[float]:
        return networks.reset_shares(self.online_convnet, self.reset_layers or {"head": 1})

    def _learn(self) -> tf.Tensor:
        """Updates the network on one batch, and returns each sample's loss."""
        batch = self._sample_batch(self._replay)
        if self._anneals() and "_annealed_window" not in self._called:
            raise ValueError("n and gamma cannot change: _sample_batch ignores _annealed_window.")
        if not self._uses_priorities():
            return self._update(batch)
        if len(batch["keys"].shape) != 1:
            raise ValueError(
                "With priorities, _sample_batch must give one key for each sample. For "
                "trajectories, set batch['keys'] to batch['keys'][:, burn_in]."
            )
        sample_losses = self._update(compat.with_weights(batch))
        compat.update_priorities(self._replay, batch["keys"], self._learner.priorities())
        return sample_losses

    def _uses_priorities(self) -> bool:
        return self._has_priorities

    def _sample_batch(self, replay: Any) -> Mapping[str, Any]:
        """Draws the batch for one update from the agent's buffer."""
        return replay.sample(**self._annealed_window())

    def _anneals(self) -> bool:
        return not (self.final_gamma is self.final_update_horizon is None)

    def _annealed_window(self) -> dict[str, Any]:
        """Returns the keywords of `sample` for the n and the gamma that are being annealed, if any.

        n and 1 - gamma change by a constant factor a step, from the warm-up's end or a reset on.
        """
        self._called.add("_annealed_window")
        steps = self.training_steps - self.min_replay_history
        if self.reset_period:  # A step's updates come before its reset.
            steps = min(steps, (self.training_steps - 1) % self.reset_period)
        done = min(max(steps / self.annealing_period, 0), 1)
        window = {}
        if self.final_update_horizon is not None:
            horizon = self.update_horizon ** (1 - done) * self.final_update_horizon**done
            window["update_horizon"] = round(horizon)
        if self.final_gamma is not None:
            window["gamma"] = 1 - (1 - self.gamma) ** (1 - done) * (1 - self.final_gamma) ** done
        return window

    def _update(self, batch: Batch) -> tf.Tensor:
        sample_losses = self._learner.update(batch, self._rng)
        self._after_update()
        return sample_losses

    def _after_update(self) -> None:
        """Is called after each update of the network."""

    def _sync_targets(self) -> None:
        """Moves the target towards the online network, every `target_update_period` steps."""
        self._learner.sync_targets(self.target_update_rate)

    def _write_summary(self) -> None:
        # Only the first update of each period writes.
        if self.training_steps % self.summary_writing_frequency >= self.update_period:
            return
        self._learner.catch_up()
        scalars = self._learner.scalars
        if self.summary_writer is not None:
            loss = tf.reduce_mean(self._learner.losses)
            scalars = {"Agent/Loss": loss, "Agent/Epsilon": self.epsilon, **scalars}
        if scalars and (writer := self.summary_writer or self.scalar_writer):
            with writer.as_default(step=self.training_steps):
                for name, value in scalars.items():
                    tf.summary.scalar(name, value)

    # Weights and checkpoints.

    def acting_weights(self) -> list[Any]:
        """Returns the online networks' variables, and the held ones that action values need."""
        weights = self._learner.variables()["online"]
        if not self._learner.held.exist():
            return weights
        acting = tf.function(self._estimate, autograph=False)
        with tf.device(self.tf_device):
            trace = acting.get_concrete_function(False, self.state)
        return weights + self._learner.held.among(trace.variables)

    def get_weights(self) -> list[np.ndarray]:
        """Returns the weights that the agent acts on."""
        return [weight.numpy() for weight in self.acting_weights()]

    def set_weights(self, weights: list[np.ndarray]) -> None:
        """Replaces the weights that the agent acts on, and copies them to the target."""
        learner.assign(learner.paired({"online": self.acting_weights()}, {"online": weights}))
        self._learner.sync_targets()

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.keras` model from states [B, *obs, K] to action values [B, A]."""
        states = networks.inputs_like(self.state)
        plain = [
            networks.with_stock_layers(network) if "parts" in vars(network) else network
            for network in self._learner.online
        ]
        values = [self._exported_values(network, states) for network in plain]
        best = functools.reduce(keras.ops.maximum, values)
        with paths.replacing(path) as new:
            keras.Model(states, best, name="q_values").save(new)

    def _exported_values(self, network: keras.Model, states: keras.KerasTensor) -> Any:
        return self._values(self._outputs(network, states, False))

    def bundle_and_checkpoint(
        self, checkpoint_dir: str | os.PathLike[str], iteration_number: int
    ) -> dict[str, Any] | None:
        """Saves the variables and the buffer, and returns the rest of the agent's state.

        Returns None, and saves nothing, if the directory does not exist.
        """
        directory = paths.local_path(checkpoint_dir, "checkpoint_dir")
        if not directory.is_dir():
            return None
        variables = self._learner.snapshot(self.acting_weights())
        self._write_archive(directory / layout.weights_name(iteration_number), variables)
        if self._manages_files:
            self._replay.save(os.fspath(directory), iteration_number)
            numbers = sorted(n for n in layout.weights_numbers(directory) if n <= iteration_number)
            for number in numbers[: -self.max_tf_checkpoints_to_keep]:
                checkpoint.remove(directory, number)
                (directory / layout.weights_name(number)).unlink()
        return {
            **self._streams.bundle(),
            "training_steps": self.training_steps,
            "generator": self._rng.bit_generator.state,
            "attributes": self._attributes.snapshot(),
        }

    def unbundle(
        self,
        checkpoint_dir: str | os.PathLike[str],
        iteration_number: int,
        bundle_dictionary: Mapping[str, Any] | None,
    ) -> bool:
        """Restores what `bundle_and_checkpoint` saved. Returns False if a part is missing."""
        if bundle_dictionary is None and not self.allow_partial_reload:
            return False
        directory = paths.local_path(checkpoint_dir, "checkpoint_dir")
        variables = None
        try:
            saved = archive.read(directory / layout.weights_name(iteration_number))
            with tf.device(self.tf_device):
                variables = self._learner.prepare(saved)
            if self._manages_files:
                compat.load_buffer(self._replay, directory, iteration_number)
        except FileNotFoundError as error:
            _log.warning("%s", error)
            if variables is None or not self.allow_partial_reload:
                return False
        learner.assign(variables or [])
        rest = copy.deepcopy(dict(bundle_dictionary or {}))
        self._streams.restore(rest)
        if "attributes" in rest:  # Earlier releases saved none.
            self._attributes.restore(rest.pop("attributes"))
        self._rng.bit_generator.state = rest.pop("generator", self._rng.bit_generator.state)
        for name in rest.keys() & vars(self).keys():  # A subclass may have added to the bundle.
            setattr(self, name, rest[name])
        return True

    def hand_over_files(self, write: Callable[[Path, Any], None] = archive.write) -> Any:
        """Returns the buffer. From now on the caller saves it, loads it and deletes old files.

        `write(path, variables)` gets a copy of the variables, which it may write later.
        """
        self._manages_files = False
        self._write_archive = write
        return self._replay


@gin.register
class MunchausenAgent(DQNAgent):
    """Munchausen DQN (Vieillard et al., 2020): soft targets, and the log-policy as a bonus."""

    munchausen = True


def _shapes(states: Any) -> Any:
    return nest.map_leaves(lambda part: part.shape[1:], states)


def _require_finite(name: str, values: Any) -> None:
    for path, part in nest.paths(values):
        checks.finite(".".join((name, *path)), part)
