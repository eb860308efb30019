"""Replay checkpoints on disk, this package's and Dopamine's. Buffers save and load themselves."""

from replay.checkpoint.errors import CheckpointMismatchError, DamagedCheckpointError
from replay.checkpoint.sharded import describe, list_checkpoints, remove, verify

__all__ = [
    "CheckpointMismatchError",
    "DamagedCheckpointError",
    "describe",
    "list_checkpoints",
    "remove",
    "verify",
]
