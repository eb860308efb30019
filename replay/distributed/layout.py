"""Which shard holds a writer's stream, a slot or a key, and the buffer that each shard builds."""

import dataclasses
import os
from typing import Any

import numpy as np

from replay.circular_replay_buffer import OutOfGraphReplayBuffer
from replay.prioritized_replay_buffer import OutOfGraphPrioritizedReplayBuffer
from replay.util import nest

_ROW_BITS = 43  # The other 20 bits of a key count the times that its shard was restored.


@dataclasses.dataclass(frozen=True)
class Layout:
    """Writer w is stream `w // num_shards` of shard `w % num_shards`."""

    num_shards: int
    num_writers: int
    stream_capacity: int
    prioritized: bool
    options: dict[str, Any]  # Of an ordinary buffer, less its capacity and its streams.

    def place_of(self, writer: int) -> tuple[int, int]:
        """The shard and the stream."""
        return writer % self.num_shards, writer // self.num_shards

    def streams(self, shard: int) -> int:
        return len(range(shard, self.num_writers, self.num_shards))

    def first_slots(self) -> np.ndarray:
        """Where each shard's slots start among all, and after that their number."""
        return self.stream_capacity * np.cumsum([0, *map(self.streams, range(self.num_shards))])

    def global_keys(self, keys: np.ndarray, shard: int, generation: int) -> np.ndarray:
        """A shard's own keys as the learner sees them. Masked steps keep -1."""
        return np.where(keys < 0, keys, generation << _ROW_BITS | keys * self.num_shards + shard)

    def local_keys(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The inverse of `global_keys`: own keys, shards and generations."""
        own, shards = np.divmod(keys & (1 << _ROW_BITS) - 1, self.num_shards)
        return own, shards, keys >> _ROW_BITS

    def buffer(self, shard: int) -> Any:
        """The buffer of one shard. The client decides which checkpoints go."""
        streams, seed, folder = (
            self.streams(shard),
            self.options["seed"],
            self.options["storage_dir"],
        )
        return self._build(
            replay_capacity=streams * self.stream_capacity,
            num_streams=streams,
            seed=int(np.random.SeedSequence([seed, shard]).generate_state(1)[0]),
            storage_dir=folder and os.path.join(folder, f"shard{shard}"),
            checkpoint_duration=None,
        )

    def template(self) -> Any:
        """A buffer of the fewest rows, which checks values and knows the shapes of batches."""
        stacks = [size for _, size in nest.paths(self.options["stack_size"])]
        rows = min(self.stream_capacity, max(stacks, default=1) + self.options["update_horizon"])
        on_disk = self.options["storage"] == "disk" and self.options["storage_dir"] is not None
        return self._build(
            replay_capacity=rows, **({"storage": "memory", "storage_dir": None} if on_disk else {})
        )

    def _build(self, **own: Any) -> Any:
        cls = OutOfGraphPrioritizedReplayBuffer if self.prioritized else OutOfGraphReplayBuffer
        return cls._without_gin(**self.options | own)
