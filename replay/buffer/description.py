"""A `ReplayBuffer`'s settings as a checkpoint holds them, and back again."""

import warnings
from typing import Any

from replay.buffer.schema import Schema, Spec, dotted, names_of
from replay.checkpoint.errors import CheckpointMismatchError
from replay.checkpoint.saved import Ours
from replay.util import nest

_AS_THEY_ARE = ("capacity", "batch_size", "update_horizon", "gamma", "stack_axis", "stacked")


def describe(schema: Schema) -> dict[str, Any]:
    """A schema as JSON values. Shapes and dtypes are left to the columns' own files."""
    actions = nest.with_paths(schema.specs["action"])
    return {
        "columns": {name: _with_lists(names_of(name, tree)) for name, tree in schema.specs.items()},
        "choices": {
            dotted("action", path): [spec.choices.start, spec.choices.stop]
            for path, spec in actions
            if spec.choices is not None
        },
        "stack_sizes": {leaf.frame.name: leaf.stack or 1 for leaf in schema.leaves},
        "stack_axis": 0 if schema.stacking.first else -1,
        "stack_padding": schema.stacking.padding,
        "stacked": schema.stacking.stacked,
        "given_shapes": {leaf.frame.name: list(leaf.given.shape) for leaf in schema.leaves},
    }


def arguments_of(saved: Ours) -> dict[str, Any]:
    """The constructor's arguments for the buffer that wrote a checkpoint."""
    settings = saved.settings

    def spec(column: str) -> Spec:
        field = saved.field(column)
        choices = settings["choices"].get(column)
        shape = settings["given_shapes"].get(column, field.shape)
        return Spec(tuple(shape), field.dtype, choices and range(*choices))

    columns = nest.without_lists(settings["columns"])
    specs = nest.map_structure(spec, columns)
    priorities = (
        {"prioritized": True, "alpha": settings["alpha"]} if settings["prioritized"] else {}
    )
    return {
        "observation_space": specs.pop("observation"),
        "action_space": specs.pop("action"),
        "reward_shape": specs.pop("reward").shape,
        "extras": specs,
        "stack_size": nest.map_structure(settings["stack_sizes"].get, columns["observation"]),
        "padding": settings["stack_padding"],
        "num_streams": settings["num_streams"],
        **{name: settings[name] for name in _AS_THEY_ARE},
        **priorities,
    }


def require_fit(saved: Ours, schema: Schema, strict: bool) -> None:
    """Raises if a checkpoint's rows would mean something else in a buffer of this schema."""
    ours = describe(schema)
    for name, columns in ours["columns"].items():
        if (theirs := saved.settings["columns"].get(name)) != columns:
            raise CheckpointMismatchError(
                f"{saved.manifest_path} holds {name} as {theirs}, but the buffer as {columns}."
            )
    needed = ["stack_sizes"] if strict else []
    if ours["stacked"] or saved.settings["stacked"]:  # Context rows are made for one size.
        needed = ["stacked", "stack_sizes", "given_shapes"]
    saved.require_settings({name: ours[name] for name in needed})
    if surplus := [name for name in saved.settings["columns"] if name not in ours["columns"]]:
        warnings.warn(f"The checkpoint's extras {surplus} are not loaded.", stacklevel=3)


def _with_lists(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _with_lists(value) for key, value in tree.items()}
    return list(map(_with_lists, tree)) if isinstance(tree, tuple) else tree
