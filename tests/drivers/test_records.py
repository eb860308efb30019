"""Specs, time steps, rows and transitions, on arrays and on tensors."""

import numpy as np
import pytest
import tensorflow as tf

from replay import drivers
from replay.drivers import ArraySpec, BoundedArraySpec, Trajectory
from tests.drivers.mocks import CYCLE, plain, row_spec

FIRST, MID, LAST = 0, 1, 2


def traced(function):
    """Calls `function` in a graph that knows the ranks of its tensors, but none of their sizes."""

    def call(rows, *others):
        specs = tf.nest.map_structure(lambda x: tf.TensorSpec([None] * x.ndim, x.dtype), rows)
        return tf.function(lambda given: function(given, *others), input_signature=[specs])(rows)

    return call


def on_tensors(function):
    return lambda rows, *others: function(tf.nest.map_structure(tf.constant, rows), *others)


@pytest.fixture(params=[lambda f: f, on_tensors, traced], ids=["arrays", "tensors", "traced"])
def mode(request):
    return request.param


def window(step_types, rewards, discounts=None, next_step_types=None):
    """A batch of one window, whose observations are 10, 11, ..."""
    count = len(step_types)
    return Trajectory(
        np.array([step_types], np.int32),
        {"seen": np.arange(10, 10 + count)[None]},
        np.arange(20, 20 + count)[None],
        (),
        np.array([next_step_types or [*step_types[1:], MID]], np.int32),
        np.array([rewards], np.float32),
        np.array([discounts or [1] * count], np.float32),
    )


def test_fields_keep_their_order():
    assert drivers.TimeStep._fields == ("step_type", "reward", "discount", "observation")
    assert drivers.PolicyStep(1) == (1, (), ())
    assert drivers.Transition._fields == ("time_step", "action_step", "next_time_step")
    assert Trajectory._fields == (
        *("step_type", "observation", "action", "policy_info"),
        *("next_step_type", "reward", "discount"),
    )


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (drivers.restart, (FIRST, 0, 1)),
        (lambda seen: drivers.transition(seen, 2), (MID, 2, 1)),
        (lambda seen: drivers.transition(seen, 2, 0.5), (MID, 2, 0.5)),
        (lambda seen: drivers.termination(seen, 2), (LAST, 2, 0)),
        (lambda seen: drivers.truncation(seen, 2), (LAST, 2, 1)),
    ],
)
def test_time_step_builders(build, expected, mode):
    step = mode(build)(np.array(7))
    assert plain(step) == (*expected, 7)
    assert [np.asarray(part).dtype for part in step[:3]] == [np.int32, np.float32, np.float32]
    assert plain([step.is_first(), step.is_mid(), step.is_last()]).index(True) == expected[0]


def test_time_step_builders_follow_a_batch(mode):
    rewards = np.array([1, 2], np.float32)
    step = mode(lambda both: drivers.termination(both, both))(rewards)
    assert plain(step) == ([LAST, LAST], [1, 2], [0, 0], [1, 2])
    assert plain(mode(lambda seen: drivers.restart(seen, 2))(rewards))[:3] == (
        [0, 0], [0, 0], [1, 1],
    )  # fmt: skip


def test_a_vector_reward_is_not_taken_for_a_batch():
    assert plain(drivers.transition(np.zeros(3), [1, 10]))[:3] == (MID, [1, 10], 1)
    assert plain(drivers.transition(np.zeros(2), [1, 10], outer_dims=()))[:3] == (MID, [1, 10], 1)
    spec = {"both": ArraySpec((2,), np.float32)}
    assert plain(drivers.restart(0, reward_spec=spec).reward) == {"both": [0, 0]}


@pytest.mark.parametrize(
    ("build", "step_types", "claims"),
    [
        (drivers.first, (0, 1), {"is_first"}),
        (drivers.mid, (1, 1), {"is_mid"}),
        (drivers.last, (1, 2), {"is_last"}),
        (drivers.single_step, (0, 2), {"is_first", "is_last"}),
        (drivers.boundary, (2, 0), {"is_boundary"}),
    ],
)
def test_row_builders(build, step_types, claims, mode):
    row = mode(lambda ones: build({"x": ones}, ones, (), ones, ones))(np.ones(2))
    assert plain((row.step_type, row.next_step_type)) == tuple([kind] * 2 for kind in step_types)
    assert np.asarray(row.step_type).dtype == np.int32
    assert np.asarray(row.reward).dtype == np.asarray(row.discount).dtype == np.float32
    names = "is_first", "is_mid", "is_last", "is_boundary"
    assert {name for name in names if np.all(getattr(row, name)())} == claims


def test_the_reward_of_a_row_follows_its_action():
    steps = drivers.transition(1, 5, 0.5), drivers.PolicyStep(2, 9, 4), drivers.termination(3, 1)
    assert plain(drivers.from_transition(*steps)) == CYCLE[1]


def test_to_transition_pairs_each_column_with_the_next(mode):
    rows = window([FIRST, MID, LAST, FIRST], [1, 2, 0, 4], [1, 0, 1, 1])
    assert plain(mode(drivers.to_transition)(rows)) == (
        ([[FIRST, MID, LAST]], [[0, 0, 0]], [[0, 0, 0]], {"seen": [[10, 11, 12]]}),
        ([[20, 21, 22]], (), ()),
        ([[MID, LAST, FIRST]], [[1, 2, 0]], [[1, 0, 1]], {"seen": [[11, 12, 13]]}),
    )


def test_to_transition_takes_the_next_rows_if_given():
    now, then = (Trajectory(*map(np.array, row)) for row in CYCLE[:2])
    assert plain(drivers.to_transition(now, then)) == ((0, 0, 0, 0), (1, (), 2), (1, 1, 1, 1))


def test_to_transition_spec():
    spec = row_spec()
    time_step = drivers.time_step_spec(spec.observation)
    assert drivers.to_transition_spec(spec) == (
        time_step, (spec.action, (), spec.policy_info), time_step,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("rows", "step_type", "expected"),
    [
        pytest.param(window([0, 1, 1, 1], [1, 2, 3, 4]), FIRST, (MID, 2.75, 0.25, 13), id="whole"),
        pytest.param(window([0, 1], [1, 2], [0.5, 1]), FIRST, (MID, 1, 0.5, 11), id="one step"),
        pytest.param(
            window([1, 1, 1], [1, 2, 9], [0.5, 0.5, 1]), MID, (MID, 1.5, 0.125, 12), id="discounts"
        ),
        pytest.param(
            window([0, 1, 2, 0, 1], [1, 2, 0, 100, 100]), FIRST, (LAST, 2, 0.5, 12), id="time limit"
        ),
        pytest.param(
            window([1, 2, 0, 1], [1, 0, np.inf, 9], [0, 1, 1, 1]), MID, (LAST, 1, 0, 11), id="end"
        ),
        pytest.param(window([2, 0, 1], [0, 100, 100]), LAST, (FIRST, 0, 0, 11), id="boundary"),
        pytest.param(
            window([1, 1, 0, 1], [1, 2, 100, 100], next_step_types=[1, 1, 1, 1]),
            MID,
            (MID, 1, 1, 11),
            id="reset by the caller",
        ),
        pytest.param(
            window([1, 0, 1], [1, 100, 100], next_step_types=[1, 1, 1]),
            LAST,
            (MID, 0, 0, 11),
            id="reset at once",
        ),
    ],
)
def test_an_n_step_window_stays_in_its_episode(rows, step_type, expected, mode):
    now, action, then = plain(mode(drivers.to_n_step_transition)(rows, 0.5))
    assert (now.step_type, now.observation, action) == ([step_type], {"seen": [10]}, ([20], (), ()))
    assert np.isnan([now.reward, now.discount]).all()
    assert (*then[:3], then.observation["seen"]) == tuple([value] for value in expected)


def test_each_window_of_a_batch_has_its_own_length_and_vector_rewards_sum_by_item(mode):
    both = window([0, 1, 1], [0, 0, 0]), window([1, 2, 0], [0, 0, 0])
    rows = tf.nest.map_structure(lambda *leaves: np.concatenate(leaves), *both)
    rewards = np.array([[[1, 10], [2, 20], [9, 9]], [[1, 10], [0, 0], [9, 9]]], np.float32)
    then = mode(drivers.to_n_step_transition)(rows.replace(reward={"r": rewards}), 0.5)[2]
    assert plain(then) == ([MID, LAST], {"r": [[2, 20], [1, 10]]}, [0.5, 1], {"seen": [12, 11]})
    assert np.asarray(then.reward["r"]).dtype == np.asarray(then.discount).dtype == np.float32


@pytest.mark.parametrize(
    "convert", [drivers.to_transition, lambda rows: drivers.to_n_step_transition(rows, 0.9)]
)
def test_transitions_need_two_columns(convert):
    with pytest.raises(ValueError, match=r"T >= 2, but step_type has shape \(1, 1\)"):
        convert(window([FIRST], [1]))


def test_specs_go_to_tensor_specs_and_back():
    spec = {
        "pair": (ArraySpec((2,), np.uint8, "a"), [BoundedArraySpec((2,), "float32", [0, 1], 2)]),
        "nothing": (),
    }
    tensors = drivers.from_spec(spec)
    assert tensors["pair"][0] == drivers.TensorSpec((2,), tf.uint8, "a")
    assert tensors["pair"][1] == [drivers.BoundedTensorSpec((2,), tf.float32, [0, 1], 2)]
    assert drivers.from_spec(tensors) == tensors
    assert drivers.to_array_spec(tensors) == spec
    assert isinstance(drivers.time_step_spec(tensors).reward, tf.TensorSpec)


def test_bounds_default_to_the_dtype_and_take_part_in_equality():
    wide = BoundedArraySpec.from_spec(ArraySpec((), np.int64))
    assert (wide.minimum, wide.maximum) == (-(2**63), 2**63 - 1)
    assert wide == BoundedArraySpec((), np.int64, -np.inf, np.inf, "named")
    assert wide != BoundedArraySpec((), np.int64, 0)
    assert wide != ArraySpec.from_spec(wide)
    narrow = BoundedArraySpec((), np.int32, 1, 2)
    values = np.int32(2), np.int32(3), np.int64(2), np.ones(1, np.int32)
    assert list(map(narrow.check_array, values)) == [True, False, False, False]


def test_a_bad_spec_is_refused():
    with pytest.raises(ValueError, match="minimum must not exceed maximum"):
        BoundedArraySpec((), np.int32, 2, 1)
    with pytest.raises(ValueError, match=r"does not broadcast to \(2,\)"):
        BoundedArraySpec((2,), np.int32, [0, 0, 0], 1)
    with pytest.raises(ValueError, match="Every size of a spec must be known"):
        drivers.to_array_spec(tf.TensorSpec([None]))
    with pytest.raises(TypeError, match="Expected an ArraySpec or a TensorSpec"):
        drivers.from_spec({"x": 3})
