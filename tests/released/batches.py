"""What a seed draws from each front door, as a digest of every array.

`python -m tests.released.batches > tests/data/released_batches.json` records them for a release.
"""

import functools
import hashlib
import json

import numpy as np

import replay
from replay import drivers, keyed, offline
from replay.frame_memory import ActionReplayMemory
from tests.helpers import DATA

SHAPE = (20, 16)


def digest(batches):
    def parts(value):
        if isinstance(value, dict):
            value = [(key, value[key]) for key in sorted(value)]
        if isinstance(value, tuple | list):
            return b"".join(map(parts, value))
        array = np.asarray(value)
        return f"{array.dtype}{array.shape}".encode() + array.tobytes()

    return hashlib.sha256(parts(list(batches))).hexdigest()[:16]


def frame(step):
    pixels = np.zeros(SHAPE, np.uint8)
    pixels[step % 20, step % 16] = step % 251 + 1
    return pixels


def main_buffer(prioritized=False, staged=False, **options):
    cls = replay.OutOfGraphPrioritizedReplayBuffer if prioritized else replay.OutOfGraphReplayBuffer
    buffer = cls(SHAPE, 3, 90, 8, 3, 0.5, seed=1, **options)
    source = replay.StagingArea(buffer, 2) if staged else buffer
    for step in range(200):
        stream = step % buffer.num_streams
        # The newest rows, which cannot be drawn yet, hold most of the mass.
        priority = {"priority": 4.0 ** (step % 5)} if prioritized else {}
        buffer.add(frame(step), step % 5, step / 4, step % 17 == 0, stream=stream, **priority)
        if step % 23 == 0:
            buffer.end_episode(frame(-step), stream)
        if step > 40 and step % 7 == 0:
            yield (batch := source.sample())
            yield source.sample_transition_batch(), source.sample_sequences(3, 4)
            if prioritized:
                buffer.update_priorities(batch["keys"], batch["action"] ** 2)


def wrapper():
    with replay.WrappedReplayBuffer(SHAPE, 2, True, 50, 4, seed=2) as wrapped:
        for step in range(80):
            wrapped.add(frame(step), step % 5, step / 4, step % 11 == 0)
            if step > 20 and step % 9 == 0:
                yield wrapped.sample(), dict(wrapped.transition)


def keyed_buffer(prioritized):
    fields = {"obs": {"shape": (2, 3)}, "rew": {}, "done": {}}
    nstep = {"size": 3, "gamma": 0.5, "rew": "rew", "next": "next_obs", "discount": True}
    cls = keyed.PrioritizedReplayBuffer if prioritized else keyed.ReplayBuffer
    buffer = cls(32, fields, next_of="obs", stack_compress="obs", Nstep=nstep, seed=3)
    for step in range(100):
        obs = np.arange(step, step + 3) * [[1], [2]]
        buffer.add(obs=obs, next_obs=obs + np.array([[1], [2]]), rew=step, done=step % 13 == 0)
        if step % 13 == 0:
            buffer.on_episode_end()
        if step > 10 and step % 6 == 0:
            batch = buffer.sample(8)
            batch.pop("weights", None)  # A power, whose last bit depends on the platform.
            yield batch
            if prioritized:
                buffer.update_priorities(batch["indexes"], batch["rew"])


def frame_memory():
    memory = ActionReplayMemory(40, 3, seed=4)
    for step in range(100):
        state = np.dstack([frame(step)] * 3)
        memory.append(state, step % 5, step / 4)
        if step % 9 == 0:
            memory.end_episode(state + 1, step % 2 == 0)
        if step > 10 and step % 6 == 0:
            yield memory.sample(8)


def trajectory_buffer():
    buffer = drivers.TFUniformReplayBuffer(drivers.ArraySpec((), np.int32), 2, 16, seed=5)
    for step in range(40):
        buffer.add_batch(np.int32([step, -step]))
        if step > 5 and step % 6 == 0:
            yield buffer.get_next(4, 3)


def episodic_buffer():
    buffer = drivers.EpisodicReplayBuffer(
        drivers.ArraySpec((), np.int32), 5, False, lambda x: x % 7 == 0, lambda x: x % 7 == 6, 6
    )
    ids = buffer.create_episode_ids(1)
    for step in range(60):
        ids = buffer.add_batch(np.int32([step]), ids)
        if step > 10 and step % 6 == 0:
            yield buffer.get_next(3, 2)


def fixed_buffer():
    folder = DATA / "dopamine" / "dqn_replay_like"
    with offline.FixedReplayBuffer(folder, max_shards=2, swap_period=2, seed=7) as buffer:
        for _ in range(5):
            yield buffer.sample(), buffer.sample_transition_batch()


def mini_batch():
    steps = np.arange(30)
    images = np.stack([frame(step)[None] for step in steps])
    dataset = offline.MDPDataset(images, steps % 3, steps / 4, steps % 10 == 9)
    batch = offline.TransitionMiniBatch(dataset[1].transitions, n_frames=3, n_steps=2, gamma=0.5)
    yield batch.observations, batch.next_observations, batch.next_rewards, batch.terminals


CASES = {
    "uniform": main_buffer,
    "streams": functools.partial(main_buffer, num_streams=3, channels_first=True),
    "compressed and staged": functools.partial(main_buffer, staged=True, storage="compressed"),
    "prioritized": functools.partial(main_buffer, True, beta=1.0),
    "prioritized streams": functools.partial(main_buffer, True, True, num_streams=2, beta=1.0),
    "wrapper": wrapper,
    "keyed": functools.partial(keyed_buffer, False),
    "keyed with priorities": functools.partial(keyed_buffer, True),
    "frame memory": frame_memory,
    "trajectory buffer": trajectory_buffer,
    "episodic buffer": episodic_buffer,
    "fixed buffer": fixed_buffer,
    "mini-batch": mini_batch,
}

if __name__ == "__main__":
    print(json.dumps({name: digest(case()) for name, case in CASES.items()}, indent=1))
