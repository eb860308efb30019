"""Large gathers, which two threads share."""

import gc
import threading

import numpy as np
import pytest

from replay import OutOfGraphReplayBuffer
from replay.core import helper
from tests.helpers import run_python

FRAMES = np.random.default_rng(0).integers(256, size=(40, 96, 96), dtype=np.uint8)


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(helper, "_cores", lambda: 2)


def filled(**options):
    buffer = OutOfGraphReplayBuffer((96, 96), 4, 100, 65, seed=0, **options)
    for step, frame in enumerate(FRAMES):
        buffer.add(frame, step, 0, False)
    return buffer


def started_by(work):
    before = set(threading.enumerate())
    work()
    return set(threading.enumerate()) - before


@pytest.mark.parametrize("storage", ["memory", "compressed"])
@pytest.mark.parametrize("channels_first", [False, True])
def test_both_halves_of_a_large_batch_are_right(storage, channels_first):
    padded = np.concatenate([np.zeros((3, 96, 96), np.uint8), FRAMES])
    with filled(storage=storage, channels_first=channels_first) as buffer:
        for _ in range(10):
            batch = buffer.sample()
            for name, on in ("state", 0), ("next_state", 1):
                stacks = padded[batch["action"][:, None] + on + np.arange(4)]
                assert np.array_equal(
                    np.moveaxis(batch[name], 1 if channels_first else 3, 1), stacks
                )


def test_only_a_large_batch_starts_the_thread_and_close_ends_it():
    buffer = filled()
    assert not started_by(lambda: buffer.sample(8))
    (thread,) = started_by(buffer.sample)
    buffer.close()
    assert not thread.is_alive()
    assert not started_by(buffer.sample)


def test_the_thread_ends_with_a_dropped_buffer():
    buffer = filled()
    (thread,) = started_by(buffer.sample)
    del buffer
    gc.collect()
    thread.join(10)
    assert not thread.is_alive()


def test_a_forked_child_samples_and_both_processes_exit():
    printed = run_python("""
        import os, replay
        buffer = replay.OutOfGraphReplayBuffer((1 << 16,), 1, 9, 64)
        buffer.add([1] * (1 << 16), 0, 0, True)
        buffer.sample()
        if os.fork():
            os.wait()
        print(buffer.sample()["state"].min())
    """)
    assert printed == "1\n1\n"
