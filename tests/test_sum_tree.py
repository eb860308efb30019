import math
import pickle
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from replay.sum_tree import SumTree


def tree_of(values, capacity=None):
    tree = SumTree(capacity or len(values))
    for index, value in enumerate(values):
        tree.set(index, value)
    return tree


@pytest.mark.parametrize(("capacity", "sizes"), [(1, [1]), (2, [1, 2]), (5, [1, 2, 4, 8])])
def test_levels_double_up_to_a_power_of_two(capacity, sizes):
    assert [len(level) for level in SumTree(capacity).nodes] == sizes


@given(st.lists(st.integers(0, 9), min_size=1, max_size=40).filter(any), st.integers(0, 63))
def test_a_query_finds_what_a_running_sum_finds(values, sixty_fourths):
    query = sixty_fourths / 64
    expected = np.searchsorted(np.cumsum(values), query * sum(values), side="right")
    assert tree_of(values).sample(query) == expected


def test_the_ends_of_the_range_find_leaves_that_have_mass():
    tree = tree_of([0, 0.1, 0.2, 0.3, 0])
    assert (tree.sample(0.0), tree.sample(1.0)) == (1, 3)


def test_a_bare_sample_uses_the_next_value_of_pythons_generator():
    tree = tree_of([1] * 64)
    random.seed(1)
    expected = int(random.random() * 64)
    random.seed(1)
    assert tree.sample() == expected


def test_each_stratum_gives_one_draw():
    assert tree_of([1] * 32).stratified_sample(32) == list(range(32))


def test_sums_do_not_drift():
    tree, generator = SumTree(8), random.Random(0)
    for _ in range(100_000):
        tree.set(generator.randrange(4), 10 ** generator.uniform(-8, 16))
    for index in range(4):
        tree.set(index, index + 1)
    assert tree._total_priority() == 10
    assert set(tree.stratified_sample(1000)) == {0, 1, 2, 3}
    assert tree.max_recorded_priority > 1e15


def test_bad_input_is_refused_and_changes_nothing():
    with pytest.raises(ValueError, match=r"Sum tree capacity should be positive\. Got: -1"):
        SumTree(-1)
    with pytest.raises(ValueError, match=r"Cannot sample from an empty sum tree\."):
        tree_of([5, 0][1:]).sample()
    tree = tree_of([1, 1, 1])
    with pytest.raises(ValueError, match=r"Sum tree values should be nonnegative\. Got -1"):
        tree.set(0, -1)
    for value in (math.nan, math.inf):
        with pytest.raises(ValueError, match="should be finite"):
            tree.set(0, value)
    for index in (-1, 3):
        with pytest.raises(IndexError):
            tree.set(index, 1)
    with pytest.raises(ValueError, match=r"query_value must be in \[0, 1\]\."):
        tree.sample(1.1)
    assert (tree._total_priority(), tree.max_recorded_priority) == (3, 1)


def test_a_tree_survives_pickling():
    tree = pickle.loads(pickle.dumps(tree_of([1, 7, 2])))
    assert (tree.get(1), tree._total_priority(), tree.max_recorded_priority) == (7, 10, 7)
