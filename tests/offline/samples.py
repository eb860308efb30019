"""Episodes, datasets, shards and policies with recognisable content."""

import numpy as np

from replay import OutOfGraphReplayBuffer
from replay.offline import Episode, MDPDataset, TransitionMiniBatch, shards

FIELDS = (
    *("observations", "actions", "rewards"),
    *("next_observations", "next_actions", "next_rewards", "terminals", "n_steps"),
)


def example(terminal=True, offset=0, rewards=(10, 20, 30, 40)):
    """Observations 1 to 4, and actions 0, 1, 0, 1."""
    return Episode((1,), 2, np.arange(1, 5)[:, None] + offset, [0, 1, 0, 1], rewards, terminal)


def numbered(lengths=(4, 3, 5), terminals=(True, False, True), shape=(2,), continuous=False):
    """Row i has an observation full of i + 1, and the reward i + 1 unless it starts an episode."""
    numbers, lasts = np.arange(1, sum(lengths) + 1), np.cumsum(lengths) - 1
    observations = np.multiply.outer(numbers, np.ones(shape, int))
    observations = observations.astype(np.uint8 if len(shape) == 3 else np.float32)
    actions = np.stack([numbers / 4, -numbers], axis=1) if continuous else numbers % 3
    rewards, terminal, end = numbers.astype(np.float32), *np.zeros((2, len(numbers)))
    rewards[lasts + 1 - lengths], terminal[lasts], end[lasts] = 0, terminals, 1
    return MDPDataset(observations, actions, rewards, terminal, end)


def everything(dataset, **options):
    """One mini-batch of all transitions."""
    return TransitionMiniBatch([each for episode in dataset for each in episode], **options)


def steps(dataset):
    """What every format can hold: each step, and what followed it unless it was terminal."""
    return [
        (
            *(t.observation.tolist(), np.asarray(t.action).tolist(), t.next_reward),
            None if t.terminal else t.next_observation.tolist(),
        )
        for episode in dataset
        for t in episode
    ]


def write_shards(folder, count=3, length=100, episode=30, shape=(1,), stack_size=2):
    """Step i has frames full of i, and reward i. Episodes run on from one shard into the next."""
    for number in range(count):
        buffer = OutOfGraphReplayBuffer(
            shape, stack_size, 2 * length, 8, observation_dtype=np.int32, checkpoint_duration=None
        )
        for i in range(number * length + 1, (number + 1) * length + 1):
            buffer.add(np.full(shape, i), i % 3, float(i), i % episode == 0)
        buffer.save(folder, number)
    shards.write_index(folder, [number * length for number in range(count)])
    return folder


class Algo:
    """pi = `action`, Q = s + a, and std = Q / 10. It notes how many rows each call had."""

    gamma, n_frames, reward_scaler = 0.5, 1, None

    def __init__(self, action=1):
        self.action, self.calls = action, []

    def predict(self, x):
        self.calls.append(len(x))
        return np.array([self.action] * len(x))

    def predict_value(self, x, action=0, with_std=False, /):
        values = x.reshape(len(x), -1).sum(axis=1) + action
        return (values, values / 10) if with_std else values
