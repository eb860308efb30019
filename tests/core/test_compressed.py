import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from replay import OutOfGraphReplayBuffer
from replay.core.codecs.chunks import USERS
from replay.core.encoded import EncodedColumn
from replay.core.fields import make_field
from tests.helpers import assert_same


def column(size, capacity, streams=1, dtype=np.uint8):
    return EncodedColumn(make_field("x", (size,), dtype), capacity, streams)


@given(
    st.sampled_from([256, 257, 1023, 1030, 5000, 70_001]),
    st.lists(
        st.tuples(st.integers(0, 23), st.sampled_from([-1, 0, 1, 1, 3, 40, 10**5])), max_size=120
    ),
)
def test_any_writes_in_any_order_read_back(size, writes):
    packed, plain = column(size, 24, streams=2), np.zeros((24, size), np.uint8)
    random, frame = np.random.default_rng(size), np.zeros(size, np.uint8)
    for slot, changes in writes:
        places = random.integers(size, size=max(changes, 0))
        frame[places] = random.integers(256, size=len(places))
        frame[-1] += changes == 3
        packed[slot] = plain[slot] = frame if changes >= 0 else 0
    assert_same(np.asarray(packed), plain)
    packed[:] = 0
    assert (
        np.count_nonzero(packed._chunks.table[:99, USERS]) <= 2
    )  # Only the one that each stream is writing to.


def test_floats_keep_their_very_bits():
    rows = np.zeros((4, 100), np.float32)
    rows[1], rows[2], rows[3, 5] = -0.0, np.nan, -0.0
    packed = column(100, 4, dtype=np.float32)
    packed[:] = rows
    assert packed[:].tobytes() == rows.tobytes()


@pytest.mark.parametrize("size", [16, 255, 257, 7056])
@pytest.mark.parametrize(("capacity", "streams"), [(100, 1), (1500, 1), (1500, 8)])
def test_noise_costs_at_most_a_tenth_more(size, capacity, streams):
    packed, plain = (
        OutOfGraphReplayBuffer((size,), 1, capacity, 1, num_streams=streams, storage=storage)
        for storage in ("compressed", "memory")
    )
    random, zeros, most = np.random.default_rng(0), np.zeros(streams, int), 0
    for _ in range(3 * capacity // streams):
        packed.add_batch(
            random.integers(256, size=(streams, size), dtype=np.uint8), zeros, zeros, zeros
        )
        most = max(most, packed.nbytes)
    assert most <= 1.1 * plain.nbytes


def test_memory_is_freed_as_the_ring_overwrites():
    packed, random = column(4000, 2000), np.random.default_rng(0)
    packed[:] = random.integers(256, size=(2000, 4000))
    noisy, frame = packed.nbytes, np.ones(4000, np.uint8)
    for step in range(3 * 2000):
        frame[step % 50] += 1
        packed[step % 2000] = frame
    assert packed.nbytes < noisy / 15


def test_it_indexes_like_an_array():
    plain = np.arange(5 * 300, dtype=np.uint16).reshape(5, 300)
    packed = column(300, 5, dtype=np.uint16)
    packed[...] = plain
    for where in (2, -1, np.int32(3), slice(1, None, 2), [4, 0], [], (slice(2), 7), (1, slice(9))):
        assert_same(packed[where], plain[where])
    with pytest.raises(IndexError):
        packed[5]
