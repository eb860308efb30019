"""Checkpoints that Dopamine itself wrote, from 2019 on."""

import gzip
import json
import pickle
import shutil

import numpy as np
import pytest

import replay
from replay import checkpoint
from replay.checkpoint import CheckpointMismatchError
from replay.restore import restore_buffer
from tests.helpers import DATA, assert_same, content, counter

FIXTURES = DATA / "dopamine"
CASES = [
    *((name, 3, "expected.npz") for name in ("uniform_partial", "uniform_wrapped", "timeout")),
    *((name, 3, "expected.npz") for name in ("prioritized", "old_py2_uniform")),
    ("dqn_replay_like", 0, "expected.npz"),
    ("dqn_replay_like", 1, "expected.1.npz"),
    ("dqn_replay_like", 2, "expected.2.npz"),
]


def buffer_for(case, **options):
    params = json.loads((FIXTURES / case / "params.json").read_text())
    kwargs = params["kwargs"] | {"observation_shape": tuple(params["kwargs"]["observation_shape"])}
    return getattr(replay, params["class"])(**kwargs | {"seed": 0} | options)


def write(directory, **arrays):
    for name, array in arrays.items():
        item = name if name in ("add_count", "invalid_range") else f"$store$_{name}"
        with gzip.open(directory / f"{item}_ckpt.3.gz", "wb") as file:
            np.save(file, array)


@pytest.mark.parametrize(("case", "suffix", "file"), CASES)
def test_a_loaded_buffer_gives_the_batches_that_dopamine_gave(case, suffix, file):
    buffer, expected = buffer_for(case), np.load(FIXTURES / case / file)
    buffer.load(FIXTURES / case, suffix, strict=True)
    real = ~np.isin(expected["valid_indices"], expected.get("padding_indices", []))
    valid = expected["valid_indices"][real].tolist()
    assert [slot for slot in range(50) if buffer.is_valid_transition(slot)] == valid
    assert buffer.add_count == expected["add_count"]
    batch = buffer.sample_transition_batch(len(valid), valid)
    for element, array in zip(buffer.get_transition_elements(), batch, strict=True):
        if f"batch_{element.name}" in expected:
            assert_same(array, expected[f"batch_{element.name}"][real])
    assert not buffer._store["observation"][buffer.add_count :].any()
    assert checkpoint.verify(FIXTURES / case, suffix) == []
    assert checkpoint.describe(FIXTURES / case, suffix)["steps"] == len(buffer)
    restored = restore_buffer(FIXTURES / case, suffix, gamma=buffer._gamma)
    assert_same(restored.sample_transition_batch(len(valid), valid), batch)


@pytest.mark.parametrize(
    "case", ["uniform_partial", "uniform_wrapped", "timeout", "old_py2_uniform"]
)
def test_loading_equals_adding_the_same_steps(case):
    loaded, added, inputs = (
        buffer_for(case),
        buffer_for(case),
        np.load(FIXTURES / case / "expected.npz"),
    )
    loaded.load(FIXTURES / case, 3)
    columns = [inputs[f"input_{name}"] for name in ("observation", "action", "reward", "terminal")]
    ends = inputs.get("input_episode_end", np.zeros(len(columns[0])))
    for *row, end in zip(*columns, ends, strict=True):
        added.add(*row, episode_end=end)
    assert (len(loaded), loaded.episode_end_indices) == (len(added), added.episode_end_indices)
    for buffer in (
        loaded,
        added,
    ) * 3:  # The files cannot show whether the oldest rows start an episode.
        buffer.add(np.ones((4, 3)), 0, 0, False)
    assert_same(loaded.sample(200), added.sample(200))


def test_the_sum_tree_loads_under_each_module_path_and_from_python_2(tmp_path):
    expected = np.load(FIXTURES / "prioritized" / "expected.npz")
    shutil.copytree(FIXTURES / "prioritized", tmp_path, dirs_exist_ok=True)
    path = tmp_path / "sum_tree_ckpt.3.gz"
    for source in (None, DATA / "python2_sum_tree.gz"):
        if source:
            shutil.copyfile(source, path)
        buffer = buffer_for("prioritized", alpha=0.5)
        buffer.load(tmp_path, 3)
        assert_same(buffer.sum_tree.nodes[-1], expected["sum_tree_leaves"])
        assert buffer.sum_tree.max_recorded_priority == expected["max_recorded_priority"]


def test_a_missing_reward_file_is_named_and_missing_episode_ends_come_from_terminals(tmp_path):
    shutil.copytree(FIXTURES / "uniform_wrapped", tmp_path, dirs_exist_ok=True)
    (tmp_path / "episode_end_indices_ckpt.3.gz").unlink()
    buffer = buffer_for("timeout")
    buffer.load(FIXTURES / "timeout", 3)
    buffer.load(tmp_path, 3)
    assert buffer.episode_end_indices == set(np.flatnonzero(buffer._store["terminal"]))
    (tmp_path / "$store$_reward_ckpt.3.gz").unlink()
    with pytest.raises(FileNotFoundError, match=r"Missing file: .*_reward_ckpt\.3\.gz"):
        buffer.load(tmp_path, 3)


@pytest.mark.filterwarnings("ignore:.*are dropped")
@pytest.mark.parametrize("capacity", [20, 23, 200])
@pytest.mark.parametrize("case", ["timeout", "uniform_wrapped"])
def test_another_capacity_holds_only_true_transitions(case, capacity):
    def drawn(buffer):
        buffer.load(FIXTURES / case, 3)
        batch = buffer.sample(3000)
        names = ("keys", "state", "reward", "next_state", "discount")
        return {tuple(batch[name][row].tobytes() for name in names) for row in range(3000)}

    whole, other = drawn(buffer_for(case)), drawn(buffer_for(case, replay_capacity=capacity))
    assert other == whole if capacity > 50 else set() < other < whole


def test_with_a_smaller_stack_the_padding_is_still_not_sampled():
    buffer = buffer_for("uniform_partial", stack_size=1)
    with pytest.warns(UserWarning, match="has stack_size=4, but the buffer has 1"):
        buffer.load(FIXTURES / "uniform_partial", 3)
    assert buffer.sample(500)["state"].reshape(500, -1).any(axis=1).all()


def test_arrays_of_another_shape_are_taken_as_they_are_unless_strict(tmp_path):
    arrays = {name: np.full(10, 2.0) for name in ("observation", "action", "reward", "terminal")}
    write(tmp_path, **arrays, add_count=np.array(7), invalid_range=np.ones(10))
    buffer = counter(capacity=5, shape=(84, 84))
    before = content(buffer)
    with pytest.raises(CheckpointMismatchError, match=r"rows of shape \(\)"):
        buffer.load(tmp_path, 3, strict=True)
    assert_same(content(buffer), before)
    with pytest.warns(UserWarning, match="taken as they are"):
        buffer.load(tmp_path, "3")
    assert_same(dict(buffer._store), arrays)
    assert (buffer.add_count, buffer.invalid_range.tolist()) == (7, [1] * 10)
    for use in (buffer.sample, buffer.sample_transition_batch, lambda: buffer.add(0, 0, 0, 0)):
        with pytest.raises(ValueError, match=r"its observation has shape \(10,\)"):
            use()
    counter(capacity=5, shape=(84, 84)).save(tmp_path, 4)
    buffer.load(tmp_path, 4)
    assert_same(content(buffer), before)


def test_another_dtype_is_converted_only_if_nothing_is_lost(tmp_path):
    counters = {"add_count": np.array(2), "invalid_range": np.array([1, 2])}
    columns = {
        "action": np.int32([0] * 4),
        "reward": np.float32([0] * 4),
        "terminal": np.uint8([0] * 4),
    }
    write(tmp_path, observation=np.array([[1.0], [2.0], [0.5], [0.5]]), **columns, **counters)
    with gzip.open(tmp_path / "episode_end_indices_ckpt.3.gz", "wb") as file:
        pickle.dump({np.int64(1)}, file, protocol=3)
    buffer = counter(capacity=4)
    with pytest.warns(UserWarning, match="holds float64, but the buffer stores int32"):
        buffer.load(tmp_path, 3)
    assert (buffer._store["observation"].ravel().tolist(), len(buffer)) == ([1, 2, 0, 0], 1)
    write(tmp_path, add_count=np.array(3))
    with pytest.raises(CheckpointMismatchError, match=r"cannot hold 0\.5"):
        buffer.load(tmp_path, 3)
