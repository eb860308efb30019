"""Descriptions of arrays and of tensors, and conversions between the two."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from replay.core.fields import make_field
from replay.drivers.bridge import tensorflow
from replay.util.nest import map_structure


class ArraySpec:
    """The shape and dtype of an array, without a batch axis. Names play no part in equality."""

    def __init__(self, shape: Sequence[int], dtype: Any, name: str | None = None) -> None:
        _, self.shape, self.dtype = make_field(name or "A spec", shape, dtype)
        self.name = name

    @classmethod
    def from_spec(cls, spec: Any, name: str | None = None) -> "ArraySpec":
        """A spec with the shape and dtype of an array or tensor spec."""
        return ArraySpec(spec.shape, spec.dtype, name or spec.name)

    @staticmethod
    def from_array(array: Any, name: str | None = None) -> "ArraySpec":
        """A spec with the shape and dtype of an array, a tensor or a number."""
        if not (hasattr(array, "__array__") or isinstance(array, numbers.Number)):
            raise ValueError(f"from_array takes an array or a number, got {array!r}.")
        array = np.asarray(array)
        return ArraySpec(array.shape, array.dtype, name)

    def replace(self, shape: Any = None, dtype: Any = None, name: str | None = None) -> "ArraySpec":
        """A copy with the parts that are given in place of its own."""
        return ArraySpec(**self._parts(shape=shape, dtype=dtype, name=name))

    def _parts(self, **given: Any) -> dict[str, Any]:
        return {key: getattr(self, key) if new is None else new for key, new in given.items()}

    def check_array(self, array: Any) -> bool:
        """Whether `array` has this shape and dtype, and keeps any bounds."""
        array = np.asarray(array)
        return array.shape == self.shape and array.dtype == self.dtype

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and (self.shape, self.dtype) == (other.shape, other.dtype)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        parts = (f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({', '.join(parts)})"


class BoundedArraySpec(ArraySpec):
    """A spec with inclusive bounds, which default to the dtype's. Drivers do not enforce them."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: Any,
        minimum: Any = None,
        maximum: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(shape, dtype, name)
        low, high = limits_of(self.dtype)
        self.minimum = self._bound("minimum", low if minimum is None else minimum)
        self.maximum = self._bound("maximum", high if maximum is None else maximum)
        if not np.all(self.minimum <= self.maximum):
            raise ValueError(f"minimum must not exceed maximum, got {minimum} and {maximum}.")

    def _bound(self, name: str, value: Any) -> np.ndarray:
        bound = np.asarray(value)
        try:
            np.broadcast_to(bound, self.shape)
        except ValueError:
            raise ValueError(
                f"{name} has shape {bound.shape}, which does not broadcast to {self.shape}."
            ) from None
        if self.dtype.kind not in "biu":
            return bound.astype(self.dtype)
        low, high = limits_of(self.dtype)
        whole = [low if x < low else high if x > high else x for x in bound.reshape(-1).tolist()]
        return np.array(whole, self.dtype).reshape(bound.shape)

    @classmethod
    def from_spec(cls, spec: Any, name: str | None = None) -> "BoundedArraySpec":
        """A spec with the shape, dtype and any bounds of an array or tensor spec."""
        bounds = getattr(spec, "minimum", None), getattr(spec, "maximum", None)
        return BoundedArraySpec(spec.shape, spec.dtype, *bounds, name or spec.name)

    def replace(  # type: ignore[override]  # The bounds come before the name, as in TF-Agents.
        self,
        shape: Any = None,
        dtype: Any = None,
        minimum: Any = None,
        maximum: Any = None,
        name: str | None = None,
    ) -> "BoundedArraySpec":
        """A copy with the parts that are given in place of its own."""
        parts = self._parts(shape=shape, dtype=dtype, minimum=minimum, maximum=maximum, name=name)
        return BoundedArraySpec(**parts)

    @property
    def num_values(self) -> Any:
        """How many values each element can take, or None if they are not integers."""
        if self.dtype.kind not in "iu":
            return None
        # In int64, since 256 does not fit in the uint8 of an image.
        return np.broadcast_to(self.maximum, self.shape).astype(np.int64) - self.minimum + 1

    def check_array(self, array: Any) -> bool:
        return super().check_array(array) and bool(
            np.all((self.minimum <= array) & (array <= self.maximum))
        )

    def __eq__(self, other: Any) -> bool:
        return super().__eq__(other) and bool(
            np.all((self.minimum == other.minimum) & (self.maximum == other.maximum))
        )

    __hash__ = ArraySpec.__hash__


def limits_of(dtype: np.dtype) -> tuple[Any, Any]:
    """The smallest and the largest finite value of a dtype."""
    if dtype.kind == "b":
        return False, True
    info: Any = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)
    return info.min, info.max


@functools.cache
def bounded_tensor_spec_class() -> Any:
    """TensorFlow's own class, which it serialises but does not export."""
    tensorflow()
    from tensorflow.python.framework.tensor_spec import BoundedTensorSpec

    return BoundedTensorSpec


def from_spec(spec: Any) -> Any:
    """Nested array specs as tensor specs. Tensor specs stay as they are."""
    tf = tensorflow()

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, BoundedArraySpec):
            bounds = leaf.minimum, leaf.maximum
            return bounded_tensor_spec_class()(leaf.shape, leaf.dtype, *bounds, leaf.name)
        if isinstance(leaf, ArraySpec):
            return tf.TensorSpec(leaf.shape, leaf.dtype, leaf.name)
        return _checked(leaf)

    return map_structure(convert, spec)


def to_array_spec(spec: Any) -> Any:
    """Nested tensor specs as array specs. Array specs stay as they are."""

    def convert(leaf: Any) -> ArraySpec:
        if isinstance(_checked(leaf), ArraySpec):
            return leaf
        if not leaf.shape.is_fully_defined():
            raise ValueError(f"Every size of a spec must be known, got {leaf}.")
        return (BoundedArraySpec if hasattr(leaf, "minimum") else ArraySpec).from_spec(leaf)

    return map_structure(convert, spec)


def with_leading(spec: Any, leading: tuple[int | None, ...]) -> Any:
    """Tensor specs with further axes in front."""
    tf = tensorflow()
    return map_structure(lambda leaf: tf.TensorSpec((*leading, *leaf.shape), leaf.dtype), spec)


def _checked(leaf: Any) -> Any:
    if not all(hasattr(leaf, name) for name in ("shape", "dtype", "name")):
        raise TypeError(f"Expected an ArraySpec or a TensorSpec, got {leaf!r}.")
    return leaf
