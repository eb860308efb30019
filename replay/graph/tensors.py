"""Handing arrays to TensorFlow, and ops that produce batches."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from replay.core.memory import address_of
from replay.core.outputs import ALIGNMENT
from replay.util import nest

_DLPACK_DTYPES = frozenset(map(np.dtype, "?bhiqBHIQefdFD"))


@functools.cache
def tensorflow() -> Any:
    """The module, imported on first use."""
    try:
        import tensorflow
    except ImportError as error:
        raise ImportError(
            "The wrapped buffers need TensorFlow. Without it, use ReplayBuffer."
        ) from error
    return tensorflow


def to_tensor(array: np.ndarray, device: str | None = None) -> Any:
    """An eager tensor that shares the memory of `array`, which nobody may change afterwards."""
    tf = tensorflow()
    # TensorFlow aborts the process on a shared array that is not aligned.
    if array.dtype in _DLPACK_DTYPES and array.size and address_of(array) % ALIGNMENT == 0:
        tensor = tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    else:
        with _eagerly():
            tensor = tf.convert_to_tensor(array)
    if device is None:
        return tensor
    with _eagerly(), tf.device(device):
        return tf.identity(tensor)


def _eagerly() -> Any:
    """Under `disable_eager_execution`, the staging worker would otherwise add to the graph."""
    return tensorflow().__internal__.eager_context.eager_mode()


def other_than_cpu(device: str | None) -> str | None:
    """`device`, unless batches are there already."""
    if device is None:
        return None
    spec = tensorflow().DeviceSpec.from_string(device)
    return None if spec.device_type in (None, "CPU") and not spec.device_index else device


def tensor_specs(specs: Any) -> Any:
    """A nest of `TensorSpec`s, from one of `Spec`s."""
    tf = tensorflow()
    return nest.map_structure(
        lambda spec: tf.TensorSpec(spec.shape, tf.as_dtype(spec.dtype)), specs
    )


def batch_op(produce: Callable[[], Any], specs: Any) -> Any:
    """Tensors of the form of `specs`, for which `produce` is called once in each run."""
    tf = tensorflow()
    flat_specs = tf.nest.flatten(specs)

    def flat_batch() -> list[Any]:
        return tf.nest.flatten(produce())

    with tf.name_scope("sample_replay"), tf.device("/cpu:*"):
        types = [spec.dtype for spec in flat_specs]
        tensors = python_op(flat_batch, [], types, "replay_sample_py_func")
    for tensor, spec in zip(tensors, flat_specs, strict=True):
        tensor.set_shape(spec.shape)
    return tf.nest.pack_sequence_as(specs, tensors)


def python_op(function: Callable[..., Any], inputs: list[Any], types: Any, name: str) -> Any:
    """`tf.py_function`, without autograph rewriting the buffer's code."""
    tf = tensorflow()
    return tf.py_function(tf.autograph.experimental.do_not_convert(function), inputs, types, name)


def on_device(batch: Any, device: str | None) -> Any:
    """A graph's tensors, with ops that copy them to any `device`."""
    if device is None:
        return batch
    with tensorflow().device(device):
        return nest.map_leaves(tensorflow().identity, batch)
