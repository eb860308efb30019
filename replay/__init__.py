"""Experience replay for reinforcement learning. Importing it does not import TensorFlow."""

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

__all__ = [
    "OutOfGraphPrioritizedReplayBuffer",
    "OutOfGraphReplayBuffer",
    "ReplayElement",
    "StagingArea",
    "WrappedPrioritizedReplayBuffer",
    "WrappedReplayBuffer",
]
