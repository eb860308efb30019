"""Replay buffers whose fields are declared and added by name, with cpprb's interface."""

from replay.keyed.buffer import ReplayBuffer
from replay.keyed.factories import create_before_add_func, create_buffer, create_env_dict
from replay.keyed.prioritized import PrioritizedReplayBuffer

__all__ = [
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "create_before_add_func",
    "create_buffer",
    "create_env_dict",
]
