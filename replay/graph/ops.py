"""Ops that call into a buffer. Each is one `tf.py_function`, with static shapes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replay.buffer.schema import Spec
from replay.core.outputs import aligned_copy
from replay.graph.tensors import tensorflow, to_tensor
from replay.util import nest

_LARGEST_PACKED = 1 << 17  # Bytes. Copying more costs as much as an output of its own.


def python_op(function: Callable[..., Any], inputs: list[Any], types: Any, name: str) -> Any:
    """`tf.py_function`, without autograph rewriting the buffer's code."""
    tf = tensorflow()
    return tf.py_function(tf.autograph.experimental.do_not_convert(function), inputs, types, name)


def batch_op(produce: Callable[..., Any], inputs: list[Any], specs: Any, pack: bool) -> Any:
    """Tensors of the form of `specs`, from the arrays that `produce(*inputs)` gives in each run.

    Every output of a `tf.py_function` costs tens of microseconds. So with `pack`, which needs the
    arrays to be just as `specs` say, the small ones leave it as one run of bytes.
    """
    tf = tensorflow()
    paths, flat = zip(*nest.with_paths(specs), strict=True)
    packed = [place for place, spec in enumerate(flat) if pack and _can_pack(spec)]
    loose = [place for place in range(len(flat)) if place not in packed]

    def outputs(*values: Any) -> list[Any]:
        batch = produce(*values)
        arrays = [_at(batch, path) for path in paths]
        results = [to_tensor(arrays[place]) for place in loose]
        if packed:
            joined = b"".join([arrays[place] for place in packed])
            results.append(to_tensor(aligned_copy(np.frombuffer(joined, np.uint8))))
        return results

    types = [tf.as_dtype(flat[place].dtype) for place in loose] + [tf.uint8] * bool(packed)
    with tf.name_scope("sample_replay"), tf.device("/cpu:*"):
        results = python_op(outputs, inputs, types, "replay_sample_py_func")
        tensors = dict(zip(loose, results, strict=False))
        if packed:
            tensors |= zip(packed, _unpacked(results[-1], [flat[p] for p in packed]), strict=True)
    for place, spec in enumerate(flat):
        tensors[place].set_shape(spec.shape)
    return nest.pack(specs, (tensors[place] for place in range(len(flat))))


def _at(batch: Any, path: nest.Path) -> Any:
    for key in path:
        batch = batch[key]
    return batch


def _nbytes(spec: Spec) -> int:
    return math.prod(spec.shape) * np.dtype(spec.dtype).itemsize


def _can_pack(spec: Spec) -> bool:
    is_plain = isinstance(spec.dtype, np.dtype) and spec.dtype.char in "?bhilqBHILQefd"
    return is_plain and None not in spec.shape and 0 < _nbytes(spec) <= _LARGEST_PACKED


def _unpacked(data: Any, specs: Sequence[Spec]) -> list[Any]:
    tf = tensorflow()
    tensors = []
    for piece, spec in zip(tf.split(data, list(map(_nbytes, specs))), specs, strict=True):
        dtype = tf.as_dtype(spec.dtype)
        if dtype.size > 1:  # Its bytes are a last axis, which the cast takes away.
            tensors.append(tf.bitcast(tf.reshape(piece, (*spec.shape, dtype.size)), dtype))
        else:
            tensors.append(tf.cast(tf.reshape(piece, spec.shape), dtype))
    return tensors
