"""What a shard's rows mean, and loading them into an engine."""

from typing import Any

import numpy as np

from replay.buffer import description
from replay.buffer.assembly import engine_for
from replay.buffer.schema import Schema, Spec, Stacking
from replay.checkpoint import names
from replay.checkpoint.dopamine_flags import rebuild_flags
from replay.checkpoint.errors import CheckpointMismatchError
from replay.checkpoint.loader import CheckedLoad
from replay.checkpoint.saved import TRANSITIONS, Ours
from replay.compat import arguments
from replay.compat.elements import RowSchema
from replay.core.engine import Engine
from replay.core.episodes import FINAL, STEP
from replay.offline import shards
from replay.restore import saved_arguments


def schema_of(shard: shards.StoredShard, stack_size: Any) -> Schema:
    """That of the buffer which wrote the shard, with another `stack_size` if one is given."""
    saved = shard.saved
    if isinstance(saved, Ours) and saved.kind == TRANSITIONS:
        given = description.arguments_of(saved)
        first = given["stack_axis"] == 0
    else:
        given = saved_arguments(saved)
        first = given.get("channels_first", False)
    size = given["stack_size"] if stack_size is None else stack_size
    stacking = Stacking(size, first, given["padding"], given.get("stacked", False))
    if saved.kind != TRANSITIONS:
        return RowSchema(arguments.storage_signature(given.__getitem__), stacking)
    values = {"action": given["action_space"], "reward": Spec(given["reward_shape"], np.float32)}
    return Schema(given["observation_space"], values | given["extras"], stacking)


def require_fit(shard: shards.StoredShard, schema: Schema) -> None:
    """Raises if a shard's rows would mean something else under this schema."""
    saved = shard.saved
    theirs = schema_of(shard, None)
    if type(theirs) is not type(schema) or _padding_of(theirs) != _padding_of(schema):
        raise CheckpointMismatchError(
            f"Checkpoint {saved.suffix} in {saved.folder.location} was written by another class "
            "than the first shard, or its padding or stacked rows are for another stack_size."
        )
    for field in schema.fields:
        file = saved.column(names.column(field.name), shard.layout)
        if (found := saved.field(field.name)) != field:
            raise CheckpointMismatchError(
                f"{file.path} holds {found.dtype} {found.shape}, and the first shard {field.dtype} "
                f"{field.shape}."
            )


def _padding_of(schema: Schema) -> Any:
    """What the context rows were made for, if they hold frames. Zeros serve any stack."""
    stacking = schema.stacking
    if stacking.stacked or (isinstance(schema, RowSchema) and not schema.has_zero_padding):
        return stacking.stacked, [leaf.stack or 1 for leaf in schema.leaves]
    return None


def load(
    schema: Schema,
    horizon: int,
    gamma: float,
    storage: str,
    num_actions: int | None,
    shard: shards.StoredShard,
) -> Engine:
    """An engine of its own for a shard, so that no stack or window can leave it."""
    layout = shard.layout
    streams = len(layout.counts)
    rows = min(int(layout.counts.max()), layout.stream_capacity)
    capacity = streams * max(rows, schema.stack_size + int(horizon))
    padding = schema.stack_size - 1 if layout.padding is None else layout.padding
    window: dict[str, Any] = {"num_streams": streams, "update_horizon": horizon, "gamma": gamma}
    engine = engine_for(schema, capacity, **window, seed=0, padding=padding, storage=storage)
    ring = engine.ring
    episodes = engine.episodes
    columns = ring.columns
    CheckedLoad(shard.saved, engine, strict=True).apply()
    if shard.is_final_dump:  # Its first row is not the start of an episode.
        ring.key_offsets[:] = layout.capacity
        rebuild_flags(engine, np.flatnonzero(episodes.flags & FINAL), padding)
    if num_actions is not None:
        steps = np.flatnonzero(episodes.flags & STEP)
        is_scalar = "action" in columns and not ring.fields["action"].shape
        if not is_scalar or not np.isin(columns["action"].rows[steps], range(num_actions)).all():
            raise ValueError(
                f"{shard.saved.path(names.column('action'))} holds actions other than the "
                f"{num_actions} discrete ones from 0 to {num_actions - 1}."
            )
    return engine
