import collections
import gzip
import json
import pickle
import shutil
import sys
import uuid

import numpy as np
import pytest

from replay import OutOfGraphPrioritizedReplayBuffer, ReplayElement, StagingArea, checkpoint
from replay.checkpoint import CheckpointMismatchError
from replay.restore import restore_buffer
from tests.checkpoint import samples
from tests.helpers import DATA, assert_same, content, counter, play, run_python


class Schedule:
    def __init__(self, value):
        self.value = value


def names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_the_files_are_dopamines_seven_and_three_that_do_not_end_in_gz(tmp_path):
    directory = tmp_path / "new folder" / "été"
    buffer = play(counter(stack_size=2), range(1, 6), 3)
    buffer._store["reward"][20:] = 77
    buffer.save(directory, 3)
    assert [name.replace("_ckpt.3", "") for name in names(directory)] == [
        *(f"$store$_{name}.gz" for name in ("action", "observation", "reward", "terminal")),
        *("add_count.gz", "episode_end_indices.gz", "flags.bin", "invalid_range.gz"),
        *("manifest.json", "state.bin"),
    ]
    with gzip.open(directory / "$store$_reward_ckpt.3.gz") as file:
        assert np.load(file).tolist() == [0, 1, 2, 3, 0, 4, 5] + [0] * 25
    with gzip.open(directory / "episode_end_indices_ckpt.3.gz") as file:
        assert pickle.load(file) == {3}


@pytest.mark.parametrize("level", [0, 3, 9])
@pytest.mark.parametrize("storage", ["memory", "compressed"])
@pytest.mark.filterwarnings("ignore:.*saves only")  # Every byte of these frames changes.
def test_columns_of_many_members_and_streams_load_over_a_used_buffer(level, storage, tmp_path):
    options = {"capacity": 90, "shape": (30_000,), "num_streams": 3, "storage": storage}
    saved, loaded = counter(compression_level=level, **options), counter(**options)
    for stream, steps in enumerate((47, 0, 11)):
        play(saved, range(1, 1 + steps), 9, (30_000,), stream=stream)
        play(loaded, range(100, 140), 9, (30_000,), stream=stream)
    saved.save(tmp_path, 0)
    loaded.load(tmp_path, "0")
    assert_same(content(loaded), content(saved))


def test_rows_that_were_never_written_are_not_compressed_again(tmp_path, monkeypatch):
    sizes, deflate = [], checkpoint.writer.deflate
    monkeypatch.setattr(
        checkpoint.writer, "deflate", lambda *a: sizes.append(len(a[0])) or deflate(*a)
    )
    play(counter(capacity=50_000, shape=(2000,)), [1], shape=(2000,)).save(tmp_path, 0)
    assert sum(sizes) < 5e6  # Of 400 MB.


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [6, 7, 8, 9]),
        ({"checkpoint_duration": 1}, [9]),
        ({"checkpoint_duration": 2, "keep_every": 3}, [0, 3, 6, 8, 9]),
        ({"checkpoint_duration": None}, range(10)),
    ],
)
def test_old_checkpoints_go_and_the_kept_ones_are_whole(options, kept, tmp_path):
    (tmp_path / "weights_ckpt.1.gz").write_text("not the buffer's")
    buffer = counter(**options)
    buffer.note = "its own"
    for number in range(10):
        play(buffer, [number]).save(tmp_path, number)
    assert checkpoint.list_checkpoints(tmp_path) == list(kept)
    assert len(names(tmp_path)) == 11 * len(kept) + 1
    assert not any(checkpoint.verify(tmp_path, number) for number in kept)
    checkpoint.remove(tmp_path, 9)
    assert len(names(tmp_path)) == 11 * (len(kept) - 1) + 1


def test_saving_a_number_again_leaves_nothing_of_the_first_save(tmp_path):
    counter(extra_storage_types=[ReplayElement("a/b", (), int)]).save(tmp_path, 0)
    counter(num_streams=2).save(tmp_path, 0)
    assert len(names(tmp_path)) == 7


def test_public_attributes_are_saved_and_restored(tmp_path):
    values = {
        "number": 4,
        "text": "naïve",
        "table": np.arange(6.0).reshape(2, 3).T,
        "mixed": {"a": [np.float32(1.5), np.arange(2, dtype=">i2")], "b": (None, {1}, b"x")},
        "recent": collections.deque([1, 2], maxlen=5),
    }
    saved, loaded = counter(), counter()
    vars(saved).update(values, schedule=Schedule(0.5), _private=1)
    vars(loaded).update(dict.fromkeys(values), schedule=Schedule(1.0), _private=2)
    saved.save(tmp_path, 0)
    loaded.load(tmp_path, 0)
    assert repr({name: getattr(loaded, name) for name in values}) == repr(
        pickle.loads(pickle.dumps(values, protocol=4))
    )
    assert (loaded.schedule.value, loaded._private) == (0.5, 2)
    loaded.schedule = None
    advice = r"schedule_ckpt.*\.Schedule.*set the buffer's 'schedule'"
    with pytest.raises(checkpoint.CheckpointMismatchError, match=advice):
        loaded.load(tmp_path, 0)


def test_an_attribute_that_cannot_be_saved_is_named_before_anything_is_written(tmp_path):
    buffer = counter()
    buffer.hook = lambda: None
    with pytest.raises(TypeError, match="attribute 'hook' cannot be saved"):
        buffer.save(tmp_path, 0)
    assert not names(tmp_path)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"shape": (2,)}, r"rows of shape \(1,\), but the buffer's observation has shape \(2,\)"),
        ({"action_dtype": np.int64}, "holds int32, but the buffer stores int64"),
        ({"num_streams": 2}, "has num_streams=1, but the buffer has 2"),
        ({"stack_size": 3}, "has stack_size=1, but the buffer has 3"),
        (
            {"shape": {"image": (1,)}},
            r"for observation, but the buffer has \['observation.image'\]",
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(options, text, tmp_path):
    play(counter(), range(9)).save(tmp_path, 0)
    buffer = counter(**options)
    before = content(buffer)
    with pytest.raises(CheckpointMismatchError, match=text):
        buffer.load(tmp_path, 0, strict=True)
    assert_same(content(buffer), before)


def test_a_smaller_capacity_warns_of_the_rows_that_it_drops(tmp_path):
    play(counter(), range(20)).save(tmp_path, 0)
    buffer = counter(capacity=8, update_horizon=2, gamma=0.5)
    with pytest.warns(UserWarning, match="The oldest 12 are dropped"):
        buffer.load(tmp_path, 0)
    assert sorted(buffer._store["reward"]) == list(range(12, 20))


def test_beta_and_the_largest_priority_are_restored(tmp_path):
    saved, loaded = (counter(OutOfGraphPrioritizedReplayBuffer, capacity=2) for _ in range(2))
    play(play(saved, [1], priority=9.0), [2, 3], priority=1.0).beta = 0.75
    saved.save(tmp_path, 0)
    loaded.load(tmp_path, 0)
    assert (loaded.beta, loaded.sum_tree.max_recorded_priority) == (0.75, 9)


def test_a_manifest_with_a_bom_and_crlf_loads_and_one_from_the_future_says_so(
    tmp_path, monkeypatch
):
    play(counter(), range(9)).save(tmp_path, 0)
    path = tmp_path / "manifest_ckpt.0.json"
    assert json.loads(path.read_text())["version"] == 3
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert len(restore_buffer(tmp_path, 0)) == 9
    with monkeypatch.context() as patch:
        manifest = checkpoint.files.Manifest
        patch.setattr(checkpoint.writer, "Manifest", lambda *fields: manifest(*fields, 4))
        counter().save(tmp_path, 0)
    with pytest.raises(CheckpointMismatchError, match=r"format version 4.*Upgrade"):
        counter().load(tmp_path, 0)


def test_a_url_goes_through_fsspec():
    url = f"memory://{uuid.uuid4()}/run [1]"
    saved, loaded = counter(checkpoint_duration=2), counter()
    for number in (0, 1, 2, 2):
        play(saved, range(number, 9)).save(url, number)
    loaded.load(url, 2)
    assert_same(content(loaded), content(saved))
    assert (checkpoint.list_checkpoints(url), checkpoint.verify(url, 1)) == ([1, 2], [])
    with pytest.raises(FileNotFoundError, match="Missing file: memory://"):
        loaded.load(url, 0)


def test_a_url_without_fsspec_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ImportError, match="'remote' extra"):
        counter().save("memory://run", 0)


def test_describe_counts_steps_episodes_and_whole_returns(tmp_path):
    buffer = play(counter(stack_size=2, capacity=12), range(1, 12), 3)
    buffer.end_episode([50])
    buffer.save(tmp_path, 4)
    found = checkpoint.describe(tmp_path, 4)
    assert found["fields"]["observation"] == {"shape": [1], "dtype": "int32"}
    assert [found[key] for key in ("rows", "steps", "episodes", "stack_size")] == [12, 8, 3, 2]
    assert found["returns"] == {"mean": 20, "min": 15, "max": 24}
    assert json.loads(json.dumps(found)) == found


@pytest.mark.parametrize("name", samples.BUILDERS)
def test_checkpoints_of_format_1_still_open_whole(name, tmp_path):
    shutil.copytree(DATA / "format_1" / name, tmp_path, dirs_exist_ok=True)
    assert checkpoint.verify(tmp_path, 0) == []
    with StagingArea(restore_buffer(tmp_path, 0)) as area:
        area.memory.load(tmp_path, 0)
        with np.load(tmp_path / "expected.npz") as expected:
            found = samples.observed(area)
            # What a generator's state draws next is promised only within a release.
            assert_same(found, {n: array for n, array in expected.items() if "next." not in n})


@pytest.mark.parametrize("storage", ["memory", "compressed"])
@pytest.mark.slow
def test_saving_and_loading_a_gigabyte_takes_no_second_copy(storage, tmp_path):
    code = """
        import sys, numpy as np, psutil, replay
        from benchmarks.harness import peak_memory
        buffer = replay.OutOfGraphReplayBuffer((100, 100), 1, 100_000, 1, storage=sys.argv[2])
        frame = np.ones((100, 100), np.uint8)
        for step in range(100_000):
            frame[step % 100] = step % 251
            buffer.add(frame, 0, 0, False)
        before = psutil.Process().memory_info().rss
        for work in (buffer.save, buffer.load):
            print(peak_memory(lambda: work(sys.argv[1], 0))[1] - before)

        def lap_a_background_save():
            future = buffer.save(sys.argv[1], 1, wait=False)
            for _ in range(100_000):
                buffer.add(frame, 0, 0, False)
            future.result()

        replay.checkpoint.remove(sys.argv[1], 0)  # Or else it would be over at once.
        print(peak_memory(lap_a_background_save)[1] - before)
    """
    saving, loading, background = map(int, run_python(code, tmp_path, storage).split())
    assert max(saving, loading) < 128e6
    assert background < 256e6
