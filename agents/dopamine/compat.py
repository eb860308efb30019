"""What exists only for agents, runners and buffers that were written for Dopamine."""

import functools
import inspect
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from operator import setitem
from types import SimpleNamespace
from typing import Any

import numpy as np

from replay.buffer.source import Source
from replay.offline import FixedReplayBuffer
from replay.prioritized_replay_buffer import WrappedPrioritizedReplayBuffer
from replay.util import checks

# Dopamine's names for DQN's defaults, which suit Atari.
NATURE_DQN_OBSERVATION_SHAPE = (84, 84)
NATURE_DQN_DTYPE = np.uint8
NATURE_DQN_STACK_SIZE = 4

PROTOCOL = ("begin_episode", "step", "end_episode")
# Dopamine's hooks that nothing here calls, each with the one that does its work.
AGENT_HOOKS = {
    "_build_networks": "_head or _create_network",
    "_network_template": "_create_network",
    "_get_network_type": "_create_network",
    "_build_target_q_op": "_loss",
    "_build_target_distribution": "_loss",
    "_build_target_quantile_values_op": "_loss",
    "_build_train_op": "_loss",
    "_build_sync_op": "_sync_targets",
}
RUNNER_HOOKS = {
    "_run_one_episode": "_play",
    "_run_continued_episode": "_play",
    "_run_one_phase": "_run_train_phase or _run_eval_phase",
    "_initialize_episode": "the environment's reset",
    "_run_one_step": "the environment's step",
    "_end_episode": "the agent's end_episode",
    "_create_directories": "__init__",
    "_initialize_checkpointer_and_maybe_resume": "_start",
    "_checkpoint_experiment": "_save",
    "_log_experiment": "_run_one_iteration",
    "_save_tensorboard_summaries": "_run_one_iteration",
}
_PORTING = 'See "Porting an agent" in docs/adapters/dopamine.md.'

_log = logging.getLogger(__name__)


def warn_of_dead_hooks(cls: type, hooks: Mapping[str, str]) -> None:
    """Warns of each of `hooks` that the class defines."""
    for hook, successor in hooks.items():
        if hasattr(cls, hook):
            warnings.warn(
                f"{cls.__name__} defines {hook}, which Dopamine called but this package does not. "
                f"Override {successor} instead. {_PORTING}",
                stacklevel=2,
            )


def warn_of_phase_hooks(runner: Any) -> None:
    """Warns of hooks that have our names, but need Dopamine's arguments."""
    for hook in "_run_one_iteration", "_run_train_phase", "_run_eval_phase":
        try:
            inspect.signature(getattr(runner, hook)).bind()
        except TypeError:
            warnings.warn(
                f"{type(runner).__name__}.{hook} must take no arguments here. {_PORTING}",
                stacklevel=2,
            )


def warn_of_lost_time_limits(agent: Any) -> None:
    """Warns of an `end_episode` with the arguments of Dopamine's first releases."""
    if hasattr(agent, "end_episode") and not checks.accepts(agent.end_episode, "terminal"):
        _log.warning("The agent's end_episode has no `terminal`, so a time limit counts as one.")


def accepted(function: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """Returns those of the keyword arguments that `function` takes."""
    return {name: value for name, value in options.items() if checks.accepts(function, name)}


def memory_of(buffer: Any) -> Any:
    """Returns the buffer inside a wrapper, or else the buffer itself."""
    return getattr(buffer, "memory", buffer)


def start_saving(buffer: Any, directory: str, number: int) -> Any:
    """Saves a buffer in the background, and returns the future. One of Dopamine's just saves."""
    layers = buffer, memory_of(buffer)
    if all(checks.accepts(each.save, "wait") for each in layers):
        return buffer.save(directory, number, wait=False)
    buffer.save(directory, number)
    return None


def load_buffer(buffer: Any, directory: os.PathLike[str], number: int) -> None:
    """Loads an agent's buffer: strictly, unless a `load` has only Dopamine's arguments."""
    import tensorflow as tf  # Ape-X's collectors import this module before they set TensorFlow up.

    options = accepted(memory_of(buffer).load, **accepted(buffer.load, strict=True))
    try:
        buffer.load(os.fspath(directory), number, **options)
    except FileNotFoundError:  # Ours may be of both kinds.
        raise
    except tf.errors.NotFoundError as error:  # This is how Dopamine's buffers say it.
        raise FileNotFoundError(error.message) from error


def overridden(agent: Any, hooks: Iterable[str]) -> list[str]:
    """Returns those of an agent's hooks that are not this package's."""
    return [hook for hook in hooks if not getattr(agent, hook).__module__.startswith("agents.")]


def stream_keyword(stream: int) -> dict[str, int]:
    """Returns a hook's keyword for a stream. The first needs none, so Dopamine's overrides work."""
    return {"stream": stream} if stream else {}


def require_hooks_for_streams(agent: Any) -> None:
    """Refuses several environments for an agent that overrides a hook as if there were one."""
    unfit = overridden(agent, [*PROTOCOL, "_select_action"])
    for hook in "_reset_state", "_record_observation", "_store_transition":
        if not checks.accepts(getattr(agent, hook), "stream"):
            unfit.append(hook)
    if unfit:
        raise ValueError(
            f"{type(agent).__name__}.{unfit[0]} is written for one environment, so it needs "
            'num_envs = 1 and whole_episodes = True. See "Many environments" in docs/training.md.'
        )


def of_the_first_stream(values: Callable[[Any], list[Any]]) -> Any:
    """Returns a property for the first item of one of an agent's lists by stream."""
    return property(
        lambda agent: values(agent)[0], lambda agent, new: setitem(values(agent), 0, new)
    )


def is_foreign(buffer: Any) -> bool:
    """Tells whether a wrapper's memory is another's, which has only Dopamine's methods."""
    return not isinstance(memory_of(buffer), Source)


def knows_time_limits(buffer: Any) -> bool:
    """False for a memory that has Dopamine's `add`, and no other way to end an episode."""
    memory = memory_of(buffer)
    return hasattr(memory, "end_episode") or not hasattr(memory, "add")


def has_priorities(buffer: Any) -> bool:
    """Tells whether a buffer is prioritized. Of a foreign memory, only its wrapper says so."""
    if is_foreign(buffer):
        return isinstance(buffer, WrappedPrioritizedReplayBuffer)
    return buffer.prioritized


def with_weights(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """Gives Dopamine's weights to a batch that has none: 1 / sqrt(priority), at most 1."""
    if "weights" in batch or "sampling_probabilities" not in batch:
        return batch
    weights = 1 / np.sqrt(np.asarray(batch["sampling_probabilities"], np.float32) + 1e-10)
    return {**batch, "weights": weights / weights.max()}


def update_priorities(buffer: Any, keys: Any, priorities: np.ndarray) -> None:
    """Sets priorities by key, or for a foreign memory by slot."""
    if is_foreign(buffer):
        buffer.tf_set_priority(np.int32(keys), priorities)
    else:
        buffer.update_priorities(keys, priorities)


def sink_of(buffer: Any) -> Any:
    """Returns a buffer's sink, or one for a memory whose `add` has only Dopamine's arguments."""
    memory = memory_of(buffer)
    if isinstance(memory, FixedReplayBuffer):  # As in batch_rl, the agent plays and stores nothing.
        return SimpleNamespace(num_streams=1, add=lambda *_, **__: None)
    if is_foreign(buffer) or _lacks_priority_keyword(memory.__class__):
        return _RowSink(buffer)
    return buffer.sink


def end_episodes(buffer: Any) -> None:
    """Ends each stream's open episode, in a buffer that knows of other ends than terminals."""
    if not (is_foreign(buffer) or isinstance(memory_of(buffer), FixedReplayBuffer)):
        for stream in range(buffer.sink.num_streams):
            buffer.sink.end_episode(stream=stream)


@functools.cache
def _lacks_priority_keyword(cls: Any) -> bool:
    return hasattr(cls, "set_priority") and not checks.accepts(cls.add, "priority")


class _RowSink:
    """Adds as Dopamine's agents do: any priority comes last, and is the largest so far."""

    num_streams = 1

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer
        self._memory = memory_of(buffer)

    def add(
        self,
        *step: Any,
        next_observation: Any,
        terminated: bool,
        truncated: bool,
        stream: int,
        priority: Any,
        autoreset: bool = False,
        **extras: Any,
    ) -> None:
        values = list(extras.values())
        if has_priorities(self._buffer):
            tree = getattr(self._memory, "sum_tree", None)
            largest = tree.max_recorded_priority if tree else 1.0
            values.append(largest if priority is None else priority)
        self._buffer.add(*step, terminated, *values)
        if truncated:
            self._buffer.end_episode(None if autoreset else next_observation)


class ProtocolPlayer:
    """Lets the loop play an agent through `begin_episode`, `step` and `end_episode`.

    Each of those gets the step's `info` if it has a parameter of that name.
    """

    def __init__(self, agent: Any) -> None:
        self._agent = agent
        self._takes_info: dict[str, bool] = {}

    def choose_actions(self, steps: Mapping[int, Any]) -> list[Any]:
        step = steps[0]
        if step.first:
            return [self._call("begin_episode", step.info, step.observation)]
        return [self._call("step", step.info, step.reward, step.observation)]

    def close_episode(self, stream: int, step: Any) -> None:
        ending = {} if step.terminal else {"terminal": False, "final_observation": step.observation}
        ending = accepted(self._agent.end_episode, **ending)
        self._call("end_episode", step.info, step.reward, **ending)

    def _call(self, name: str, info: Any, *arguments: Any, **options: Any) -> Any:
        method = getattr(self._agent, name)
        if name not in self._takes_info:
            self._takes_info[name] = "info" in inspect.signature(method).parameters
        if self._takes_info[name]:
            options["info"] = info
        return method(*arguments, **options)
