"""The front doors besides the main ones, behind the same few calls. Row i is made from i alone."""

import functools

import numpy as np

from replay import drivers, keyed
from replay.frame_memory import ActionReplayMemory

WIDTH = 300  # Large enough to be compressed.


@functools.cache
def frame(number):
    return np.random.default_rng(number).integers(256, size=WIDTH, dtype=np.uint8)


def stack(number):
    return np.stack([frame(number + 1), frame(number + 2)], axis=-1)


class Keyed:
    cls = keyed.ReplayBuffer

    @classmethod
    def build(cls, size=8, **options):
        fields = {"obs": {"shape": (WIDTH, 2), "dtype": np.uint8}, "act": {}, "rew": {}}
        nstep = {"size": 3, "gamma": 0.5, "rew": "rew", "next": "next_obs", "discount": True}
        return cls.cls(size, fields, next_of="obs", stack_compress="obs", Nstep=nstep, **options)

    @staticmethod
    def add(buffer, i):
        buffer.add(obs=stack(i), act=i, rew=i, next_obs=stack(i + 1))

    @staticmethod
    def draw(buffer):
        """The numbers of a batch's rows, once these are seen to be whole."""
        batch = buffer.sample(32)
        numbers = batch["act"].ravel().astype(int).tolist()
        assert (batch["obs"] == list(map(stack, numbers))).all()
        return numbers

    @staticmethod
    def content(buffer):
        sizes = buffer.get_next_index(), buffer.get_current_episode_len()
        return buffer.get_all_transitions(), sizes, buffer.get_stored_size() and buffer.sample(16)


class PrioritizedKeyed(Keyed):
    cls = keyed.PrioritizedReplayBuffer

    @staticmethod
    def add(buffer, i):
        priority = None if i % 3 == 0 else i
        buffer.add(obs=stack(i), act=i, rew=i, next_obs=stack(i + 1), priorities=priority)

    @staticmethod
    def content(buffer):
        return Keyed.content(buffer), buffer.get_max_priority()


class Frames:
    cls = ActionReplayMemory

    @classmethod
    def build(cls, size=8, **options):
        return cls.cls(size, 2, **options)

    @staticmethod
    def add(memory, i):
        memory.append(stack(i), i, i)

    @staticmethod
    def draw(memory):
        states, _, _, actions, _ = memory.sample(32)
        assert (states[..., 0] == [frame(i + 1) for i in actions.tolist()]).all()
        return actions.tolist()

    @staticmethod
    def content(memory):
        return len(memory), len(memory) > 1 and memory.sample(32)


SPEC = {"frame": drivers.ArraySpec((WIDTH,), np.uint8), "number": drivers.ArraySpec((), np.int64)}


def rows(*numbers):
    return {"frame": np.stack(list(map(frame, numbers))), "number": np.array(numbers)}


class Uniform:
    cls = drivers.TFUniformReplayBuffer

    @classmethod
    def build(cls, size=8, **options):
        return cls.cls(SPEC, 2, size // 2, **options)

    @staticmethod
    def add(buffer, i):
        buffer.add_batch(rows(i, i))

    @staticmethod
    def draw(buffer):
        batch, _ = buffer._sample((32,), (1,))  # No tensors: TensorFlow does not survive a fork.
        numbers = batch["number"].ravel().tolist()
        assert (batch["frame"][:, 0] == list(map(frame, numbers))).all()
        return numbers

    @staticmethod
    def content(buffer):
        return buffer._everything(), buffer._num_frames() and buffer._sample((8,), (1,))


def begins(row):
    return row["number"] % 4 == 0


def ends(row):
    return row["number"] % 4 == 3


class Episodic(Uniform):
    cls = drivers.EpisodicReplayBuffer

    @classmethod
    def build(cls, size=8, **options):
        return cls.cls(SPEC, size // 2, False, begins, ends, **options)

    @staticmethod
    def add(buffer, i):
        buffer._add_sequence(rows(i, i + 1), -1, False, i % 2 == 0)

    @staticmethod
    def content(buffer):
        return Uniform.content(buffer), buffer._ids(completed_only=True)


ON_THE_ENGINE = [Keyed, PrioritizedKeyed, Frames, Uniform]
ALL = [*ON_THE_ENGINE, Episodic]


def filled(door, steps=11, **options):
    buffer = door.build(**options)
    for i in range(1, steps + 1):
        door.add(buffer, i)
    return buffer
