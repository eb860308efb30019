"""Replay buffers spread over Ray actors. Importing this imports neither Ray nor TensorFlow."""

from replay.distributed.client import ShardedReplayBuffer
from replay.distributed.cluster import connect
from replay.distributed.limiter import RateLimiter
from replay.distributed.writer import Writer

__all__ = ["RateLimiter", "ShardedReplayBuffer", "Writer", "connect"]
