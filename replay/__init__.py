"""Experience replay for reinforcement learning. Importing it does not import TensorFlow."""

from replay.buffer.replay_buffer import ReplayBuffer
from replay.circular_replay_buffer import (
    OutOfGraphReplayBuffer,
    ReplayElement,
    WrappedReplayBuffer,
)
from replay.prioritized_replay_buffer import (
    OutOfGraphPrioritizedReplayBuffer,
    WrappedPrioritizedReplayBuffer,
)
from replay.staging import StagingArea
from replay.util import nest as nest  # The first release had it here.

__all__ = [
    "OutOfGraphPrioritizedReplayBuffer",
    "OutOfGraphReplayBuffer",
    "ReplayBuffer",
    "ReplayElement",
    "StagingArea",
    "WrappedPrioritizedReplayBuffer",
    "WrappedReplayBuffer",
]
