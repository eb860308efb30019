"""Which shard holds a writer's stream, a slot or a key, and the buffer that each shard builds."""

import dataclasses
import os
from typing import Any

import numpy as np

from replay.buffer.schema import Stacking
from replay.circular_replay_buffer import OutOfGraphReplayBuffer
from replay.compat import arguments
from replay.compat.elements import RowSchema
from replay.compat.intake import RowIntake
from replay.core.priorities import PriorityChecks
from replay.prioritized_replay_buffer import OutOfGraphPrioritizedReplayBuffer

_ROW_BITS = 43  # The other 20 bits of a key count the times that its shard was restored.


@dataclasses.dataclass(frozen=True)
class ShardMap:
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
        """How many writers a shard has."""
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
        streams = self.streams(shard)
        folder = self.options["storage_dir"]
        return self._build(
            replay_capacity=streams * self.stream_capacity,
            num_streams=streams,
            seed=int(np.random.SeedSequence([self.options["seed"], shard]).generate_state(1)[0]),
            storage_dir=folder and os.path.join(folder, f"shard{shard}"),
            checkpoint_duration=None,
        )

    def smallest_buffer(self) -> Any:
        """A buffer in memory that runs the same kernels as a shard's."""
        rows = self.schema().stack_size + self.options["update_horizon"]
        storage = "memory" if self.options["storage"] == "disk" else self.options["storage"]
        return self._build(replay_capacity=rows, storage=storage, storage_dir=None)

    def arguments(self) -> dict[str, Any]:
        """Every argument of a buffer with one stream, checked."""
        given = self.options | {"replay_capacity": self.stream_capacity}
        return arguments.checked(arguments.with_defaults(self._class(), given))

    def schema(self) -> RowSchema:
        """What the rows and the batches hold."""
        given = self.arguments()
        stacking = Stacking(given["stack_size"], given["channels_first"])
        return RowSchema(arguments.storage_signature(given.__getitem__), stacking)

    def priority_checks(self) -> PriorityChecks | None:
        """Knows which priorities the shards would take."""
        return PriorityChecks(self.options.get("alpha", 1.0)) if self.prioritized else None

    def intake(self) -> RowIntake:
        """Checks a row as the shards' own `add` would."""
        given = self.arguments()
        names = [element.name for element in arguments.storage_signature(given.__getitem__)]
        names += ["priority"] * self.prioritized
        return RowIntake(self.schema(), names, given["num_actions"], self.priority_checks())

    def _class(self) -> Any:
        return OutOfGraphPrioritizedReplayBuffer if self.prioritized else OutOfGraphReplayBuffer

    def _build(self, **own: Any) -> Any:
        return self._class()._without_gin(**self.options | own)
