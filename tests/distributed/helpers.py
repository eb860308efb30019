"""Rows that tell where they came from, and ways to wait for and to kill Ray's actors."""

import os
import time

import numpy as np
import psutil

from replay.distributed import ShardedReplayBuffer

PATIENCE = 120  # Only a failing test waits this long.
SETTINGS = {"update_horizon": 2, "gamma": 0.5, "observation_dtype": np.int32, "seed": 0}
SAMPLE = {"replay_capacity": 8000, "num_shards": 2, "num_writers": 4, "prioritized": True}


def sharded(**options):
    """A buffer for `play`, with a stack of 2."""
    return ShardedReplayBuffer((2,), 2, **SETTINGS | {"timeout": PATIENCE} | options)


def play(writer, name, numbers, episode_length=None, **options):
    """Step i of writer `name` has the frame (name, i) and reward i. Neither may be 0."""
    for number in numbers:
        terminal = episode_length is not None and number % episode_length == 0
        writer.add([name, number], 0, float(number), terminal, **options)
    return writer


def steps_of(batch):
    """The (name, number) of each sample."""
    return list(map(tuple, batch["state"][..., -1].tolist()))


def assert_windows_are_whole(batch):
    """Each stack and each next state shows consecutive frames of one writer, or padding."""
    (older, newer), later = np.moveaxis(batch["state"], -1, 0), batch["next_state"][..., -1]
    assert ((older == newer - [0, 1]).all(axis=1) | ~older.any(axis=1)).all()
    goes_on = batch["terminal"] == 0
    length = np.where(batch["discount"] == 0.5, 1, 2)
    assert (later[:, 0] == newer[:, 0])[goes_on].all()
    assert (later[:, 1] == newer[:, 1] + length)[goes_on].all()
    assert (batch["reward"] == newer[:, 1] + (length - 1) * (newer[:, 1] + 1) / 2)[goes_on].all()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.02)


def process_of(actor):
    import ray

    return psutil.Process(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())))


def kill(process):
    process.kill()
    wait_until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)


def kill_shard(buffer, shard):
    kill(process_of(buffer._fleet.links[shard].actor))


def write_sample(folder):
    """Wrote `tests/data/sharded_buffer_1`, which is never written again."""
    with sharded(**SAMPLE | {"replay_capacity": 64}, alpha=0.5, beta=0.25) as buffer:
        for stream in range(4):
            play(buffer, stream + 1, range(1, 4 + stream), 3, priority=stream + 1.0, stream=stream)
        buffer.save(folder, 0)
