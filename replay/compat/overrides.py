"""Finding out which methods a subclass, or a patch on an instance, has replaced."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

# Each group sends one part of the work down a slower path that calls the methods in it.
VALIDITY = frozenset({"is_valid_transition", "get_terminal_stack", "cursor", "is_full"})
CONTENT = frozenset({"get_observation_stack", "get_range", "get_priority"})
WHOLE_BATCH = frozenset({"sample_transition_batch", "sample", "sample_sequences"})
_HONOURED = VALIDITY | CONTENT | WHOLE_BATCH
_HONOURED |= {"add", "_check_add_types", "sample_index_batch", "get_transition_elements"}
_HONOURED |= {"set_priority", "_return_checkpointable_elements"}

_NEVER_CALLED = (
    *("_add", "_add_transition", "_add_zero_transition", "_check_args_length"),
    *("_create_storage", "_create_batch_arrays", "_get_element_stack", "_generate_filename"),
)


class WatchesOverrides:
    """Keeps `_overridden`: the methods that must be called, because they are not ours."""

    _overridden: frozenset[str] = frozenset()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._overridden = frozenset(name for name in _HONOURED if _is_foreign(cls, name))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _HONOURED:
            self._overridden = self._overridden | {name}


def _is_foreign(cls: type, name: str) -> bool:
    owner = next((base for base in cls.__mro__ if name in vars(base)), None)
    return owner is not None and not vars(owner).get("__module__", "").startswith("replay.")


def warn_of_dead_hooks(cls: type) -> None:
    hooks = [name for name in _NEVER_CALLED if _is_foreign(cls, name)]
    if hooks:
        warnings.warn(
            f"{cls.__name__} defines {', '.join(hooks)}, which Dopamine called but this buffer "
            "does not. Override a public method, such as add or get_storage_signature, instead.",
            stacklevel=2,
        )


def accepts(method: Callable[..., Any], keyword: str) -> bool:
    """Whether an override takes a keyword that is newer than it may be."""
    parameters = inspect.signature(method).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
