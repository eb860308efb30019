"""Mini-batches of transitions, gathered by the engine."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from replay.core.batches import Arrays
from replay.offline.store import Store, View
from replay.offline.transition import Transition, lay_out


class TransitionMiniBatch:
    """Arrays `[B, ...]` of some transitions, and a list of those very objects.

    Args:
        n_frames: Frames of an image to join on the channel axis, oldest first.
        n_steps: `next_rewards` is the discounted sum of up to this many steps, and the other
            `next_` fields and `terminals` are those of the last. The field says how many.
        padding: What precedes an episode: its first frame ("repeat"), or zeros ("zero").
        stack_vectors: Stack other observations than images too, as `[B, n_frames, *obs]`.
    """

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    next_actions: np.ndarray
    next_rewards: np.ndarray
    terminals: np.ndarray
    n_steps: np.ndarray
    masks: np.ndarray | None  # [mask_size, B, 1], if every transition has a mask

    def __init__(
        self,
        transitions: Iterable[Transition],
        n_frames: int = 1,
        n_steps: int = 1,
        gamma: float = 0.99,
        *,
        padding: str = "repeat",
        stack_vectors: bool = False,
    ) -> None:
        view = View(n_frames, n_steps, gamma, padding, stack_vectors).checked()
        self.transitions = listed = list(transitions)
        self._additional_data: dict[str, Any] = {}
        try:
            slots = _slots(listed)
            stores = {transition._store for transition in listed}
        except AttributeError:
            odd = next(type(each).__name__ for each in listed if not isinstance(each, Transition))
            raise TypeError(f"A mini-batch is made of Transitions, got {odd}.") from None
        if not stores:
            raise ValueError("A mini-batch needs at least one transition.")
        store = stores.pop()
        if stores or store is None or store.edited:
            vars(self).update(_gather_mixed(listed, view))
            masks = _own_masks(listed)
        else:
            vars(self).update(store.gather(slots, view))
            masks = None if store.masks is None else store.masks[slots]
        self.masks = None if masks is None else masks.T[:, :, None].astype(np.float32, order="C")

    def add_additional_data(self, key: str, value: Any) -> None:
        """Keeps any value with the batch."""
        self._additional_data[key] = value

    def get_additional_data(self, key: str) -> Any:
        if key not in self._additional_data:
            raise KeyError(f"The batch has no {key!r}. It has {list(self._additional_data)}.")
        return self._additional_data[key]

    def size(self) -> int:
        """The number of transitions."""
        return len(self)

    def __len__(self) -> int:
        return len(self.transitions)

    def __getitem__(self, index: Any) -> Any:
        return self.transitions[index]

    def __iter__(self) -> Iterator[Transition]:
        return iter(self.transitions)


def _slots(transitions: Sequence[Transition]) -> np.ndarray:
    return np.array([transition._slot for transition in transitions], np.int64)


def _gather_mixed(transitions: list[Transition], view: View) -> Arrays:
    """Gathers from each store in turn. Transitions that no store describes get one."""
    groups: dict[Store | None, list[int]] = {}
    for place, transition in enumerate(transitions):
        store = transition._store
        intact = store is not None and transition._episode._number not in store.edited
        groups.setdefault(store if intact else None, []).append(place)
    result: Arrays = {}
    for store, places in groups.items():
        members = [transitions[place] for place in places]
        source, slots = lay_out(members, view) if store is None else (store, _slots(members))
        part = source.gather(slots, view)
        if len(groups) == 1:
            return part
        for name, array in part.items():
            if name not in result:
                result[name] = np.empty((len(transitions), *array.shape[1:]), array.dtype)
            if result[name].shape[1:] != array.shape[1:]:
                raise ValueError(
                    f"The transitions' {name} differ in shape: {result[name].shape[1:]} and "
                    f"{array.shape[1:]}."
                )
            result[name][places] = array
    return result


def _own_masks(transitions: list[Transition]) -> np.ndarray | None:
    masks = [transition.mask for transition in transitions]
    if any(mask is None for mask in masks):
        return None
    if len({np.size(mask) for mask in masks}) > 1:
        raise ValueError("The transitions' masks differ in size.")
    return np.array([np.ravel(mask) for mask in masks])
