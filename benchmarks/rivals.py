"""Each library's buffer, filled with the same steps, behind the same three calls.

A peer gets its values in the form that it takes them, so that no conversion is timed.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import cpprb
import gymnasium
import numpy as np
import psutil
import torch
import torchrl.data
from stable_baselines3.common import buffers as sb3
from tensordict import TensorDict

import replay
from benchmarks.harness import dopamine

OURS, COMPRESSED, ROWS = "ReplayBuffer", "compressed", "OutOfGraphReplayBuffer"
ALPHA, BETA = 0.6, 0.5
_BLOCK = 2000


class Work(NamedTuple):
    """Steps to store, and what a batch of them is."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminals: np.ndarray
    stack: int = 1
    horizon: int = 1
    priorities: np.ndarray | None = None

    def blocks(self) -> Iterator[tuple[np.ndarray, ...]]:
        """States, actions, rewards, terminals and next states, for those who store stacks."""
        count = len(self.actions)
        for start in range(0, count, _BLOCK):
            rows = np.arange(start, min(start + _BLOCK, count) + 1) % count
            states = self.observations[rows]
            if self.stack > 1:  # [N, K, *obs]
                states = self.observations[rows[:, None] + np.arange(1 - self.stack, 1)]
            yield states[:-1], *(column[rows[:-1]] for column in self[1:4]), states[1:]

    def first_steps(self) -> Iterator[tuple[Any, ...]]:
        """The first block, a step at a time."""
        return _steps(next(self.blocks()))


class Rival(NamedTuple):
    add: Callable[[], Any]
    sample: Callable[[int], Any]
    sample_and_update: Callable[[np.ndarray], Any]
    nbytes: int


def _steps(columns: Iterable[np.ndarray]) -> Iterator[tuple[Any, ...]]:
    """Rows as an environment gives them: arrays, and Python's own numbers."""
    return zip(*(each if each.ndim > 1 else each.tolist() for each in columns), strict=True)


def _cycling(add: Callable[..., Any], steps: Iterable[tuple[Any, ...]]) -> Callable[[], Any]:
    source = itertools.cycle(list(steps))
    return lambda: add(*next(source))


def _filled(cls: Any, work: Work, **options: Any) -> tuple[Any, Callable[[], Any]]:
    """One of our buffers or Dopamine's, and its `add`."""
    observations, actions = work[:2]
    buffer = cls(
        observations.shape[1:],
        work.stack,
        len(actions),
        32,
        work.horizon,
        observation_dtype=observations.dtype,
        action_shape=actions.shape[1:],
        action_dtype=actions.dtype,
        **options,
    )
    if work.stack > 1:  # Episodes need their padding.
        for step in _steps(work[:4]):
            buffer.add(*step)
    else:
        for name, column in zip(
            ("observation", "action", "reward", "terminal"), work, strict=False
        ):
            buffer._store[name][:] = column
        buffer.add_count = np.array(len(actions))
    return buffer, _cycling(buffer.add, _steps(column[:_BLOCK] for column in work[:4]))


def plain(work: Work, storage: str = "memory") -> Rival:
    """Its `add` takes what the peers' does: whole transitions, and for Atari whole stacks."""
    observations, actions = work[:2]
    count = len(actions)
    options: dict[str, Any] = {"stack_size": work.stack, "update_horizon": work.horizon}
    options["storage"] = storage
    if work.priorities is not None:
        options |= {"prioritized": True, "alpha": ALPHA}
    buffer = adding = replay.ReplayBuffer(observations[0], actions[0], count, **options)
    buffer.extend(
        *work[:3], np.roll(observations, -1, 0), work.terminals, False, priority=work.priorities
    )
    if work.stack > 1:
        options |= {"stacked": True, "stack_axis": 0}
        adding = replay.ReplayBuffer(next(work.blocks())[0][0], actions[0], count, **options)
        for states, *values, terminals, next_states in work.blocks():
            adding.extend(states, *values, next_states, terminals, False)
    steps = ((s, a, r, after, done, False) for s, a, r, done, after in work.first_steps())
    return Rival(
        _cycling(adding.add, steps),
        buffer.sample,
        lambda new: buffer.update_priorities(buffer.sample(len(new))["keys"], new),
        buffer.nbytes,
    )


def ours(work: Work) -> Rival:
    if work.priorities is None:
        buffer, add = _filled(replay.OutOfGraphReplayBuffer, work)
    else:
        buffer, add = _filled(replay.OutOfGraphPrioritizedReplayBuffer, work, alpha=ALPHA)
        buffer.set_priority(np.arange(len(work.actions), dtype=np.int32), work.priorities)
    return Rival(
        add,
        buffer.sample,
        lambda new: buffer.update_priorities(buffer.sample(len(new))["keys"], new),
        buffer.nbytes,
    )


def dopamines(work: Work) -> Rival:
    if work.priorities is None:
        buffer, add = _filled(dopamine().OutOfGraphReplayBuffer, work)
    else:
        cls = dopamine("prioritized_replay_buffer").OutOfGraphPrioritizedReplayBuffer
        buffer, add = _filled(cls, work)
        levels = buffer.sum_tree.nodes
        levels[-1][: len(work.priorities)] = work.priorities**ALPHA
        for parents, children in zip(levels[-2::-1], levels[::-1], strict=False):
            parents[:] = children[::2] + children[1::2]
    sample = buffer.sample_transition_batch
    nbytes = sum(column.nbytes for column in buffer._store.values())
    return Rival(add, sample, lambda new: buffer.set_priority(sample(len(new))[7], new), nbytes)


def cpprbs(work: Work) -> Rival:
    """Frames are stored once, with `next_of` and `stack_compress`."""
    stacked, names = work.stack > 1, ("obs", "act", "rew", "done", "next_obs")
    shape = work.observations.shape[1:] + ((work.stack,) if stacked else ())
    fields = {
        "obs": {"shape": shape, "dtype": work.observations.dtype},
        "act": {"shape": work.actions.shape[1:] or 1, "dtype": work.actions.dtype},
        "rew": {},
        "done": {},
    }
    options: dict[str, Any] = {"next_of": "obs", "stack_compress": "obs"} if stacked else {}
    if not stacked:
        fields["next_obs"] = dict(fields["obs"])
    before = psutil.Process().memory_info().rss  # It does not tell its size.
    if work.priorities is None:
        buffer = cpprb.ReplayBuffer(len(work.actions), fields, **options)
    else:
        buffer = cpprb.PrioritizedReplayBuffer(len(work.actions), fields, alpha=ALPHA, **options)

    def named(values: tuple[Any, ...], axis: int) -> dict[str, Any]:
        step = dict(zip(names, values, strict=True))
        for name in ("obs", "next_obs") if stacked else ():
            step[name] = np.ascontiguousarray(np.moveaxis(step[name], axis, -1))
        return step

    for block in work.blocks():
        buffer.add(**named(block, 1))
    del block
    nbytes = psutil.Process().memory_info().rss - before
    if work.priorities is not None:
        buffer.update_priorities(np.arange(len(work.actions)), work.priorities)
    source = itertools.cycle([named(step, 0) for step in work.first_steps()])
    return Rival(
        lambda: buffer.add(**next(source)),
        buffer.sample,
        lambda new: buffer.update_priorities(buffer.sample(len(new), BETA)["indexes"], new),
        nbytes,
    )


def sb3s(work: Work) -> Rival:
    """Whole stacks, each stored once (`optimize_memory_usage`). It has no priorities."""
    states, actions, *_ = next(work.blocks())
    space = gymnasium.spaces.Box(0, 255, states.shape[1:], states.dtype)
    choices = gymnasium.spaces.Box(0, 18, actions.shape[1:] or (1,), actions.dtype)
    once = work.stack > 1
    buffer = sb3.ReplayBuffer(
        len(work.actions),
        space,
        choices,
        "cpu",
        optimize_memory_usage=once,
        handle_timeout_termination=not once,
    )
    targets = [buffer.observations, buffer.actions, buffer.rewards, buffer.dones]
    targets += [] if once else [buffer.next_observations]
    for number, block in enumerate(work.blocks()):
        for target, column in zip(targets, block, strict=False):
            rows = target[number * _BLOCK :][: len(column)]
            rows[:] = column.reshape(rows.shape)
    buffer.full = True
    steps = ([np.array([value]) for value in step] for step in work.first_steps())
    add = _cycling(buffer.add, ((s, after, a, r, done, [{}]) for s, a, r, done, after in steps))
    return Rival(add, buffer.sample, NotImplemented, sum(each.nbytes for each in targets))


def torchrls(work: Work) -> Rival:
    """Whole stacks in a `LazyTensorStorage`, so that a sample has only to copy them."""
    count, storage = len(work.actions), torchrl.data.LazyTensorStorage(len(work.actions))
    if work.priorities is None:
        buffer = torchrl.data.ReplayBuffer(storage=storage)
    else:
        buffer = torchrl.data.PrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, storage=storage)

    def named(block: tuple[np.ndarray, ...]) -> TensorDict:
        names = "observation", "action", "reward", "done", "next_observation"
        return TensorDict(
            dict(zip(names, map(torch.from_numpy, block), strict=True)), len(block[0])
        )

    for block in work.blocks():
        buffer.extend(named(block))
    if work.priorities is not None:
        buffer.update_priority(torch.arange(count), torch.from_numpy(work.priorities))

    def sample_and_update(new: np.ndarray) -> None:
        _, info = buffer.sample(len(new), return_info=True)
        buffer.update_priority(info["index"], torch.from_numpy(new))

    steps = ((step,) for step in named(next(work.blocks())).unbind(0))
    return Rival(_cycling(buffer.add, steps), buffer.sample, sample_and_update, storage[:].bytes())


RIVALS = {
    OURS: plain,
    COMPRESSED: functools.partial(plain, storage="compressed"),
    ROWS: ours,
    "Dopamine": dopamines,
    "cpprb": cpprbs,
    "Stable-Baselines3": sb3s,
    "TorchRL": torchrls,
}
