"""Damaged and hostile files: a clean error or the right data, never anything else."""

import errno
import gzip
import os
import pickle
import random
import shutil
import struct
import threading
import tracemalloc

import fsspec.implementations.memory
import numpy as np
import pytest

from replay import OutOfGraphPrioritizedReplayBuffer, checkpoint
from replay.checkpoint import CheckpointMismatchError, DamagedCheckpointError, files
from replay.util.folders import Folder
from tests.checkpoint.test_dopamine_files import buffer_for
from tests.helpers import DATA, assert_same, content, counter, play

ERRORS = (FileNotFoundError, DamagedCheckpointError, CheckpointMismatchError)


@pytest.fixture
def ours(tmp_path):
    """A buffer with other content than the checkpoint has, and what it holds after loading it."""
    saved, used = (counter(OutOfGraphPrioritizedReplayBuffer, 2) for _ in range(2))
    play(saved, range(1, 40), 7, priority=2.0).save(tmp_path, 3)
    return play(used, range(100, 110), priority=1.0), content(saved)


@pytest.fixture
def dopamines(tmp_path):
    for path in (DATA / "dopamine" / "prioritized").glob("*.gz"):
        shutil.copyfile(path, tmp_path / path.name)
    loaded = buffer_for("prioritized")
    loaded.load(tmp_path, 3)
    return play(buffer_for("prioritized"), range(9), shape=(4, 3), priority=1.0), content(loaded)


def mutate(data, generator):
    place, kind = generator.randrange(len(data)), generator.randrange(4)
    if kind == 0:
        return data[:place]
    if kind == 1:
        return data[:place] + generator.randbytes(generator.randint(1, 9)) + data[place + 1 :]
    return data[:place] + bytes([data[place] ^ 1 << generator.randrange(8)]) + data[place + 1 :]


def assert_refused(buffer, directory, name, errors=ERRORS):
    before = content(buffer)
    with pytest.raises(errors) as caught:
        buffer.load(directory, 3, strict=True)
    assert name in str(caught.value)
    assert_same(content(buffer), before)


def test_each_missing_file_is_named(ours, tmp_path):
    for path in list(tmp_path.iterdir()):
        data = path.read_bytes()
        path.unlink()
        assert_refused(ours[0], tmp_path, path.name, FileNotFoundError)
        assert checkpoint.verify(tmp_path, 3) == [f"Missing file: {path}"]
        path.write_bytes(data)


def test_a_file_from_another_save_is_named(ours, tmp_path):
    play(counter(OutOfGraphPrioritizedReplayBuffer, 2), range(5), priority=1.0).save(tmp_path, 4)
    os.replace(tmp_path / "$store$_reward_ckpt.4.gz", tmp_path / "$store$_reward_ckpt.3.gz")
    assert_refused(ours[0], tmp_path, "$store$_reward_ckpt.3.gz")


@pytest.mark.parametrize("kind", ["ours", "dopamines"])
@pytest.mark.slow
def test_fuzzed_files_give_an_error_that_names_them_or_the_right_data(kind, request, tmp_path):
    (buffer, expected), generator, refused = request.getfixturevalue(kind), random.Random(0), 0
    for path in sorted(tmp_path.iterdir()):
        data = path.read_bytes()
        for _ in range(60):
            path.write_bytes(mutate(data, generator))
            if problems := checkpoint.verify(tmp_path, 3):
                assert all(path.name in problem for problem in problems)
                assert_refused(buffer, tmp_path, path.name)
                refused += 1
            else:  # The change hit something like the time in a gzip header.
                buffer.load(tmp_path, 3, strict=True)
                assert_same(content(buffer), expected)
                play(buffer, [1], shape=buffer._observation_shape, priority=1.0)
        path.write_bytes(data)
    assert refused > 300


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_fuzzed_content_inside_valid_gzip_never_breaks_the_buffer(dopamines, tmp_path):
    buffer, generator = dopamines[0], random.Random(1)
    for path in sorted(tmp_path.iterdir()):
        data = path.read_bytes()
        for _ in range(150):
            path.write_bytes(gzip.compress(mutate(gzip.decompress(data), generator)))
            before = content(buffer)
            try:
                buffer.load(tmp_path, 3, strict=True)
            except ERRORS:
                assert_same(content(buffer), before)
            else:
                assert buffer.sample()["state"].shape == (8, 4, 3, 4)
        path.write_bytes(data)


class Mkdir:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("item", ["episode_end_indices", "sum_tree", "$store$_action"])
def test_loading_runs_no_code(item, dopamines, tmp_path):
    payload = Mkdir(str(tmp_path / "ran"))
    with gzip.open(tmp_path / f"{item}_ckpt.3.gz", "wb") as file:
        if item.startswith("$"):
            np.save(file, np.array([payload] * 50), allow_pickle=True)
        else:
            pickle.dump({payload}, file)
    assert_refused(dopamines[0], tmp_path, item, DamagedCheckpointError)
    assert not (tmp_path / "ran").exists()


HUGE = struct.pack("<Q", 2**40)
BOMBS = {
    "rows": ("$store$_terminal", files.encode_header((2**40,), np.dtype(np.uint8))),
    "scalar": ("add_count", files.encode_header((2**40,), np.dtype(np.int64))),
    "header": ("invalid_range", b"\x93NUMPY\x02\x00\xff\xff\xff\xff"),
    "bytes": ("episode_end_indices", b"\x80\x05\x96" + HUGE + b"."),
    "memo": ("episode_end_indices", b"\x80\x04Nr\xff\xff\xff\x7f."),
    "array": ("sum_tree", b"cnumpy\nndarray\n((I1099511627776\nttR."),
    "zeros": ("episode_end_indices", bytes(50_000_000)),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_an_absurd_size_is_refused_before_memory_is_taken(bomb, dopamines, tmp_path):
    item, data = BOMBS[bomb]
    (tmp_path / f"{item}_ckpt.3.gz").write_bytes(gzip.compress(data, 1))
    tracemalloc.start()
    try:
        assert_refused(dopamines[0], tmp_path, item, DamagedCheckpointError)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("raw_size", [0, 129, 2**32 + 128, 2**60])
def test_a_member_whose_size_the_manifest_overstates_is_refused(raw_size, ours, tmp_path):
    listed = files.Manifest.read(Folder(str(tmp_path)), "manifest_ckpt.3.json")
    members = listed.items["$store$_reward"]
    members[1] = members[1]._replace(raw_size=raw_size)
    (tmp_path / "manifest_ckpt.3.json").write_bytes(listed.encode())
    assert_refused(ours[0], tmp_path, "$store$_reward_ckpt.3.gz", DamagedCheckpointError)


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.mark.parametrize("kind", ["ours", "dopamines"])
@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.ENOMEM, "No memory")], ids=repr)
def test_a_lack_of_memory_is_not_called_damage(kind, error, request, tmp_path, monkeypatch):
    buffer = request.getfixturevalue(kind)[0]
    monkeypatch.setattr(files, "read_header", raising(error))
    with pytest.raises(type(error)):
        buffer.load(tmp_path, 3)


def test_a_thread_that_cannot_start_is_not_called_damage(ours, tmp_path, monkeypatch):
    monkeypatch.setattr("replay.core.snapshots.BLOCK_BYTES", 64)  # Enough members for a pool.
    monkeypatch.setattr("replay.checkpoint.files.cores", lambda: 2)
    ours[0].save(tmp_path, 3)
    monkeypatch.setattr(threading.Thread, "start", raising(RuntimeError("can't start new thread")))
    with pytest.raises(OSError, match="Out of memory or of threads"):
        ours[0].load(tmp_path, 3)


def test_a_lost_connection_is_not_called_damage(ours, tmp_path, monkeypatch):
    ours[0].save(url := f"memory://{tmp_path}", 3)
    lost = Exception("Could not connect")  # Clients have classes of their own for this.
    monkeypatch.setattr(fsspec.implementations.memory.MemoryFile, "read", raising(lost))
    with pytest.raises(OSError, match=r"Could not connect: 'memory://"):
        checkpoint.verify(url, 3)
