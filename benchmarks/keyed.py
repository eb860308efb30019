"""The keyed buffer beside cpprb, through the same calls."""

import functools
import importlib
import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import cpprb
import numpy as np
import psutil

from benchmarks import frames
from benchmarks.harness import race, ratio, table
from benchmarks.small import BATCH, RANDOM, ROWS, steps
from replay import keyed

CPPRB_FIELDS = {"obs": {"shape": 17}, "act": {"shape": 6}, "rew": {}, "done": {}}
ATARI_ROWS = 100_000


def compared(
    work: str, make: Callable[[Any], Callable[[], Any]], buffers: list[Any]
) -> list[object]:
    times = race({"ours": make(buffers[0]), "cpprb": make(buffers[1])})
    return [work, times["ours"], ratio(times["cpprb"], times["ours"])]


def small() -> Iterator[list[object]]:
    fields = CPPRB_FIELDS | {"next_obs": {"shape": 17}}
    rows = dict(zip(CPPRB_FIELDS, steps(ROWS), strict=True))
    rows["next_obs"] = np.roll(rows["obs"], -1, axis=0)
    one = {name: column[0] if column.ndim > 1 else column.item(0) for name, column in rows.items()}
    uniform = [module.ReplayBuffer(ROWS, dict(fields)) for module in (keyed, cpprb)]
    ranked = [module.PrioritizedReplayBuffer(ROWS, dict(fields)) for module in (keyed, cpprb)]
    priorities = RANDOM.random(ROWS, np.float32)
    for plain, prioritized in zip(uniform, ranked, strict=True):
        plain.add(**rows)
        prioritized.add(**rows, priorities=priorities)
    new = priorities[:BATCH]
    yield compared("`add`", lambda b: functools.partial(b.add, **one), uniform)
    yield compared("`sample(256)`", lambda b: functools.partial(b.sample, BATCH), uniform)
    work = "prioritized `sample(256)` and update"
    yield compared(
        work, lambda b: lambda: b.update_priorities(b.sample(BATCH)["indexes"], new), ranked
    )


def atari_steps(count: int) -> Iterator[dict[str, Any]]:
    """Steps with whole stacks, which start an episode with zeros."""
    blank = stack = np.zeros((*frames.SHAPE, 4), np.uint8)
    step = None
    for frame, action, reward, done in frames.classic_rows(count + 1):
        following = np.concatenate([stack[..., 1:], frame[..., None]], axis=-1)
        if step is not None:
            yield step | {"next_obs": following}
        if step is not None and step["done"]:
            following = np.concatenate([blank[..., 1:], frame[..., None]], axis=-1)
        stack, step = following, {"obs": following, "act": action, "rew": reward, "done": done}


def add_step(buffer: Any, step: dict[str, Any]) -> None:
    buffer.add(**step)
    if step["done"]:
        buffer.on_episode_end()


def atari_buffer(module: str, rows: int) -> Any:
    fields = {
        "obs": {"shape": (*frames.SHAPE, 4), "dtype": np.uint8},
        "act": {},
        "rew": {},
        "done": {},
    }
    buffer = importlib.import_module(module).ReplayBuffer(
        rows, fields, next_of="obs", stack_compress="obs"
    )
    for step in atari_steps(rows):
        add_step(buffer, step)
    return buffer


def resident_growth(module: str) -> int:
    atari_buffer(module, 50)  # Loads the code, which is not the buffer's memory.
    before = psutil.Process().memory_info().rss
    buffer = atari_buffer(module, ATARI_ROWS)
    assert buffer.get_stored_size() == ATARI_ROWS
    return psutil.Process().memory_info().rss - before


def atari() -> Iterator[list[object]]:
    modules = "replay.keyed", "cpprb"
    with ProcessPoolExecutor(
        2, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        ours, theirs = pool.map(resident_growth, modules)
    buffers, recent = (
        [atari_buffer(module, ATARI_ROWS) for module in modules],
        list(atari_steps(2000)),
    )

    def adder(buffer: Any) -> Callable[[], None]:
        source = itertools.cycle(recent)
        return lambda: add_step(buffer, next(source))

    def contiguous(buffer: Any) -> Callable[[], Any]:
        return lambda: [np.ascontiguousarray(array) for array in buffer.sample(32).values()]

    yield compared("Atari `sample(32)`", lambda b: functools.partial(b.sample, 32), buffers)
    yield compared("the same, made contiguous", contiguous, buffers)
    yield compared("Atari `add`", adder, buffers)
    yield ["Atari memory", f"{ours / 1e6:.1f} MB", f"{theirs / ours:.3f}x"]


def main() -> None:
    table(
        "The keyed buffer",
        ["work", "ours", "cpprb / ours"],
        itertools.chain(small(), atari()),
    )


if __name__ == "__main__":
    main()
