"""Replay checkpoints on disk, this package's and Dopamine's. Buffers save and load themselves."""

from replay.checkpoint.commit import list_checkpoints, remove
from replay.checkpoint.errors import CheckpointMismatchError, DamagedCheckpointError
from replay.checkpoint.survey import describe, verify

__all__ = [
    "CheckpointMismatchError",
    "DamagedCheckpointError",
    "describe",
    "list_checkpoints",
    "remove",
    "verify",
]
