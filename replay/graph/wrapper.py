"""What both TensorFlow wrappers do with the buffer that they wrap."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

from replay.buffer.schema import ReplayElement
from replay.core.outputs import aligned_copies
from replay.graph import tensors
from replay.graph.foreign import TupleMemory
from replay.staging import StagingArea
from replay.util.checks import whole_number

_SHORTCUTS = {
    **{"states": "state", "actions": "action", "rewards": "reward", "next_states": "next_state"},
    **{"next_actions": "next_action", "next_rewards": "next_reward"},
    **{"terminals": "terminal", "indices": "indices"},
}


class Wrapper:
    """Feeds TensorFlow from `memory`.

    tensor2tensor skips the constructor, sets only `memory` and `batch_size`, and calls
    `create_sampling_ops`, so everything else has a default here.
    """

    memory: Any
    batch_size: int
    _staging: StagingArea | None = None
    _staging_depth = 1
    _device: str | None = None
    _full_discount: float | None = None

    def _wrap(self, memory: Any, arguments: dict[str, Any]) -> None:
        self.memory, self.batch_size = memory, arguments["batch_size"]
        self._staging_depth = whole_number("staging_depth", arguments["staging_depth"])
        self._device = tensors.other_than_cpu(arguments["device"])
        self._full_discount = arguments["gamma"] ** arguments["update_horizon"]
        self.create_sampling_ops(arguments["use_staging"])

    def create_sampling_ops(self, use_staging: bool) -> None:
        """Sets up staging and, in a TensorFlow 1 graph, builds `transition`. It never samples."""
        if self._staging is not None:
            self._staging.close()
        self._staging = None
        if use_staging:
            convert = functools.partial(tensors.to_tensor, device=self._device)
            self._staging = StagingArea(self._source, self._staging_depth, convert)
        if not tensors.tensorflow().compat.v1.executing_eagerly_outside_functions():
            elements = self.memory.get_transition_elements()
            self.unpack_transition(self._transition_tensors(elements), elements)
            if use_staging:
                self._prefetch_batch = self._prefetch_op()

    def unpack_transition(
        self, transition_tensors: Sequence[Any], transition_type: Sequence[ReplayElement]
    ) -> None:
        """Sets `transition`, and `states` and the other shortcuts into it."""
        self.transition = _by_name(transition_tensors, transition_type)
        for shortcut, name in _SHORTCUTS.items():
            if name in self.transition:
                setattr(self, shortcut, self.transition[name])

    def __getattr__(self, name: str) -> Any:
        """`transition`, its shortcuts and `_prefetch_batch`, for a wrapper built in eager mode."""
        if name == "_prefetch_batch" and self._staging is not None:
            eager = tensors.tensorflow().executing_eagerly()
            return self._prefetch if eager else self._prefetch_op()
        if name == "transition":
            return self._current_transition()
        if name not in _SHORTCUTS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if tensors.tensorflow().executing_eagerly():
            raise AttributeError(
                f"In eager mode, {name} would not belong to the same batch as the other tensors. "
                "Use sample() or transition, each of which draws one whole batch."
            )
        return self._current_transition()[_SHORTCUTS[name]]

    def _current_transition(self) -> dict[str, Any]:
        """A fresh batch when eager; while tracing, the one batch of each call."""
        tf, elements = tensors.tensorflow(), self.memory.get_transition_elements()
        if tf.executing_eagerly():
            return _by_name(self._fetch("sample_transition_batch", None), elements)
        # The graph keeps its own tensors, so they go when it does.
        graph = tf.compat.v1.get_default_graph()
        built = graph._replay_transitions = getattr(graph, "_replay_transitions", {})
        if self not in built:
            built[self] = _by_name(self._transition_tensors(elements), elements)
        return built[self]

    def _transition_tensors(self, elements: Sequence[ReplayElement]) -> list[Any]:
        specs = tuple(tensors.spec_of(element.shape, element.type) for element in elements)
        fetch = functools.partial(self._fetch, "sample_transition_batch", None)
        return list(tensors.batch_op(fetch, specs))

    def _prefetch(self) -> None:
        if self._staging is not None:
            self._staging._prefetch(self._staging._request("sample_transition_batch", None))

    def _prefetch_op(self) -> Any:
        tf = tensors.tensorflow()
        with tf.name_scope("sample_replay"), tf.device("/cpu:*"):
            return tensors.python_op(self._prefetch, [], [], "replay_prefetch_py_func")

    @property
    def _source(self) -> Any:
        if hasattr(type(self.memory), "_stage"):
            return self.memory
        return TupleMemory(self.memory, self._full_discount or 0.0)

    def _fetch(self, method: str, batch_size: int | None, *length: int) -> Any:
        """One batch as eager tensors."""
        if self._staging is not None:
            return getattr(self._staging, method)(batch_size, *length)
        source = self._source
        args = () if batch_size is None and not length else (batch_size, *length)
        batch = getattr(source, method)(*args)
        if source is not self.memory or source._samples_its_own_way():
            batch = aligned_copies(batch)
        return tensors.to_tensors(batch, self._device)

    def _specs(self, batch_size: int | None, length: int | None) -> dict[str, Any]:
        elements = self._source._sample_elements(batch_size, length)
        return {name: tensors.spec_of(shape, dtype) for name, shape, dtype in elements}

    def sample(self, batch_size: int | None = None) -> dict[str, Any]:
        """`memory.sample` as tensors: eagerly without a copy, or as an op inside a graph."""
        if tensors.tensorflow().executing_eagerly():
            return self._fetch("sample", batch_size)
        return self._dict_op(lambda: self._fetch("sample", batch_size), batch_size, None)

    def sample_sequences(self, batch_size: int | None, length: int) -> dict[str, Any]:
        """`memory.sample_sequences` as tensors."""
        count = self.batch_size if batch_size is None else batch_size
        fetch = functools.partial(self._fetch, "sample_sequences", count, length)
        return (
            fetch()
            if tensors.tensorflow().executing_eagerly()
            else self._dict_op(fetch, count, length)
        )

    def _dict_op(
        self, fetch: Callable[[], dict[str, Any]], batch_size: int | None, length: int | None
    ) -> dict[str, Any]:
        specs = self._specs(batch_size, length)
        return tensors.batch_op(lambda: {k: v for k, v in fetch().items() if k in specs}, specs)

    def as_dataset(self, batch_size: int | None = None, length: int | None = None) -> Any:
        """An endless `tf.data.Dataset` of `sample()` batches, or of sequences of `length`.

        `tf.data` reads ahead by itself, so which batches it gives is not repeatable.
        """
        tf = tensors.tensorflow()

        @tf.autograph.experimental.do_not_convert
        def batch(_: Any) -> dict[str, Any]:
            return (
                self.sample(batch_size)
                if length is None
                else self.sample_sequences(batch_size, length)
            )

        return tf.data.Dataset.from_tensors(0).repeat().map(batch)

    def _before_change(self) -> None:
        if self._staging is not None:
            self._staging.wait()

    def add(
        self, observation: Any, action: Any, reward: Any, terminal: Any, *args: Any, **options: Any
    ) -> None:
        """`memory.add`."""
        self._before_change()
        self.memory.add(observation, action, reward, terminal, *args, **options)

    def add_batch(self, *args: Any, **options: Any) -> None:
        """`memory.add_batch`."""
        self._before_change()
        self.memory.add_batch(*args, **options)

    def end_episode(self, final_observation: Any, stream: int = 0) -> None:
        """`memory.end_episode`."""
        self._before_change()
        self.memory.end_episode(final_observation, stream)

    def save(self, checkpoint_dir: Any, iteration_number: int) -> None:
        """`memory.save`, which includes the staged batches."""
        self._before_change()
        self.memory.save(checkpoint_dir, iteration_number)

    def load(self, checkpoint_dir: Any, suffix: int | str, *, strict: bool = False) -> None:
        """`memory.load`, which replaces the staged batches."""
        self._before_change()
        self.memory.load(checkpoint_dir, suffix, **({"strict": True} if strict else {}))
        if self._staging is not None and self._staging.memory is not self.memory:
            self._staging._restore(())

    def __len__(self) -> int:
        return len(self.memory)

    def __bool__(self) -> bool:
        return True

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes

    @property
    def num_streams(self) -> int:
        return getattr(self.memory, "num_streams", 1)

    @property
    def _lock(self) -> Any:
        return self.memory._lock

    @_lock.setter
    def _lock(self, lock: Any) -> None:
        self.memory._lock = lock

    def close(self) -> None:
        """Stops the staging worker, and closes `memory`."""
        if self._staging is not None:
            self._staging.close()
        if hasattr(self.memory, "close"):
            self.memory.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _by_name(values: Sequence[Any], elements: Sequence[ReplayElement]) -> dict[str, Any]:
    return collections.OrderedDict(zip((element.name for element in elements), values, strict=True))
