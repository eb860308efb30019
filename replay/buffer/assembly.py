"""Building the engine that a schema calls for."""

from typing import Any

from replay.buffer.schema import Schema
from replay.core.engine import Engine
from replay.core.randomness import Randomness
from replay.util import checks
from replay.util.checks import whole_number


def engine_for(
    schema: Schema,
    capacity: int,
    *,
    num_streams: int,
    update_horizon: int,
    gamma: float,
    seed: int | None,
    **options: Any,
) -> Engine:
    """The engine for a schema, once the settings are checked. `options` are the engine's own."""
    horizon = whole_number("update_horizon", update_horizon)
    streams = whole_number("num_streams", num_streams)
    gamma = checks.not_negative("gamma", gamma, maximum=1)
    if capacity // streams < horizon + schema.stack_size:
        error = ValueError("There is not enough capacity to cover update_horizon and stack_size.")
        error.add_note(f"Each of the {streams} streams has {capacity // streams} rows.")
        raise error
    window: dict[str, Any] = {"stack_size": schema.stack_size, "horizon": horizon, "gamma": gamma}
    return Engine(
        schema.fields, capacity, Randomness(seed), num_streams=streams, **window, **options
    )
