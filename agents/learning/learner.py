"""The online and target networks, their optimizers, and the compiled update."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from agents.learning.holdings import Holdings, state_of
from agents.learning.optimizers import forget, fresh_copy
from replay.util import nest

Batch = Mapping[str, Any]  # Tensors, and for dict observations dicts of them.
Groups = Mapping[str, Sequence[Any]]

_PRIORITIES = ""  # They leave an update among the logged values, under this name.
_JOINED = 4  # For a small network, so many updates in one call take a quarter less time.


class Roles(NamedTuple):
    """Which network does what in one update."""

    online: keras.Model  # is trained
    selector: keras.Model  # chooses the next action
    evaluator: keras.Model  # values that action


class Learner:
    """Trains one estimator, or one of two, on a loss that gives a value for each sample.

    It also trains whatever that loss reaches among the layers and variables in an agent's
    `attributes`. `generators` are those that the loss draws from.

    Attributes:
        losses: Each sample's loss in the last update, before any weighting: [B].
        scalars: What the loss logged in it.
    """

    def __init__(
        self,
        create_network: Callable[[str], keras.Model],
        loss_fn: Callable[[Roles, Batch], tf.Tensor],
        optimizer: keras.Optimizer,
        *,
        double_dqn: bool,
        two_estimators: bool,
        jit_compile: bool = False,
        device: str | None = None,
        generators: Sequence[keras.random.SeedGenerator] = (),
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(optimizer, keras.Optimizer):
            raise ValueError(
                f"optimizer must be a Keras optimizer, got {optimizer!r}. In gin, write "
                "@AdamOptimizer() or @RMSPropOptimizer(), with the parentheses."
            )
        suffixes = ["", "2"] if two_estimators else [""]
        self.online = [create_network(f"Online{suffix}") for suffix in suffixes]
        self.target = [create_network(f"Target{suffix}") for suffix in suffixes]
        # Copies, so that one optimizer can be handed to any number of agents.
        self.optimizers = [fresh_copy(optimizer) for _ in suffixes]
        for copy, network in zip(self.optimizers, self.online, strict=True):
            copy.build(network.trainable_variables)
        if two_estimators:
            self.roles = [Roles(self.online[i], self.target[i], self.target[1 - i]) for i in (0, 1)]
        else:
            selector = self.online[0] if double_dqn else self.target[0]
            self.roles = [Roles(self.online[0], selector, self.target[0])]
        self.losses: Any = None
        self.scalars: dict[str, tf.Tensor] = {}
        self._logged: dict[str, tf.Tensor] = {}  # In the update that is being traced.
        self._generators = [generator.state for generator in generators]
        self._loss_fn = loss_fn
        own = nest.flatten(self.variables())
        self.held = Holdings(attributes or {}, own, self._another_optimizer)
        self._updates = [
            compiled(functools.partial(self._update, estimator), jit_compile, device)
            for estimator in range(len(suffixes))
        ]
        self._waiting: list[Batch] | None = None  # A list only while updates are being joined.
        self._sync = tf.function(self._move_targets, autograph=False)
        self._move_targets(1)

    def update(self, batch: Batch, rng: np.random.Generator) -> tf.Tensor:
        """Takes one gradient step, and returns `losses`."""
        if self._waiting is None:
            self._run([batch], int(rng.integers(2)) if len(self.online) == 2 else 0)
        elif len(self._waiting) == _JOINED - 1:
            self._run([*self._waiting, batch])
            self._waiting.clear()
        else:
            self._waiting.append(batch)
        return self.losses

    @contextlib.contextmanager
    def joining(self) -> Iterator[None]:
        """Lets the updates of a single estimator wait for each other, to share a compiled call."""
        self._waiting = []
        try:
            yield
            self.catch_up()
        finally:
            self._waiting = None

    def catch_up(self) -> None:
        """Takes the updates that are waiting. Another number of them would be compiled anew."""
        while self._waiting:
            self._run([self._waiting.pop(0)])

    def sync_targets(self, rate: float = 1) -> None:
        """Moves each target's weights this share of the way to its online network's."""
        self.catch_up()
        self._sync(rate)

    def reset(self, create_network: Callable[[str], keras.Model], shares: Sequence[float]) -> None:
        """Moves each weight its share of the way to a new network's, in the targets too.

        The optimizers forget what they knew of the weights that move.
        """
        self.catch_up()
        for online, target, optimizer in zip(
            self.online, self.target, self.optimizers, strict=True
        ):
            new = create_network("New").weights
            for network in online, target:
                for weight, goal, share in zip(network.weights, new, shares, strict=True):
                    _move(weight, goal, share)
            moved = itertools.compress(online.weights, shares)
            forget(optimizer, online.trainable_variables, moved)

    def priorities(self) -> np.ndarray:
        """Returns the priorities that the last update's loss set, or else its losses' roots."""
        values = (self.losses if self._priorities is None else self._priorities).numpy()
        check_not_diverged("losses", values)
        return np.sqrt(values + 1e-10) if self._priorities is None else values

    def set_priorities(self, priorities: tf.Tensor) -> None:
        """Makes them an output of the update that is being traced."""
        self._logged[_PRIORITIES] = priorities

    def log_scalar(self, name: str, value: tf.Tensor) -> None:
        """Makes the mean of `value` an output of the update that is being traced."""
        if tf.executing_eagerly() and not tf.config.functions_run_eagerly():
            raise RuntimeError("_log_scalar is for use within _loss.")
        self._logged[name] = tf.reduce_mean(tf.cast(value, tf.float32))

    def variables(self) -> dict[str, list[Any]]:
        """Returns all that an update changes, generators' states included, but for `held`."""
        everything = [v for network in self.online + self.target for v in network.variables]
        weights = {id(v) for network in self.online + self.target for v in network.weights}
        return {
            "online": [v for network in self.online for v in network.weights],
            "target": [v for network in self.target for v in network.weights],
            "generators": [v for v in everything if id(v) not in weights] + self._generators,
            "optimizer": [v for each in self.optimizers for v in state_of(each)],
        }

    def snapshot(self, acting: Sequence[Any]) -> dict[str, Any]:
        """Returns the values of all the variables, with the `acting` ones as "online"."""
        groups = {**self.variables(), "online": acting}
        saved: dict[str, Any] = {name: [v.numpy() for v in group] for name, group in groups.items()}
        check_not_diverged("weights, which were not saved,", *saved["online"])
        if held := self.held.snapshot():
            saved["held"] = held
        return saved

    def prepare(self, saved: Mapping[str, Any]) -> list[tuple[Any, Any]]:
        """Returns each variable with its value in a `snapshot`, or raises if one does not fit."""
        groups = self.variables()
        # Held variables that the agent acts on follow the networks' own, and are in "held" too.
        online = saved["online"][: len(groups["online"])] if "held" in saved else saved["online"]
        return paired(groups, {**saved, "online": online}) + self.held.prepare(
            saved.get("held", {})
        )

    def _run(self, batches: Sequence[Batch], estimator: int = 0) -> None:
        result = self._updates[estimator](*batches)
        self.losses, self.scalars = result if isinstance(result, tuple) else (result, {})
        self._priorities = self.scalars.pop(_PRIORITIES, None)

    def _update(self, estimator: int, *batches: dict[str, Any]) -> Any:
        for batch in batches:
            losses = self._update_once(estimator, batch)
        return (losses, self._logged) if self._logged else losses  # One output is quicker.

    def _update_once(self, estimator: int, batch: dict[str, Any]) -> tf.Tensor:
        self._logged = {}
        for name in batch.keys() & {"reward", "discount", "weights"}:
            if batch[name].shape.rank == 2 and batch[name].shape[1] == 1:
                batch[name] = batch[name][:, 0]  # [B, 1] would broadcast against [B] to [B, B].
        with tf.GradientTape() as tape, frozen_statistics(self.target):
            losses = self._loss_fn(self.roles[estimator], batch)
            loss = tf.reduce_mean(losses * tf.cast(batch.get("weights", 1.0), losses.dtype))
        self._descend(tape, loss, estimator)
        return losses

    def _descend(self, tape: tf.GradientTape, loss: tf.Tensor, estimator: int) -> None:
        optimizer = self.optimizers[estimator]
        weights = self.online[estimator].trainable_variables
        held = self.held.trainable()
        unknown = [v for v in self.held.unknown(tape.watched_variables()) if v.dtype.is_floating]
        gradients, of_held, of_unknown = tape.gradient(loss, (weights, held, unknown))
        for variable, gradient in zip(unknown, of_unknown, strict=True):
            if gradient is not None:
                warnings.warn(
                    f"The loss reaches {variable.name}, which is neither trained nor saved. Make "
                    "its layer an attribute of the agent, or an item of a list or dict there.",
                    stacklevel=2,
                )
        reached = {name: gradient for name, gradient in of_held.items() if gradient is not None}
        if reached and optimizer.global_clipnorm:  # The norm is that of all gradients together.
            together = [*gradients, *reached.values()]
            clipped, _ = tf.clip_by_global_norm(together, optimizer.global_clipnorm)
            gradients = clipped[: len(weights)]
            reached = dict(zip(reached, clipped[len(weights) :], strict=True))
        optimizer.apply(gradients, weights)
        for name, gradient in reached.items():
            self.held.optimizer_of(name, held[name]).apply([gradient], [held[name]])

    def _another_optimizer(self) -> keras.Optimizer:
        optimizer = fresh_copy(self.optimizers[0])
        optimizer._learning_rate = self.optimizers[0]._learning_rate  # Assigning it reaches all.
        return optimizer

    def _move_targets(self, rate: float) -> None:
        for online, target in zip(self.online, self.target, strict=True):
            for weight, goal in zip(target.weights, online.weights, strict=True):
                _move(weight, goal, rate)


def _move(weight: Any, goal: Any, share: float) -> None:
    if share:
        is_copied = share == 1 or "float" not in weight.dtype
        weight.assign(goal if is_copied else weight + share * (goal - weight))


def compiled(
    function: Callable[..., Any], jit_compile: bool = False, device: str | None = None
) -> Callable[..., Any]:
    """Like `tf.function`, for a function whose arguments are arrays, tensors or dicts of them.

    The Python around a `tf.function` takes as long as a small network does. So traces are found by
    name, shape and dtype alone, and handed straight to TensorFlow's runtime.
    """
    traces: dict[Any, Any] = {}
    runtime = context.context()
    if len(tf.config.list_logical_devices()) == 1:
        device = None

    def on_leaves(paths: Sequence[nest.Path], *leaves: tf.Tensor) -> Any:
        return function(*nest.from_paths(zip(paths, leaves, strict=True)).values())

    def call(*arguments: Any) -> Any:
        paths, values = zip(*nest.paths(dict(enumerate(arguments))), strict=True)
        with tf.device(device) if device else contextlib.nullcontext():
            tensors = [v if isinstance(v, tf.Tensor) else tf.constant(v) for v in values]
            if tf.config.functions_run_eagerly():
                return on_leaves(paths, *tensors)
            key = paths, *[(each.dtype, each._shape_tuple()) for each in tensors]
            if (known := traces.get(key)) is None:
                traced = tf.function(
                    functools.partial(on_leaves, paths), jit_compile=jit_compile, autograph=False
                )
                trace = traced.get_concrete_function(*tensors)
                known = traces[key] = trace, trace.name, trace.captured_inputs, len(trace.outputs)
            trace, name, captured, count = known
            outputs = runtime.call_function(name, tensors + captured, count)
        return trace.function_type.pack_output(outputs)

    return call


@contextlib.contextmanager
def frozen_statistics(networks: Iterable[keras.Model]) -> Iterator[None]:
    """Keeps batch normalisation from learning in these networks, while a function is traced.

    They are called with `training=True` for the noise of their noisy layers.
    """
    layers = (layer for network in networks for layer in network._flatten_layers())
    norms = [n for n in layers if isinstance(n, keras.layers.BatchNormalization) and n.trainable]
    for norm in norms:
        norm.trainable = False
    try:
        yield
    finally:
        for norm in norms:
            norm.trainable = True


def paired(variables: Groups, saved: Groups) -> list[tuple[Any, Any]]:
    """Returns each variable with its `saved` value. Raises ValueError unless all of them fit."""
    pairs: list[tuple[Any, Any]] = []
    for group, members in variables.items():
        values = saved.get(group, [])
        expected = [tuple(variable.shape) for variable in members]
        for theirs, ours in itertools.zip_longest(map(np.shape, values), expected):
            if theirs != ours:
                raise ValueError(
                    f"A saved {group} variable has shape {theirs} where this agent's has {ours}. "
                    "Use the network and the optimizer that it was saved with."
                )
        pairs += zip(members, values, strict=True)
    return pairs


def assign(pairs: Iterable[tuple[Any, Any]]) -> None:
    """Gives each variable its value."""
    for variable, value in pairs:
        variable.assign(value)


def check_not_diverged(name: str, *arrays: np.ndarray) -> None:
    """Raises FloatingPointError unless all the values are finite."""
    if not all(np.isfinite(each).all() for each in arrays):
        raise FloatingPointError(
            f"Training has diverged: the {name} are no longer finite. Lower the learning rate, "
            "or clip the gradients, as with max_gradient_norm."
        )
