"""Running numpy code for callers that may hold tensors, eager or traced.

Nothing here imports TensorFlow to find out whether it is in use.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from replay.graph import tensors
from replay.util.nest import flatten, flatten_like, map_structure, pack

_Callable = TypeVar("_Callable", bound=Callable[..., Any])


def tensorflow() -> Any:
    try:
        return tensors.tensorflow()
    except ImportError as error:
        raise ImportError(
            "This part of replay.drivers needs TensorFlow. Add it with: pip install tensorflow. "
            "PyDriver, the Python environments and policies, the metrics and ReplayObserver work "
            "without it."
        ) from error.__cause__


def is_tensor(value: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(value, tf.Tensor | tf.Variable)


def is_tracing() -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and not tf.executing_eagerly()


def untraced(function: _Callable) -> _Callable:
    """Keeps autograph out of a function, or out of calls to a class's instances.

    This is the mark that `do_not_convert` leaves, which cannot be had without TensorFlow.
    """
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def array_module(*trees: Any) -> Any:
    """TensorFlow's numpy API if any leaf is a tensor, or else numpy."""
    return tensorflow().experimental.numpy if any(map(is_tensor, flatten(trees))) else np


def shape_of(value: Any) -> tuple[int | None, ...]:
    """The shape of an array or a tensor, with None for a size that is not known while tracing."""
    return tuple(value.shape) if is_tensor(value) else np.shape(value)


def to_numpy(tree: Any) -> Any:
    """A tree with a copy of each eager tensor's value."""
    return map_structure(lambda leaf: leaf.numpy() if is_tensor(leaf) else leaf, tree)


def on_host(
    function: Callable[..., Any], inputs: tuple[Any, ...], specs: Any = (), fresh: bool = False
) -> Any:
    """Calls `function` on the values of `inputs`: now, or while tracing as an op of the graph.

    Its result becomes tensors of the form of `specs`, which are tensor specs. They share its
    memory if it is `fresh`, so that nobody else holds it.
    """
    if is_tracing():
        return _op(function, inputs, specs, fresh)
    values = _arrays(specs, _dtypes(specs), function(*to_numpy(inputs)), fresh)
    return pack(specs, map(tensors.to_tensor, values))


def _dtypes(specs: Any) -> list[Any]:
    return [spec.dtype.as_numpy_dtype for spec in flatten(specs)]


def _arrays(specs: Any, dtypes: list[Any], result: Any, fresh: bool) -> list[np.ndarray]:
    values = flatten_like(specs, result) if dtypes else []
    return list(map(np.asarray if fresh else np.array, values, dtypes))


def _op(function: Callable[..., Any], inputs: tuple[Any, ...], specs: Any, fresh: bool) -> Any:
    tf = tensorflow()
    wanted = flatten(specs)
    # Without the tensors, which would tie the graph into a cycle with its own op.
    known = [None if is_tensor(leaf) else leaf for leaf in flatten(inputs)]
    form = map_structure(lambda _: 0, inputs)

    dtypes = _dtypes(specs)

    @tf.autograph.experimental.do_not_convert
    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        fed = (np.array(array)[()] for array in arrays)  # Copies: these are TensorFlow's own.
        arguments = pack(form, (next(fed) if leaf is None else leaf for leaf in known))
        return _arrays(specs, dtypes, function(*arguments), fresh)

    traced = list(filter(is_tensor, flatten(inputs)))
    outputs = tf.numpy_function(run, traced, [spec.dtype for spec in wanted])
    if not wanted:
        return specs
    pairs = zip(tf.nest.flatten(outputs), wanted, strict=True)
    return pack(specs, [tf.ensure_shape(tensor, spec.shape) for tensor, spec in pairs])
