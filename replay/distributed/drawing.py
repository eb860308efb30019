"""One batch from many shards, with the probabilities and weights of one big buffer."""

from typing import Any

import numpy as np

from replay.buffer.requests import Request
from replay.core.outputs import aligned_empty
from replay.core.sum_tree import Tree
from replay.distributed.fleet import Fleet
from replay.distributed.layout import ShardMap
from replay.util import nest


def split(masses: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """How many draws each shard gets, with one at each fraction of its equal part of the mass."""
    tree = Tree(len(masses))
    tree.set_many(np.arange(len(masses)), masses)
    return np.bincount(tree.find(fractions, stratified=True), minlength=len(masses))


def draw(
    fleet: Fleet, layout: ShardMap, request: Request, generator: np.random.Generator, beta: float
) -> dict[str, Any] | None:
    """A batch by name. None if a shard failed to give its part, which spoils the proportions."""
    count, *length = request.args
    counts = enumerate(split(fleet.masses(), generator.random(count)).tolist())
    calls = {shard: ("draw", request.method, share, *length) for shard, share in counts if share}
    results = fleet.exchange(calls)
    if failed := [fleet.links[shard] for shard in calls if results.get(shard) is None]:
        for link in failed:
            link.status = link.status._replace(mass=0.0)  # Until its next reply.
        return None
    parts = []
    first_slots = layout.first_slots().tolist()
    for shard in calls:
        part = results[shard]
        generation = fleet.links[shard].status.generation
        slots = part["indices"] if first_slots[-1] < 2**31 else part["indices"].astype(np.int64)
        part["indices"] = np.where(slots < 0, slots, slots + first_slots[shard])
        if "keys" in part:
            part["keys"] = layout.global_keys(part["keys"], shard, generation)
        parts.append(dict(nest.paths(part)))
    batch = nest.from_paths((path, _joined([part[path] for part in parts])) for path in parts[0])
    if layout.prioritized and request.method != "sample_transition_batch":
        masses = batch["weights"]
        batch["weights"] = aligned_empty((count,), np.dtype(np.float32))
        batch["weights"][:] = (masses.min() / masses) ** beta
    return batch


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    shape = (sum(map(len, parts)), *parts[0].shape[1:])
    return np.concatenate(parts, out=aligned_empty(shape, parts[0].dtype))
