"""The online and target networks, their optimizers, and the compiled update."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

Batch = Mapping[str, tf.Tensor]
Groups = Mapping[str, Sequence[Any]]


class Roles(NamedTuple):
    """Which network does what in one update."""

    online: keras.Model  # is trained
    selector: keras.Model  # chooses the next action
    evaluator: keras.Model  # values that action


class Learner:
    """Trains one estimator, or one of two, on a loss that gives a value for each sample."""

    def __init__(
        self,
        create_network: Callable[[str], keras.Model],
        loss_fn: Callable[[Roles, Batch], tf.Tensor],
        optimizer: keras.optimizers.Optimizer,
        *,
        double_dqn: bool,
        two_estimators: bool,
        jit_compile: bool,
    ) -> None:
        if not isinstance(optimizer, keras.optimizers.Optimizer):
            raise ValueError(
                f"optimizer must be a Keras optimizer, got {optimizer!r}. In gin, write "
                "@AdamOptimizer() or @RMSPropOptimizer(), with the parentheses."
            )
        suffixes = ["", "2"] if two_estimators else [""]
        self.online = [create_network(f"Online{suffix}") for suffix in suffixes]
        self.target = [create_network(f"Target{suffix}") for suffix in suffixes]
        # Copies, so that one optimizer can be handed to any number of agents.
        self.optimizers = [_copy(optimizer) for _ in suffixes]
        for copy, network in zip(self.optimizers, self.online, strict=True):
            copy.build(network.trainable_variables)
        if two_estimators:
            self.roles = [Roles(self.online[i], self.target[i], self.target[1 - i]) for i in (0, 1)]
        else:
            selector = self.online[0] if double_dqn else self.target[0]
            self.roles = [Roles(self.online[0], selector, self.target[0])]
        self._loss_fn = loss_fn
        self._jit_compile = jit_compile
        # A compiled update for each estimator, and each set of names that a batch has had.
        self._updates: dict[tuple[int, tuple[str, ...]], Callable[..., tf.Tensor]] = {}
        self.sync_targets = tf.function(self._sync_targets, autograph=False)
        self._sync_targets()

    def update(self, batch: Batch, rng: np.random.Generator) -> tf.Tensor:
        """Takes one gradient step, and returns each sample's loss before any weighting: [B]."""
        estimator = int(rng.integers(2)) if len(self.online) == 2 else 0
        key = estimator, tuple(batch)
        if key not in self._updates:
            self._updates[key] = compiled(functools.partial(self._update, *key), self._jit_compile)
        return self._updates[key](*batch.values())

    def variables(self) -> dict[str, list[Any]]:
        """Returns all that an update changes, the states of the layers' generators included."""
        everything = [v for network in self.online + self.target for v in network.variables]
        weights = {id(v) for network in self.online + self.target for v in network.weights}
        return {
            "online": [v for network in self.online for v in network.weights],
            "target": [v for network in self.target for v in network.weights],
            "generators": [v for v in everything if id(v) not in weights],
            # The learning rate is a setting: a resumed run takes it from its configuration.
            "optimizer": [
                v for each in self.optimizers for v in each.variables if v.name != "learning_rate"
            ],
        }

    def _update(self, estimator: int, names: tuple[str, ...], *tensors: tf.Tensor) -> tf.Tensor:
        roles = self.roles[estimator]
        batch = dict(zip(names, tensors, strict=True))
        for name in batch.keys() & {"reward", "discount", "weights"}:
            if batch[name].shape.rank == 2 and batch[name].shape[1] == 1:
                batch[name] = batch[name][:, 0]  # [B, 1] would broadcast against [B] to [B, B].
        with tf.GradientTape() as tape:
            losses = self._loss_fn(roles, batch)
            loss = tf.reduce_mean(losses * tf.cast(batch.get("weights", 1.0), losses.dtype))
        weights = roles.online.trainable_variables
        self.optimizers[estimator].apply(tape.gradient(loss, weights), weights)
        return losses

    def _sync_targets(self) -> None:
        for online, target in zip(self.online, self.target, strict=True):
            for source, destination in zip(online.weights, target.weights, strict=True):
                destination.assign(source)


def compiled(function: Callable[..., tf.Tensor], jit_compile: bool) -> Callable[..., tf.Tensor]:
    """Like `tf.function`, for a function from tensors to one tensor.

    Matching arguments to a trace's signature takes longer than a small network does, so traces
    are found by shape and dtype alone, and called below that layer.
    """
    traced = tf.function(function, jit_compile=jit_compile, autograph=False)
    traces: dict[Any, Any] = {}

    def call(*values: Any) -> tf.Tensor:
        tensors = [v if isinstance(v, tf.Tensor) else tf.convert_to_tensor(v) for v in values]
        key = tuple((tuple(tensor.shape), tensor.dtype) for tensor in tensors)
        if (trace := traces.get(key)) is None:
            trace = traces[key] = traced.get_concrete_function(*tensors)
        return trace._call_flat(tensors, trace.captured_inputs)

    return call


def check_shapes(variables: Groups, saved: Groups) -> None:
    """Raises ValueError unless every group of `variables` can take its `saved` values."""
    for group, members in variables.items():
        expected = [tuple(variable.shape) for variable in members]
        found = [np.shape(value) for value in saved.get(group, [])]
        for theirs, ours in itertools.zip_longest(found, expected, fillvalue="none"):
            if theirs != ours:
                raise ValueError(
                    f"A saved {group} variable has shape {theirs} where this agent's has {ours}. "
                    "Use the network and the optimizer that it was saved with."
                )


def restore(variables: Groups, saved: Groups) -> None:
    """Assigns every group of `variables` its `saved` values, or raises and assigns none."""
    check_shapes(variables, saved)
    for group, members in variables.items():
        for variable, value in zip(members, saved[group], strict=True):
            variable.assign(value)


def check_finite_loss(losses: np.ndarray) -> None:
    """Raises FloatingPointError if training has diverged, before a priority is made from it."""
    if not np.isfinite(losses).all():
        raise FloatingPointError(
            "Training has diverged: the loss is no longer finite. Lower the learning rate, "
            "or set max_gradient_norm."
        )


def _copy(optimizer: keras.optimizers.Optimizer) -> keras.optimizers.Optimizer:
    """Returns an optimizer with the same settings and no state."""
    # A schedule has no state, and so is shared: one of the caller's own may not be serializable.
    schedule = getattr(optimizer, "_learning_rate", None)
    if not isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
        return type(optimizer).from_config(optimizer.get_config())
    optimizer._learning_rate = 0.0
    try:
        config = optimizer.get_config()
    finally:
        optimizer._learning_rate = schedule
    return type(optimizer).from_config({**config, "learning_rate": schedule})
