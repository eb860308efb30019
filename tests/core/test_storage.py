import errno
import gc
import os

import pytest

from replay import OutOfGraphReplayBuffer
from tests.helpers import counter, play, run_python


def on_disk(directory, **options):
    return counter(storage="disk", storage_dir=directory, **options)


def test_files_go_with_close_or_with_the_buffer_and_two_buffers_share_a_folder(tmp_path):
    directory = tmp_path / "espace réservé"
    with play(on_disk(directory), [1, 2]) as first:
        second = play(on_disk(directory), [7, 8])
        assert len(list(directory.iterdir())) == 8
        assert (first.sample()["reward"][0], second.sample()["reward"][0]) == (1, 7)
    assert len(list(directory.iterdir())) == 4
    del second
    gc.collect()
    assert not list(directory.iterdir())


def test_the_files_of_a_killed_process_are_cleared_and_others_are_left(tmp_path):
    code = """
        import os, sys, replay
        kept = replay.OutOfGraphReplayBuffer((1,), 1, 9, 1, storage="disk", storage_dir=sys.argv[1])
        os._exit(0)
    """
    run_python(code, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert len(list(tmp_path.iterdir())) == 5
    on_disk(tmp_path).close()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_disk_that_is_too_small_is_an_error_at_the_start(tmp_path):
    with pytest.raises(OSError, match=r"needs 4,000,0\d\d\.\d\d GB of disk space"):
        on_disk(tmp_path, shape=(10**6,), capacity=10**9)
    assert not list(tmp_path.iterdir())


def test_a_quota_that_runs_out_leaves_no_files(tmp_path, monkeypatch):
    sizes = []

    def reserve(handle, offset, size):
        sizes.append(size)
        if len(sizes) == 3:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        os.ftruncate(handle, size)

    monkeypatch.setattr(os, "posix_fallocate", reserve, raising=False)
    with pytest.raises(OSError, match="Cannot keep reward on disk"):
        on_disk(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_buffer_far_larger_than_ram_warns_and_works_while_it_is_nearly_empty():
    with pytest.warns(RuntimeWarning, match=r"needs 705\.\d\d GB of memory|needs 706\.\d\d GB"):
        buffer = OutOfGraphReplayBuffer((84, 84), 4, 10**8, 2)
    assert play(buffer, [1, 2], shape=(84, 84)).sample()["state"][0, 0, 0].tolist() == [0, 0, 0, 1]
