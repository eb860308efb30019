"""Saving and loading all shards as one checkpoint."""

import math
import os
import secrets
from collections.abc import Callable

from replay.checkpoint import CheckpointMismatchError, names, sharded
from replay.distributed.fleet import Fleet
from replay.distributed.layout import ShardMap
from replay.distributed.shard import SavedPart
from replay.util.paths import Location, is_url, path_or_url

_SOURCES_KEPT = 4


def start_save(
    fleet: Fleet, layout: ShardMap, directory: Location, suffix: str, beta: float, wait: bool
) -> Callable[[], None]:
    """Has each shard save into a new folder. Unless they are to `wait`, they only start.

    Returns the rest of the work, for any thread: an index that names the folders commits the whole.
    """
    directory = absolute(directory)
    save_id = secrets.token_hex(8)
    folders = sharded.folders(directory, suffix, save_id, layout.num_shards)
    calls = {shard: ("save", folder, suffix, wait) for shard, folder in enumerate(folders)}
    sources = fleet.call_each(calls)
    rows = [sources[shard].rows for shard in range(layout.num_shards)]
    index = sharded.Index(
        save_id,
        layout.num_writers,
        rows,
        [link.status.generation for link in fleet.links],
        fleet.limiter._lead(sum(rows), fleet.samples),
        fleet.dropped_updates,
        beta,
    )

    def finish() -> None:
        if not wait:
            fleet.finish_saves(folders)
        sharded.commit(directory, suffix, index)
        for shard, link in enumerate(fleet.links):
            link.sources = [sources[shard], *link.sources][:_SOURCES_KEPT]

    return finish


def load(
    fleet: Fleet, layout: ShardMap, directory: Location, suffix: object, strict: bool
) -> float:
    """Has every shard check its files before any loads them. Returns the saved beta."""
    directory = absolute(directory)
    suffix = names.check_suffix(suffix)
    index = sharded.read(directory, suffix)
    if (len(index.rows), index.num_writers) != (layout.num_shards, layout.num_writers):
        raise CheckpointMismatchError(
            f"Checkpoint {suffix} in {directory} has {len(index.rows)} shards and "
            f"{index.num_writers} writers, but the buffer has {layout.num_shards} and "
            f"{layout.num_writers}."
        )
    folders = sharded.folders(directory, suffix, index.save_id, layout.num_shards)
    sources = [
        SavedPart(path, suffix, rows) for path, rows in zip(folders, index.rows, strict=True)
    ]
    fleet.call_each({shard: ("check", source) for shard, source in enumerate(sources)})
    generations = [link.status.generation for link in fleet.links]
    generation = max(*generations, *index.generations) + 1
    fleet.call_each({s: ("load", source, strict, generation) for s, source in enumerate(sources)})
    for link, source in zip(fleet.links, sources, strict=True):
        link.sources = [source]
    # The ratio may have changed, so only the lead carries over.
    lead = math.copysign(min(abs(index.lead), fleet.limiter.slack), index.lead)
    fleet.samples = max(fleet.limiter._lead(fleet.rows, lead), 0.0)
    fleet.dropped_updates = index.dropped_updates
    fleet.exchange()
    return index.beta


def absolute(directory: Location) -> str:
    """A shard has a working directory of its own."""
    text = path_or_url(directory)
    return text if is_url(text) else os.path.abspath(text)
