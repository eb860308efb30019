"""What both TensorFlow wrappers do with the buffer that they wrap."""

import collections
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from replay.buffer.requests import Readable, Request, get_each
from replay.buffer.schema import ReplayElement, Spec, specs_of
from replay.buffer.source import Source
from replay.buffer.staging import StagingArea
from replay.checkpoint import background
from replay.core.outputs import aligned_copies
from replay.graph import ops, tensors
from replay.graph.foreign import ForeignMemory
from replay.util import nest
from replay.util.checks import accepts, whole_number
from replay.util.closing import Closing
from replay.util.folders import open_folder

_MAY_VARY = ("update_horizon", "gamma", "newest")
_NOT_GIVEN: Any = object()
_SHORTCUTS = {
    **{"states": "state", "actions": "action", "rewards": "reward", "next_states": "next_state"},
    **{"next_actions": "next_action", "next_rewards": "next_reward"},
    **{"terminals": "terminal", "indices": "indices"},
}


class Wrapper(Readable, Closing):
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
    _to_tensor = tensors.ToTensor()

    def _wrap(self, memory: Any, arguments: dict[str, Any]) -> None:
        self.memory = memory
        if not (self._has_tuple or hasattr(memory, "_batch_size")):
            raise TypeError(
                "wrapped_memory must be a replay.ReplayBuffer, a source such as a Mix, or have "
                f"Dopamine's sample_transition_batch and get_transition_elements; got {memory!r}."
            )
        self.batch_size = arguments["batch_size"] if self._has_tuple else memory._batch_size
        self._staging_depth = whole_number("staging_depth", arguments["staging_depth"])
        if self._staging_depth != 1 and not arguments["use_staging"]:
            warnings.warn("staging_depth has no effect without use_staging.", stacklevel=2)
        self._device = tensors.other_than_cpu(arguments["device"])
        self._full_discount = arguments["gamma"] ** arguments["update_horizon"]
        self.create_sampling_ops(arguments["use_staging"])

    def create_sampling_ops(self, use_staging: bool) -> None:
        """Sets up staging and, in a TensorFlow 1 graph, builds `transition`. It never samples."""
        self._set_up_staging(use_staging)
        if not tensors.tensorflow().compat.v1.executing_eagerly_outside_functions():
            if self._has_tuple:
                elements = self.memory.get_transition_elements()
                self.unpack_transition(list(self._tuple_op(elements)), elements)
            else:
                self._unpack(self.sample())
            if use_staging:
                self._prefetch_batch = self._prefetch_op()

    def _set_up_staging(self, use_staging: bool) -> None:
        if self._staging is not None:
            self._staging.close()
        self._staging = None
        self._to_tensor = tensors.ToTensor(self._device)
        if use_staging:
            self._staging = StagingArea(self._source, self._staging_depth, self._to_tensor)

    def unpack_transition(
        self, transition_tensors: Sequence[Any], transition_type: Sequence[ReplayElement]
    ) -> None:
        """Sets `transition`, and `states` and the other shortcuts into it."""
        self._unpack(_by_name(transition_tensors, transition_type))

    def _unpack(self, transition: dict[str, Any]) -> None:
        self.transition = transition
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
        transition = self._current_transition()
        if _SHORTCUTS[name] not in transition:
            raise AttributeError(f"There are no {name}: the batches hold {', '.join(transition)}.")
        return transition[_SHORTCUTS[name]]

    def _current_transition(self) -> dict[str, Any]:
        """A fresh batch when eager; while tracing, the one batch of each call."""
        tf = tensors.tensorflow()
        if tf.executing_eagerly():
            return self._new_transition()
        # The graph keeps its own tensors, so they go when it does.
        graph = tf.compat.v1.get_default_graph()
        built = graph._replay_transitions = getattr(graph, "_replay_transitions", {})
        if self not in built:
            built[self] = self._new_transition()
        return built[self]

    def _new_transition(self) -> dict[str, Any]:
        if not self._has_tuple:
            return self.sample()
        elements = self.memory.get_transition_elements()
        if tensors.tensorflow().executing_eagerly():
            return _by_name(self._fetch(self._transition_request(), self._to_tensor), elements)
        return _by_name(self._tuple_op(elements), elements)

    def _tuple_op(self, elements: Sequence[ReplayElement]) -> Sequence[Any]:
        specs = tuple(specs_of(shape, _numpy_dtypes(dtype)) for _, shape, dtype in elements)
        fetch = functools.partial(self._fetch, self._transition_request(), None)
        return tensors.on_device(ops.batch_op(fetch, [], specs, self._is_exact), self._device)

    @property
    def _has_tuple(self) -> bool:
        return getattr(self.memory, "_has_tuple", hasattr(self.memory, "get_transition_elements"))

    def _transition_request(self) -> Request:
        method = "sample_transition_batch" if self._has_tuple else "sample"
        return self._checked(Request(method, (None,)))

    def _prefetch(self) -> None:
        if self._staging is not None:
            self._staging._prefetch(self._transition_request(), None)

    def _prefetch_op(self) -> Any:
        tf = tensors.tensorflow()
        with tf.name_scope("sample_replay"), tf.device("/cpu:*"):
            return ops.python_op(self._prefetch, [], [], "replay_prefetch_py_func")

    @property
    def _source(self) -> Any:
        if isinstance(self.memory, Source):
            return self.memory
        return ForeignMemory(self.memory, self._full_discount or 0.0)

    @property
    def _is_exact(self) -> bool:
        """Whether the memory's arrays are new ones, of just the shapes and dtypes that it says."""
        return isinstance(self.memory, Source) and self.memory._can_plan()

    def _checked(self, request: Request) -> Request:
        if len(request.args) == 2 and request.args[0] is None:  # Sequences need a size.
            return request.checked(self.batch_size)
        return request.checked(self.memory._batch_size if isinstance(self.memory, Source) else None)

    def _fetch(self, request: Request, convert: Callable[[Any], Any] | None) -> Any:
        """One batch. An op takes it as arrays, since it could not use tensors on a device."""
        if self._staging is not None:
            return self._staging._take(request, convert)
        if self._is_exact:
            batch = request.call(self.memory)
        else:
            batch = aligned_copies(request.call(self._source))
        return batch if convert is None else nest.map_leaves(convert, batch)

    def _fetch_keys(self, keys: Any) -> Any:
        return self._fetch(Request("get", (keys.numpy(),)), None)

    def _serve(self, request: Request) -> Any:
        """Tensors: eagerly without a copy, or as an op inside a graph."""
        if tensors.tensorflow().executing_eagerly():
            return self._fetch(self._checked(request), self._to_tensor)
        return tensors.on_device(self._op(request), self._device)

    def _op(self, request: Request) -> Any:
        tf = tensors.tensorflow()
        if request.method == "valid_keys":
            fetch = functools.partial(self._fetch, request, None)
            return ops.batch_op(fetch, [], Spec((None,), np.dtype(np.int64)), pack=False)
        if request.method == "get":
            keys = tf.convert_to_tensor(request.args[0])
            specs = self._source._batch_specs(Request("get", tuple(keys.shape)))
            return ops.batch_op(self._fetch_keys, [keys], specs, self._is_exact)
        # These change no shape, so they may be tensors, whose values come with each run.
        varying = {n: v for n, v in request.options if n in _MAY_VARY and tf.is_tensor(v)}
        constant = tuple(item for item in request.options if item[0] not in varying)
        fixed = self._checked(request._replace(options=constant))

        def fetch_now(*values: Any) -> Any:
            if not values:
                return self._fetch(fixed, None)
            options = (*fixed.options, *zip(varying, values, strict=True))
            return self._fetch(self._checked(fixed._replace(options=options)), None)

        specs = self._source._batch_specs(fixed)
        return ops.batch_op(fetch_now, list(varying.values()), specs, self._is_exact)

    def epoch(self, batch_size: int | None = None) -> Any:
        """`memory.epoch` as tensors. In a graph it is a `tf.data.Dataset`, new on each pass."""
        tf = tensors.tensorflow()
        if tf.executing_eagerly():
            if self._staging is not None:
                return self._staging.epoch(batch_size)
            return self._read_epoch(batch_size, self._to_tensor)
        specs = self._source._batch_specs(Request("get", (None,)))
        return tf.data.Dataset.from_generator(
            functools.partial(self._read_epoch, batch_size, tensors.to_tensor),
            output_signature=nest.map_structure(lambda s: tf.TensorSpec(s.shape, s.dtype), specs),
        )

    def _read_epoch(self, batch_size: int | None, convert: Callable[[Any], Any]) -> Iterator[Any]:
        def get(keys: np.ndarray) -> Any:
            return self._fetch(Request("get", (keys,)), convert)

        return get_each(self.memory, self.memory._epoch_keys(batch_size), get)

    def as_dataset(self, batch_size: int | None = None, length: int | None = None) -> Any:
        """An endless `tf.data.Dataset` of `sample()` batches, or of sequences of `length`.

        `tf.data` reads ahead by itself, so which batches it gives is not repeatable.
        """
        tf = tensors.tensorflow()
        request = Request("sample", (batch_size,))
        if length is not None:
            request = Request("sample_sequences", (batch_size, length))
        if self._device is not None:
            warnings.warn(
                "A dataset's batches stay on the CPU, where tf.data runs. End your pipeline with "
                f"tf.data.experimental.prefetch_to_device({self._device!r}).",
                stacklevel=2,
            )
        batch = tf.autograph.experimental.do_not_convert(lambda _: self._op(request))
        return tf.data.Dataset.from_tensors(0).repeat().map(batch)

    def update(self, keys: Any, **values: Any) -> Any:
        """`memory.update`: at once in eager code, and as an op inside a graph."""

        def write(keys: Any, *leaves: Any) -> None:
            self._before_change()
            self.memory.update(keys, **nest.pack(form, leaves))

        form = nest.map_leaves(lambda _: 0, values)
        inputs = [keys, *nest.flatten_like(form, values)]
        if tensors.tensorflow().executing_eagerly():
            return write(*inputs)
        return ops.python_op(write, inputs, [], "replay_update_py_func")

    @property
    def dropped_updates(self) -> int:
        """How many updates came too late, for a row that had been overwritten."""
        return self.memory.dropped_updates

    @dropped_updates.setter
    def dropped_updates(self, count: int) -> None:
        self.memory.dropped_updates = count

    def _before_change(self) -> None:
        if self._staging is not None:
            self._staging.wait()

    def add(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        terminal: Any = _NOT_GIVEN,
        *args: Any,
        **options: Any,
    ) -> None:
        """`memory.add`. For a `ReplayBuffer`, the fourth value is the next observation."""
        self._before_change()
        rest = args if terminal is _NOT_GIVEN else (terminal, *args)
        self.memory.add(observation, action, reward, *rest, **options)

    def add_batch(self, *args: Any, **options: Any) -> None:
        """`memory.add_batch`."""
        self._before_change()
        self.memory.add_batch(*args, **options)

    def extend(self, *args: Any, **options: Any) -> None:
        """`memory.extend`, which a `ReplayBuffer` has."""
        self._before_change()
        self.memory.extend(*args, **options)

    def end_episode(self, final_observation: Any = _NOT_GIVEN, stream: int = 0) -> None:
        """`memory.end_episode`."""
        self._before_change()
        if final_observation is _NOT_GIVEN:
            self.memory.end_episode(stream=stream)
        else:
            self.memory.end_episode(final_observation, stream)

    def reseed(self, seed: int | None) -> None:
        """`memory.reseed`."""
        self._before_change()
        self.memory.reseed(seed)

    def save(
        self, checkpoint_dir: Any, iteration_number: int, *, wait: bool = True
    ) -> Future[None] | None:
        """`memory.save`, which includes the staged batches."""
        self._before_change()
        options = {"wait": False} if not wait and accepts(self.memory.save, "wait") else {}
        future = self.memory.save(checkpoint_dir, iteration_number, **options)
        if wait or isinstance(future, Future):
            return None if wait else future
        name = type(self.memory).__name__
        warnings.warn(f"{name}.save returns no future, so wait=False has no effect.", stacklevel=2)
        background.wait_for(open_folder(checkpoint_dir))  # An override may have dropped one.
        return background.finished()

    def load(
        self, checkpoint_dir: Any, suffix: int | str, *, strict: bool = False, keep: str = "newest"
    ) -> None:
        """`memory.load`, which replaces the staged batches."""
        self._before_change()
        # A foreign `load` may know neither keyword, so they go only where they matter.
        options: dict[str, Any] = {"strict": True} if strict else {}
        if keep != "newest":
            options["keep"] = keep
        self.memory.load(checkpoint_dir, suffix, **options)
        if self._staging is not None and self._staging.memory is not self.memory:
            self._staging._restore(())

    def __len__(self) -> int:
        return len(self.memory)

    def __bool__(self) -> bool:
        return True

    @property
    def nbytes(self) -> int:
        """The bytes that `memory` takes."""
        return self.memory.nbytes

    @property
    def num_streams(self) -> int:
        """How many environments add to `memory`."""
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

    def __getstate__(self) -> dict[str, Any]:
        staged = None
        if self._staging is not None:
            with self._staging._areas.lock:
                staged = self._staging._snapshot()
        return vars(self) | {"_staging": staged, "_to_tensor": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _staging=None)
        self._set_up_staging(state["_staging"] is not None)
        if self._staging is not None:
            self._staging._restore(state["_staging"])


def _numpy_dtypes(dtypes: Any) -> Any:
    """A dtype, or dicts of them, as numpy's. They may have been declared as TensorFlow's."""
    return nest.map_leaves(lambda dtype: np.dtype(getattr(dtype, "as_numpy_dtype", dtype)), dtypes)


def _by_name(values: Sequence[Any], elements: Sequence[ReplayElement]) -> dict[str, Any]:
    return collections.OrderedDict(zip((element.name for element in elements), values, strict=True))
