"""Torsos that turn states into features, and the output layers that every agent's head uses.

Everything but `NoisyDense` is a stock Keras layer, so an exported network loads in plain Keras.
"""

import abc
import math
from collections.abc import Sequence
from typing import Any

import gin
import keras
import numpy as np
from keras import layers, ops

from replay.util import checks


class Torso(abc.ABC):
    """The part of a network that does not depend on the agent."""

    hidden_size: int = 512
    """Width of the hidden layer in the head, which dueling doubles and noise perturbs."""

    @abc.abstractmethod
    def encode(self, states: keras.KerasTensor) -> keras.KerasTensor:
        """Maps states [B, *obs, K] to float32 features [B, F], with new Keras layers."""

    def initializer(self) -> keras.Initializer:
        """Returns the initializer for one more kernel."""
        return keras.initializers.GlorotUniform()

    def dense(self, units: int, activation: str | None = None, noisy: bool = False) -> keras.Layer:
        """Returns a new dense layer."""
        if noisy:
            return NoisyDense(units, activation)
        return layers.Dense(units, activation, kernel_initializer=self.initializer())


@gin.configurable
class NatureNetwork(Torso):
    """The three convolutions of the Nature DQN, for images with values up to 255."""

    def __init__(self, hidden_size: int = 512) -> None:
        checks.positive(hidden_size=hidden_size)
        self.hidden_size = hidden_size

    def encode(self, states: keras.KerasTensor) -> keras.KerasTensor:
        x = layers.Rescaling(1 / 255)(_as_images(states, type(self).__name__))
        for filters, size, stride in (32, 8, 4), (64, 4, 2), (64, 3, 1):
            x = layers.Conv2D(
                filters,
                size,
                stride,
                "same",
                activation="relu",
                kernel_initializer=self.initializer(),
            )(x)
        return layers.Flatten()(x)


@gin.register
class RainbowNetwork(NatureNetwork):
    """The Nature network with the smaller initial weights that the distributional agents use."""

    def initializer(self) -> keras.Initializer:
        return keras.initializers.VarianceScaling(1 / math.sqrt(3), "fan_in", "uniform")


@gin.configurable
class DataEfficientNetwork(Torso):
    """Data-efficient Rainbow's two 5x5 convolutions of stride 5, for images up to 255."""

    def __init__(self, hidden_size: int = 256) -> None:
        checks.positive(hidden_size=hidden_size)
        self.hidden_size = hidden_size

    def encode(self, states: keras.KerasTensor) -> keras.KerasTensor:
        # Windows that do not overlap make a convolution a dense layer over patches, which on a
        # CPU trains twice as fast.
        images = _as_images(states, type(self).__name__, smallest=25)
        x = self.dense(32, "relu")(layers.Rescaling(1 / 255)(_patches(images, 5)))
        return layers.Flatten()(self.dense(64, "relu")(_patches(x, 5)))


@gin.configurable
class DenseNetwork(Torso):
    """ReLU layers of `hidden_sizes`. Each observed value is first divided by its `scale`."""

    def __init__(
        self, hidden_sizes: Sequence[int] = (512, 512), scale: Sequence[float] | None = None
    ) -> None:
        if not hidden_sizes or min(hidden_sizes) < 1:
            raise ValueError(f"hidden_sizes must be one or more widths, got {hidden_sizes!r}.")
        if scale is not None and not all(value > 0 for value in scale):
            raise ValueError(f"scale must hold positive values, got {scale!r}.")
        *self._sizes, self.hidden_size = hidden_sizes
        self._scale = scale

    def encode(self, states: keras.KerasTensor) -> keras.KerasTensor:
        x = layers.Flatten()(ops.cast(states, "float32"))
        if self._scale is not None:
            observed = math.prod(states.shape[1:-1])
            if len(self._scale) != observed:
                raise ValueError(
                    f"{type(self).__name__} has a scale for {len(self._scale)} values, but an "
                    f"observation has {observed}. Set DenseNetwork.scale to match, or to None."
                )
            x = layers.Rescaling((1 / np.repeat(self._scale, states.shape[-1])).tolist())(x)
        for size in self._sizes:
            x = self.dense(size, "relu")(x)
        return x


class NoisyDense(keras.Layer):
    """A dense layer whose weights carry learned, factorised Gaussian noise while `training`."""

    def __init__(self, units: int, activation: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.activation = keras.activations.get(activation)
        self._seeds = keras.random.SeedGenerator()

    def build(self, input_shape: tuple[int, ...]) -> None:
        shape = (input_shape[-1], self.units)
        bound = 1 / math.sqrt(input_shape[-1])
        sigma = keras.initializers.Constant(0.5 * bound)
        self.kernel = self.add_weight(shape, keras.initializers.RandomUniform(-bound, bound))
        self.bias = self.add_weight(shape[1:], keras.initializers.RandomUniform(-bound, bound))
        self.kernel_sigma = self.add_weight(shape, sigma)
        self.bias_sigma = self.add_weight(shape[1:], sigma)

    def call(self, inputs: Any, training: bool = False) -> Any:
        outputs = ops.matmul(inputs, self.kernel) + self.bias
        if training:
            fan_in = self.kernel.shape[0]
            noise = keras.random.normal((fan_in + self.units,), seed=self._seeds)
            noise = ops.sign(noise) * ops.sqrt(ops.abs(noise))
            spread = ops.matmul(inputs * noise[:fan_in], self.kernel_sigma) + self.bias_sigma
            outputs += spread * noise[fan_in:]
        return self.activation(outputs)

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*input_shape[:-1], self.units)


def is_torso(network: object) -> bool:
    """Tells a `Torso` class from a whole network that is written for Dopamine."""
    return isinstance(network, type) and issubclass(network, Torso)


def action_outputs(
    torso: Torso, features: keras.KerasTensor, shape: tuple[int, int], dueling: bool, noisy: bool
) -> keras.KerasTensor:
    """Maps features [..., F] through a hidden layer to outputs [..., A, N], for `shape` (A, N)."""
    leading = [size or -1 for size in features.shape[1:-1]]

    def stream(rows: int) -> keras.KerasTensor:
        hidden = torso.dense(torso.hidden_size, "relu", noisy)(features)
        flat = torso.dense(rows * shape[1], noisy=noisy)(hidden)
        return layers.Reshape((*leading, rows, shape[1]))(flat)

    advantages = stream(shape[0])
    if not dueling:
        return advantages
    return stream(1) + advantages - ops.mean(advantages, axis=-2, keepdims=True)


def without_noise(network: keras.Model) -> keras.Model:
    """Returns a functional `network` with each noisy layer as a dense one of its mean weights."""

    def replace(layer: Any) -> Any:
        if not isinstance(layer, NoisyDense):
            return layer
        dense = layers.Dense(layer.units, layer.activation)
        dense.build((None, layer.kernel.shape[0]))
        dense.set_weights([layer.kernel.numpy(), layer.bias.numpy()])
        return dense

    return keras.models.clone_model(network, clone_function=replace)


def _as_images(states: keras.KerasTensor, user: str, smallest: int = 1) -> keras.KerasTensor:
    """Folds colour and stack into one axis: [B, H, W, ..., K] gives [B, H, W, C]."""
    shape = states.shape[1:-1]
    if len(shape) < 2 or min(shape[:2]) < smallest:
        raise ValueError(
            f"{user} needs images of at least {smallest}x{smallest}, but observations have shape "
            f"{shape}. For vectors, set the agent's network to @DenseNetwork."
        )
    return layers.Reshape((*shape[:2], math.prod(states.shape[3:])))(states)


def _patches(images: keras.KerasTensor, size: int) -> keras.KerasTensor:
    """Cuts [B, H, W, C] into [B, H // size, W // size, size * size * C], dropping what is left."""
    _, height, width, channels = images.shape
    rows, columns = height // size, width // size
    x = layers.Cropping2D(((0, height % size), (0, width % size)))(images)
    x = layers.Permute((1, 3, 2, 4))(layers.Reshape((rows, size, columns, size * channels))(x))
    return layers.Reshape((rows, columns, size * size * channels))(x)
