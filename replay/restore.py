"""Building the buffer that a checkpoint came from, without being told its shapes."""

from typing import Any

from replay.buffer import description
from replay.buffer.replay_buffer import ReplayBuffer
from replay.buffer.schema import ReplayElement, dotted
from replay.checkpoint import names
from replay.checkpoint.saved import MAIN, TRANSITIONS, Dopamines, Ours, open_checkpoint
from replay.circular_replay_buffer import OutOfGraphReplayBuffer
from replay.prioritized_replay_buffer import OutOfGraphPrioritizedReplayBuffer
from replay.util import nest
from replay.util.paths import Location

__all__ = ["restore_buffer"]

_KEPT = ("batch_size", "update_horizon", "gamma", "alpha", "channels_first", "stacked")


def restore_buffer(directory: Location, suffix: int | str, **options: Any) -> Any:
    """A buffer of the class that wrote a checkpoint of ours or Dopamine's, with its content.

    `options` go to the constructor, and `keep` to `load`.
    Dopamine's files do not record `gamma` or `batch_size`.
    """
    saved = open_checkpoint(directory, suffix)
    saved.require_kind(MAIN, TRANSITIONS)
    keep = options.pop("keep", "newest")
    buffer: Any
    if isinstance(saved, Ours) and saved.kind == TRANSITIONS:
        buffer = ReplayBuffer(**description.arguments_of(saved) | options)
    elif names.PRIORITIES in saved.items:
        buffer = OutOfGraphPrioritizedReplayBuffer(**saved_arguments(saved) | options)
    else:
        buffer = OutOfGraphReplayBuffer(**saved_arguments(saved) | options)
    buffer.load(directory, suffix, strict="stack_size" not in options, keep=keep)
    if "beta" in options and hasattr(buffer, "beta"):  # Loading has brought back the saved ones.
        buffer.beta = options["beta"]
    if options.get("seed") is not None:
        buffer.reseed(options["seed"])
    return buffer


def saved_arguments(saved: Ours | Dopamines) -> dict[str, Any]:
    """The arguments for one of Dopamine's classes that a checkpoint of theirs fits."""
    layout = saved.layout()
    settings = saved.settings

    def element(name: str) -> ReplayElement:
        return ReplayElement(*saved.field(name))

    if isinstance(saved, Dopamines):
        stack_size, horizon = saved.window(layout.capacity)
        built_in = ("observation", "action", "reward", "terminal")
        settings = {"batch_size": 32, "update_horizon": horizon or 1}
        settings |= {"observation_paths": [()], "stack_sizes": [stack_size or 1]}
        settings["extras"] = [name for name in saved.columns if name not in built_in]
    paths = list(map(tuple, settings["observation_paths"]))
    leaves = {path: element(dotted("observation", path)) for path in paths}
    shapes = map(tuple, settings.get("given_shapes", (leaf.shape for leaf in leaves.values())))
    action = element("action")
    reward = element("reward")
    return {
        **{name: settings[name] for name in _KEPT if settings.get(name) is not None},
        "replay_capacity": layout.capacity,
        "num_streams": len(layout.counts),
        "observation_shape": nest.from_paths(zip(paths, shapes, strict=True)),
        "padding": settings.get("stack_padding", "zero"),
        "observation_dtype": nest.from_paths((path, leaf.type) for path, leaf in leaves.items()),
        "stack_size": nest.from_paths(zip(paths, settings["stack_sizes"], strict=True)),
        **{"action_shape": action.shape, "action_dtype": action.type},
        **{"reward_shape": reward.shape, "reward_dtype": reward.type},
        "terminal_dtype": element("terminal").type,
        "extra_storage_types": list(map(element, settings["extras"])),
    }
