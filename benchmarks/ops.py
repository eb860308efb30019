"""What the sample op adds to a graph, beside the least that a `tf.py_function` could."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from benchmarks import frames, small
from benchmarks.atari import filled
from benchmarks.harness import dopamine, race, table
from replay import OutOfGraphReplayBuffer, WrappedReplayBuffer

COUNT = 16
ZERO = tf.constant(0.0)
Op = Callable[[], Any]


def nothing() -> Any:
    return tf.random.uniform(())  # Not a constant, which would be folded away.


def empty_op(work: Callable[[], Any] = tuple) -> Any:
    """An op that does `work`, and hands nothing of it to the graph."""
    return tf.py_function(lambda: (work(), ZERO)[1], [], tf.float32)


def used(op: Op) -> Op:
    """Runs all of `op` and hands out one number, as a graph that learns from the batch would."""

    def run() -> Any:
        with tf.control_dependencies(tf.nest.flatten(op())):
            return nothing()

    return run


def in_function(op: Op) -> Callable[[], Any]:
    return tf.function(used(op), autograph=False).get_concrete_function()


def in_dataset(op: Op) -> Callable[[], Any]:
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False  # Nothing is to overlap.
    dataset = (
        tf.data.Dataset.from_tensors(0).repeat().map(lambda _: used(op)()).with_options(options)
    )
    return functools.partial(next, iter(dataset))


def in_session(op: Op) -> Callable[[], Any]:
    with tf.Graph().as_default():
        return tf.compat.v1.Session().make_callable(used(op)())


def added(times: dict[str, Any], name: str) -> float:
    """Microseconds beyond the graph that samples nothing."""
    return 1e6 * (times[name].median - times["nothing"].median)


def one_batch(work: str, memory: Any, theirs: Op) -> Iterator[list[object]]:
    wrapper = WrappedReplayBuffer(wrapped_memory=memory)
    for place, run in (
        ("`tf.function`", in_function),
        ("`tf.data`", in_dataset),
        ("`Session`", in_session),
    ):
        ops = {"nothing": nothing, "empty": empty_op, "ours": wrapper.sample}
        ops["discarding"] = functools.partial(empty_op, memory.sample)
        if run is in_session:
            ops["Dopamine"] = theirs
        times = race({name: run(op) for name, op in ops.items()} | {"numpy": memory.sample}, 11)
        least = added(times, "empty") + 1e6 * times["numpy"].median
        ours = added(times, "ours")
        peer = f"{added(times, 'Dopamine') / ours:.1f}x" if "Dopamine" in times else ""
        ratios = f"**{ours / least:.2f}x**", f"{added(times, 'discarding') / least:.2f}x"
        yield [work, place, f"{least:,.0f} µs", f"{ours:,.0f} µs", *ratios, peer]


def dopamines_op(memory: Any) -> Op:
    """Dopamine's wrapper, around its own buffer with the same rows."""
    settings = {
        "update_horizon": memory._update_horizon,
        "replay_capacity": memory._replay_capacity,
    }
    for name in "batch_size", "observation_dtype", "action_shape", "action_dtype":
        settings[name] = getattr(memory, f"_{name}")

    def op() -> Any:
        wrapper = dopamine().WrappedReplayBuffer(
            memory._observation_shape, memory._stack_size, **settings
        )
        wrapper.memory._store = dict(memory._store)
        wrapper.memory.add_count = memory.add_count
        wrapper.memory.invalid_range = memory.invalid_range
        return list(wrapper.transition.values())

    return op


def many_batches(memory: Any) -> Iterator[list[object]]:
    wrapper = WrappedReplayBuffer(wrapped_memory=memory)
    for size in 32, 256:
        calls = {"nothing": nothing, "ours": functools.partial(wrapper.sample, size, count=COUNT)}
        numpy = {"numpy": functools.partial(memory.sample, size)}
        times = race({name: in_function(op) for name, op in calls.items()} | numpy, 11)
        each = added(times, "ours") / COUNT
        yield [
            size,
            times["numpy"],
            f"{each:.1f} µs",
            f"**{each / 1e6 / times['numpy'].median:.2f}x**",
        ]


def main() -> None:
    atari = filled(OutOfGraphReplayBuffer, frames.classic_mix())
    rows = OutOfGraphReplayBuffer((17,), 1, small.ROWS, small.BATCH, **small.SMALL)
    small.assign(rows, small.steps(small.ROWS))
    works = {"Atari, 32": atari, "small, 256": rows}
    ratios = "ratio", "an op that discards its batch", "Dopamine's op / ours"
    table(
        "Time that sampling adds to a graph",
        ["work", "in", "empty op and numpy", "our op", *ratios],
        (
            row
            for work, memory in works.items()
            for row in one_batch(work, memory, dopamines_op(memory))
        ),
    )
    header = ["batch", "numpy", "op, for each batch", "ratio"]
    table(f"`sample(count={COUNT})` of small rows as one op", header, many_batches(rows))


if __name__ == "__main__":
    main()
