"""The shapes and dtypes of offline data, and the checks that lead to them."""

import weakref
from typing import Any

import numpy as np

from replay.core.fields import Field, convert

UINT8, INT32, FLOAT32 = map(np.dtype, ("uint8", "int32", "float32"))


def is_image(shape: tuple[int, ...]) -> bool:
    """Whether observations of this shape are `[C, H, W]` frames."""
    return len(shape) == 3


def as_observations(values: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """`[N, *shape]`: uint8 for images, and otherwise float32."""
    array = _rows("observations", values)
    if array.ndim == 1 and shape != ():
        array = array[:, None]
    if shape is not None and array.shape[1:] != shape:
        raise ValueError(f"An observation has shape {array.shape[1:]}, expected {shape}.")
    if not is_image(array.shape[1:]):
        return _cast("observations", array, FLOAT32)
    if array.dtype != UINT8:
        raise ValueError(
            f"Observations of shape {array.shape[1:]} are images and must be uint8, got "
            f"{array.dtype}. Flatten them if they are not images."
        )
    return _cast("observations", array, UINT8)


def as_actions(values: Any, discrete: bool | None) -> np.ndarray:
    """int32 `[N]` or float32 `[N, A]`. Unless told, only whole numbers `[N]` are discrete."""
    array = _rows("actions", values)
    if discrete is None:
        discrete = array.ndim == 1 and (array.dtype.kind != "f" or not (array % 1).any())
    if array.ndim > 2 or (discrete and array.size != len(array)):
        expected = "[N] or [N, 1] if discrete" if discrete else "[N] or [N, action_size]"
        raise ValueError(f"actions must be {expected}, got shape {array.shape}.")
    if not discrete:
        return _cast("actions", array if array.ndim == 2 else array[:, None], FLOAT32)
    array = _cast("actions", array.reshape(-1), INT32)
    if array.min(initial=0) < 0:
        raise ValueError(f"Discrete actions cannot be negative, got {array.min()}.")
    return array


def as_sized_actions(values: Any, action_size: int) -> np.ndarray:
    """`as_actions` for a declared size: the number of actions, or of an action's dimensions."""
    array = _rows("actions", values)
    column = array.shape[1:] == (1,) and array.dtype.kind != "f" and action_size > 1
    array = as_actions(array, True if column or (array.ndim == 1 and action_size > 1) else None)
    if array.ndim == 1 and array.max(initial=0) >= action_size:
        raise ValueError(f"action_size is {action_size}, but there is an action {array.max()}.")
    if array.ndim == 2 and array.shape[1] != action_size:
        raise ValueError(f"action_size is {action_size}, but actions have shape {array.shape}.")
    return array


def as_rewards(values: Any) -> np.ndarray:
    """Finite float32 `[N]`."""
    array = _cast("rewards", _scalars("rewards", values), FLOAT32)
    if not np.isfinite(array).all():
        row = np.isfinite(array).argmin()
        raise ValueError(f"rewards must be finite, got {array[row]} in row {row}.")
    return array


def as_flags(name: str, values: Any) -> np.ndarray:
    """bool `[N]`, from zeros and ones."""
    array = _scalars(name, values)
    flags = array != 0
    if (odd := array[flags][array[flags] != 1]).size:
        raise ValueError(f"{name} must be 0 or 1, got {odd[0]}.")
    return flags


def pinned(array: np.ndarray) -> np.ndarray:
    """A view for kernels to read, whose shape and memory the array's owner cannot change.

    A view has a shape and a dtype of its own. It does not stop `resize(refcheck=False)` from
    freeing the memory, but a weak reference to the owner does, so one lives as long as the view.
    """
    view = array.view()
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    weakref.finalize(view, lambda _: None, weakref.ref(owner))
    return view


def require_same_length(**arrays: Any) -> None:
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{length} {name}" for name, length in lengths.items())
        raise ValueError(f"Each array needs one entry for each row, but there are {listed}.")


def _rows(name: str, values: Any) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim == 0 or array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be rows of real numbers, got {array.dtype} {array.shape}.")
    return array


def _scalars(name: str, values: Any) -> np.ndarray:
    array = _rows(name, values)
    if array.size != len(array):
        raise ValueError(f"{name} must be [N] or [N, 1], got shape {array.shape}.")
    return array.reshape(-1)


def _cast(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype.kind != "f" and dtype == FLOAT32:  # Large integers may round, as floats do.
        array = array.astype(dtype)
    return np.require(convert(Field(name, array.shape, dtype), array), requirements=["C", "A"])
