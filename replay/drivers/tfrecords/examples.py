"""A row as a `tf.train.Example`, with one feature for each leaf.

float32 is a float list and int64 an int64 list. Any other dtype is one value of raw little-endian
bytes, or with `compress_image` a JPEG if it is a uint8 image.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from replay.core.fields import Field
from replay.drivers.bridge import tensorflow
from replay.drivers.tfrecords.spec_file import MAX_ROW_BYTES

# A further feature, on a row that is not FIRST and does not follow the record before it.
# TF-Agents reads only the features that the spec names.
GAP = "__gap__"


def require_supported(fields: Sequence[Field]) -> None:
    for field in fields:
        if field.dtype.kind not in "biuf" or field.name == GAP:
            raise ValueError(
                f"A record file holds bools, integers and floats under any name but {GAP}; got "
                f"{field.name!r} of dtype {field.dtype}."
            )
    if (size := sum(field.nbytes for field in fields)) > MAX_ROW_BYTES:
        raise ValueError(f"A row takes {size:,} bytes; the limit is {MAX_ROW_BYTES:,}.")


def is_image(field: Field) -> bool:
    return field.dtype == np.uint8 and len(field.shape) == 3 and field.shape[2] in (1, 3)


def encode(fields: Sequence[Field], values: Sequence[Any], quality: int | None, gap: bool) -> bytes:
    """One row's record. Images become JPEGs of that `quality`, if there is one."""
    tf = tensorflow()
    example = tf.train.Example()
    features = example.features.feature
    for field, value in zip(fields, values, strict=True):
        if field.dtype == np.float32:
            features[field.name].float_list.value.extend(value.reshape(-1).tolist())
        elif field.dtype == np.int64:
            features[field.name].int64_list.value.extend(value.reshape(-1).tolist())
        elif quality is not None and is_image(field):
            jpeg = tf.io.encode_jpeg(value, quality=quality)
            features[field.name].bytes_list.value.append(jpeg.numpy())
        else:
            raw = np.asarray(value, field.dtype.newbyteorder("<"))
            features[field.name].bytes_list.value.append(raw.tobytes())
    if gap:
        features[GAP].int64_list.value.append(1)
    return example.SerializeToString(deterministic=True)


def decode(
    fields: Sequence[Field], records: Any, compress_image: bool
) -> tuple[tuple[Any, ...], Any]:
    """The tensors `[N, *shape]` of N records, and which of them follow a gap."""
    tf = tensorflow()
    wanted = {field.name: _feature(field) for field in fields if field.nbytes}
    wanted |= _gap_feature()
    parsed = tf.io.parse_example(records, wanted)
    columns = []
    for field in fields:
        if not field.nbytes:
            columns.append(tf.zeros((tf.size(records), *field.shape), field.dtype))
        elif field.dtype in (np.float32, np.int64):
            columns.append(parsed[field.name])
        else:
            unpack = _from_jpeg if compress_image and is_image(field) else _from_raw
            columns.append(unpack(field, parsed[field.name]))
    return tuple(columns), parsed[GAP] != 0


def follows_gap(record: Any) -> Any:
    return tensorflow().io.parse_single_example(record, _gap_feature())[GAP] != 0


def _gap_feature() -> dict[str, Any]:
    tf = tensorflow()
    return {GAP: tf.io.FixedLenFeature((), tf.int64, default_value=0)}


def _feature(field: Field) -> Any:
    tf = tensorflow()
    if field.dtype in (np.float32, np.int64):
        return tf.io.FixedLenFeature(field.shape, tf.as_dtype(field.dtype))
    return tf.io.FixedLenFeature((), tf.string)


def _from_raw(field: Field, values: Any) -> Any:
    tf = tensorflow()
    hint = " If it was written with compress_image, read it so." if is_image(field) else ""
    problem = f"{field.name} does not have the {field.nbytes} bytes of its spec.{hint}"
    with _requiring(tf.strings.length(values) == field.nbytes, problem):
        octets = tf.reshape(tf.io.decode_raw(values, tf.uint8), (-1, field.dtype.itemsize))
    items = octets != 0 if field.dtype.kind == "b" else tf.bitcast(octets, field.dtype)
    return tf.reshape(items, (-1, *field.shape))


def _from_jpeg(field: Field, values: Any) -> Any:
    tf = tensorflow()

    def image(value: Any) -> Any:
        problem = f"{field.name} is not a JPEG of shape {field.shape}."
        with _requiring(tf.io.is_jpeg(value), f"{problem} Read it without compress_image."):
            shape = tf.io.extract_jpeg_shape(value)
        with _requiring(shape == field.shape, problem):
            return tf.ensure_shape(tf.io.decode_jpeg(value), field.shape)

    return tf.map_fn(image, values, fn_output_signature=tf.uint8)


def _requiring(conditions: Any, problem: str) -> Any:
    tf = tensorflow()
    return tf.control_dependencies([tf.Assert(tf.reduce_all(conditions), [problem])])
