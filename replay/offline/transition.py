"""One step: a view of an episode's rows, or values that a caller put together."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replay.core.episodes import FINAL, START, TERMINAL
from replay.offline import arrays
from replay.offline.store import Rows, Store, View
from replay.util.checks import whole_number


def _attribute(name: str, read: Callable[[Any, int], Any]) -> Any:
    """An attribute that `read` finds from a transition's episode and slot, until it is assigned."""

    def get(self: "Transition") -> Any:
        if self._own is not None and name in self._own:
            return self._own[name]
        return read(self._episode, self._slot)

    def set_(self: "Transition", value: Any) -> None:
        self._own = (self._own or {}) | {name: value}
        if self._store is not None:
            self._store.edited.add(self._episode._number)

    return property(get, set_)


def _stored(name: str, column: str, later: int) -> Any:
    def read(episode: Any, slot: int) -> Any:
        return _plain(getattr(episode._store.rows, column)[slot + later])

    return _attribute(name, read)


def _plain(value: Any) -> Any:
    return value if value.ndim else value.item()


def _terminal(episode: Any, slot: int) -> float:
    return float(episode._store.flags[slot] & TERMINAL != 0)


def _mask(episode: Any, slot: int) -> np.ndarray | None:
    masks = episode._store.masks
    return None if masks is None else masks[slot].astype(np.float32)


def _previous(episode: Any, slot: int) -> "Transition | None":
    first = episode._store.flags[slot] & START
    return None if first else episode.transitions[slot - episode._start - 1]


def _next(episode: Any, slot: int) -> "Transition | None":
    last = episode._store.flags[slot + 1] & FINAL
    return None if last else episode.transitions[slot - episode._start + 1]


class Transition:
    """A step. `reward` came with `observation`, and `next_reward` is what `action` earned.

    It is a view of an episode's rows, or built by hand and linked by `prev_transition` and
    `next_transition`. Assigning to a view makes its episode's batches as slow as hand-built ones.
    """

    __slots__ = ("__weakref__", "_episode", "_own", "_slot", "_store")
    _own: dict[str, Any] | None
    _store: Store | None
    _episode: Any

    observation = _stored("observation", "observations", 0)
    action = _stored("action", "actions", 0)
    reward = _stored("reward", "rewards", 0)
    next_observation = _stored("next_observation", "observations", 1)
    next_action = _stored("next_action", "actions", 1)
    next_reward = _stored("next_reward", "rewards", 1)
    terminal = _attribute("terminal", _terminal)
    mask = _attribute("mask", _mask)
    prev_transition = _attribute("prev_transition", _previous)
    next_transition = _attribute("next_transition", _next)
    observation_shape = _attribute("observation_shape", lambda e, _: e.observation_shape)
    action_size = _attribute("action_size", lambda e, _: e.action_size)

    def __init__(
        self,
        observation_shape: Sequence[int],
        action_size: int,
        observation: Any,
        action: Any,
        reward: Any,
        next_observation: Any,
        next_action: Any,
        next_reward: Any,
        terminal: Any,
        mask: Any = None,
        prev_transition: "Transition | None" = None,
        next_transition: "Transition | None" = None,
    ) -> None:
        shape = tuple(observation_shape)
        size = whole_number("action_size", action_size)
        for link in prev_transition, next_transition:
            if link is not None and not isinstance(link, Transition):
                raise TypeError(f"A link must be a Transition or None, got {type(link).__name__}.")
        actions = arrays.as_sized_actions([action, next_action], size)
        self._episode = None
        self._store = None
        self._slot = -1
        self._own = {
            "observation_shape": shape,
            "action_size": size,
            "observation": arrays.as_observations([observation], shape)[0],
            "next_observation": arrays.as_observations([next_observation], shape)[0],
            "action": _plain(actions[0]),
            "next_action": _plain(actions[1]),
            "reward": arrays.as_rewards([reward]).item(),
            "next_reward": arrays.as_rewards([next_reward]).item(),
            "terminal": float(arrays.as_flags("terminal", [terminal])[0]),
            "mask": None if mask is None else np.array(mask, np.float32).reshape(-1),
            "prev_transition": prev_transition,
            "next_transition": next_transition,
        }

    def get_observation_shape(self) -> tuple[int, ...]:
        return self.observation_shape

    def get_action_size(self) -> int:
        return self.action_size

    def clear_links(self) -> None:
        """Forgets the transitions before and after this one."""
        self.prev_transition = self.next_transition = None


def view_of(episode: Any, slot: int) -> Transition:
    view = Transition.__new__(Transition)
    view._episode = episode
    view._store = episode._store
    view._slot = slot
    view._own = None
    return view


def following(first: Transition, most: float) -> list[Transition]:
    """`first` and those linked after it, up to a terminal one."""
    chain = [first]
    seen = {first}
    while len(chain) < most and not chain[-1].terminal:
        if (after := chain[-1].next_transition) is None:
            break
        if after in seen:
            raise ValueError("The next_transition links form a loop.")
        chain.append(after)
        seen.add(after)
    return chain


def lay_out(transitions: Sequence[Transition], view: View) -> tuple[Store, np.ndarray]:
    """A store with a short episode around each transition, found by its links; and their slots."""
    shape = transitions[0].observation_shape
    size = transitions[0].action_size
    rows: list[tuple[Any, ...]] = []
    arrivals: list[tuple[Any, ...]] = []
    slots = []
    ends = []
    terminals = []
    for transition in transitions:
        chain = [transition]
        while len(chain) < view.frames(shape) and chain[0].prev_transition is not None:
            chain.insert(0, chain[0].prev_transition)
        slots.append(len(rows) + len(chain) - 1)
        chain += following(transition, view.n_steps)[1:]
        before = [(t.observation, t.action, t.reward) for t in chain]
        after = [(t.next_observation, t.next_action, t.next_reward) for t in chain]
        rows += [*before, after[-1]]
        arrivals += [before[0], *after]
        ends.append(len(rows))
        terminals.append(bool(chain[-1].terminal))

    def stacked(values: list[tuple[Any, ...]]) -> Rows:
        observations, actions, rewards = zip(*values, strict=True)
        if len({np.shape(each) for each in observations}) > 1:
            raise ValueError(f"Not all the transitions have observations of shape {shape}.")
        whole = np.asarray(actions[0]).dtype.kind in "iu"
        return Rows(
            arrays.as_observations(observations, shape),
            arrays.as_actions(actions, True) if whole else arrays.as_sized_actions(actions, size),
            arrays.as_rewards(rewards),
        )

    store = Store(stacked(rows), np.array(ends), np.array(terminals), stacked(arrivals))
    return store, np.array(slots, np.int64)
