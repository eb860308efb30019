"""Trees and sealed JSON, through each of the formats that use them."""

import json

import ml_dtypes
import numpy as np
import pytest

from agents.runs import archive
from replay.checkpoint import trees
from replay.util import sealed
from tests.helpers import run_python

DTYPES = [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4, ">f4", "m8[s]", "U3", "i2,f4"]


def through_a_checkpoint(tree, _):
    records = []
    text = json.dumps(trees.encode(tree, records))
    return trees.decode(json.loads(text), bytearray().join(records))


def through_an_archive(tree, folder):
    archive.write(folder / "a.npz", tree)
    return archive.read(folder / "a.npz")


@pytest.mark.parametrize("through", [through_a_checkpoint, through_an_archive])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_arrays_keep_their_values_shapes_and_dtypes(through, dtype, tmp_path):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    tree = {(1, "key"): (array.T, array[:, ::2], array[0, 0, ...]), None: array[:0]}
    assert repr(through(tree, tmp_path)) == repr(tree)


def test_only_an_archive_tells_lists_from_tuples_and_keeps_numpys_scalars(tmp_path):
    tree = [np.int8(3), (ml_dtypes.bfloat16(0.25),)]
    assert repr(through_a_checkpoint(tree, tmp_path)) == "(3, (0.25,))"
    first, (second,) = result = through_an_archive(tree, tmp_path)
    assert (result, type(first), type(second)) == (tree, np.int8, ml_dtypes.bfloat16)


def test_bfloat16_comes_back_in_a_process_that_has_not_met_it():
    code = "from replay.util import trees; print(trees.dtype_named('bfloat16'))"
    assert run_python(code) == "bfloat16\n"


@pytest.mark.parametrize("part", [None, "content"])
def test_a_seal_survives_other_line_endings_and_number_keys_but_no_edit(part):
    data = sealed.dumps({"content": {9: "nine", 10: "ten"}}, part)
    windows = b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")
    assert sealed.loads(windows, part) == {"content": {"9": "nine", "10": "ten"}}
    for edited in data.replace(b"nine", b"nina"), b"[]", b"{}":
        with pytest.raises(ValueError, match="checksum"):
            sealed.loads(edited, part)
