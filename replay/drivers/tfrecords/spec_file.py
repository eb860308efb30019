"""The `.spec` file: one record, which is a `StructuredValue` message of nested tensor specs."""

import collections
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

from replay.drivers.bridge import tensorflow
from replay.drivers.specs import ArraySpec, BoundedArraySpec
from replay.drivers.tfrecords import framing

SUFFIX = ".spec"
MAX_ROW_BYTES = 1 << 28


def encode(spec: Any) -> bytes:
    """The record for nested array specs."""
    message = _message_class()()
    _fill(message, spec)
    return message.SerializeToString(deterministic=True)


def read(path: str) -> Any:
    """The nested array specs in a file, or an OSError that names it."""
    from google.protobuf.message import DecodeError

    records = [block[0].numpy() for block in itertools.islice(framing.blocks(path, 1), 2)]
    try:
        if len(records) != 1:
            raise ValueError("it must have exactly one record.")
        return _Decoder().decode(_message_class().FromString(records[0]))
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise OSError(f"{path} does not hold a spec that can be read: {error}") from None


def _message_class() -> Any:
    tensorflow()
    from tensorflow.core.protobuf.struct_pb2 import StructuredValue

    return StructuredValue


def _fill(message: Any, spec: Any) -> None:
    if spec is None:
        message.none_value.SetInParent()
    elif isinstance(spec, Mapping):
        message.dict_value.SetInParent()
        for key, part in spec.items():
            if not isinstance(key, str):
                raise ValueError(f"The keys of a spec's dicts must be strings, got {key!r}.")
            _fill(message.dict_value.fields[key], part)
    elif hasattr(spec, "_fields"):
        message.named_tuple_value.name = type(spec).__name__
        for key, part in zip(spec._fields, spec, strict=True):
            _fill(message.named_tuple_value.values.add(key=key).value, part)
    elif isinstance(spec, tuple | list):
        sequence = message.list_value if isinstance(spec, list) else message.tuple_value
        sequence.SetInParent()
        for part in spec:
            _fill(sequence.values.add(), part)
    else:
        _fill_leaf(message, spec)


def _fill_leaf(message: Any, spec: Any) -> None:
    tf = tensorflow()
    bounded = isinstance(spec, BoundedArraySpec)
    leaf = message.bounded_tensor_spec_value if bounded else message.tensor_spec_value
    leaf.name = spec.name or ""
    leaf.dtype = tf.as_dtype(spec.dtype).as_datatype_enum
    leaf.shape.CopyFrom(tf.TensorShape(spec.shape).as_proto())
    if bounded:
        leaf.minimum.CopyFrom(tf.make_tensor_proto(spec.minimum))
        leaf.maximum.CopyFrom(tf.make_tensor_proto(spec.maximum))


class _Decoder:
    """Builds only containers and specs, and counts the bytes of a row as it goes."""

    def __init__(self) -> None:
        self._row_bytes = 0

    def decode(self, message: Any) -> Any:
        kind = message.WhichOneof("kind")
        value = getattr(message, kind) if kind else message
        if kind == "none_value":
            return None
        if kind == "dict_value":
            return {key: self.decode(value.fields[key]) for key in sorted(value.fields)}
        if kind == "named_tuple_value":
            record = _named_tuple(value.name, tuple(pair.key for pair in value.values))
            return record(*(self.decode(pair.value) for pair in value.values))
        if kind in ("tuple_value", "list_value"):
            return (list if kind == "list_value" else tuple)(map(self.decode, value.values))
        if kind in ("tensor_spec_value", "bounded_tensor_spec_value"):
            return self._leaf(value, bounded=kind != "tensor_spec_value")
        raise ValueError(f"expected a tensor spec or a container, got {kind or 'nothing'}.")

    def _leaf(self, message: Any, bounded: bool) -> ArraySpec:
        tf = tensorflow()
        if message.shape.unknown_rank:
            raise ValueError(f"the shape of {message.name!r} is unknown.")
        spec = ArraySpec(_sizes(message.shape), tf.as_dtype(message.dtype), message.name or None)
        self._row_bytes += math.prod(spec.shape) * spec.dtype.itemsize
        if self._row_bytes > MAX_ROW_BYTES:
            raise ValueError(f"a row would take more than the limit of {MAX_ROW_BYTES:,} bytes.")
        if not bounded:
            return spec
        bounds = message.minimum, message.maximum
        if any(math.prod(_sizes(b.tensor_shape)) > max(1, math.prod(spec.shape)) for b in bounds):
            raise ValueError(f"a bound of {message.name!r} is larger than its shape {spec.shape}.")
        low, high = map(tf.make_ndarray, bounds)
        return BoundedArraySpec(spec.shape, spec.dtype, low, high, spec.name)


def _sizes(shape: Any) -> list[int]:
    return [axis.size for axis in shape.dim]


@functools.lru_cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """`namedtuple` refuses names that are not identifiers."""
    return collections.namedtuple(name, fields)
