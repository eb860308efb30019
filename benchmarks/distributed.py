"""The sharded buffer beside the local one, on real frames, and what a cluster would need."""

import contextlib
import functools
import itertools
import math
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks import frames, loopback
from benchmarks.harness import race, table
from replay import OutOfGraphPrioritizedReplayBuffer
from replay.distributed import ShardedReplayBuffer, connect

ROWS, STREAMS, BLOCK, BATCHES = 100_000, 2, 50, (32, 512)
ROWS_A_CALL = 10 * BLOCK
SETTINGS = {"update_horizon": 3, "alpha": 0.6, "storage": "compressed", "seed": 0}
COLLECTORS = 8, 64, 360


class Subject:
    """A full buffer, and calls that work it as Ape-X does."""

    def __init__(self, shards: int, rows: list[Any], resources: contextlib.ExitStack) -> None:
        shapes = frames.SHAPE, 4, ROWS, 32
        if shards:
            options = {"num_shards": shards, "num_writers": STREAMS, "prioritized": True}
            self.buffer: Any = ShardedReplayBuffer(*shapes, **SETTINGS, **options)
            self.writers = [self.buffer.writer(stream, BLOCK) for stream in range(STREAMS)]
            self._adds = [writer.add for writer in self.writers]
        else:
            self.buffer = OutOfGraphPrioritizedReplayBuffer(
                *shapes, **SETTINGS, num_streams=STREAMS
            )
            self._adds = [functools.partial(self.buffer.add, stream=s) for s in range(STREAMS)]
        resources.enter_context(self.buffer)
        share = len(rows) // STREAMS
        self._sources = [itertools.cycle(rows[s * share :][:share]) for s in range(STREAMS)]
        for _ in range(ROWS // ROWS_A_CALL):
            self.write()

    def write(self) -> None:
        """A writer has one block on its way at most, so this runs at the shards' pace."""
        for _ in range(ROWS_A_CALL // STREAMS):
            for add, source in zip(self._adds, self._sources, strict=True):
                add(*next(source), priority=1.0)

    def sample(self, size: int) -> None:
        self.buffer.update_priorities(self.buffer.sample(size)["keys"], np.ones(size))


class Costs(NamedTuple):
    """Of one row: seconds of processor time in the caller and in the shard, and bytes sent."""

    caller: float
    shard: float
    size: float


def rates(subjects: dict[str, Subject]) -> None:
    def line(work: str, rows: int, call: Callable[[Subject], None]) -> list[str]:
        rivals = {name: functools.partial(call, subject) for name, subject in subjects.items()}
        times = race(rivals, rounds=9, seconds=0.25).values()
        return [
            work,
            *(
                f"{rows / t.median:,.0f} ({rows / t.high:,.0f} to {rows / t.low:,.0f})"
                for t in times
            ),
        ]

    lines = [line(f"written, in blocks of {BLOCK}", ROWS_A_CALL, Subject.write)]
    for size in BATCHES:
        sample = functools.partial(Subject.sample, size=size)
        lines.append(line(f"sampled and updated, batch {size}", size, sample))
    table("Atari rows per second", ["rows", *subjects], lines)


def costs(subject: Subject) -> tuple[Costs, Costs]:
    """What a written and a sampled row cost, with one shard."""
    import ray

    actor = subject.buffer._fleet.links[0].actor
    shard = psutil.Process(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())))

    def processor_time(call: Callable[[], None], rows: int) -> list[float]:
        def used() -> np.ndarray:
            return np.array([time.process_time(), sum(shard.cpu_times()[:2])])

        before, end, calls = used(), time.perf_counter() + 3, 0
        while time.perf_counter() < end:
            call()
            calls += 1
        return ((used() - before) / (calls * rows)).tolist()

    size = BATCHES[-1]
    writing = processor_time(subject.write, ROWS_A_CALL)
    sampling = processor_time(functools.partial(subject.sample, size), size)
    block, _ = subject.writers[0]._in_flight
    written = Costs(*writing, len(pickle.dumps(block, 5)) / BLOCK)
    sampled = Costs(*sampling, len(pickle.dumps(subject.buffer.sample(size), 5)) / size)
    table(
        "The cost of a row",
        ["a row", "processor time in the caller", "in the shard", "bytes sent"],
        (
            [name, f"{each.caller * 1e6:.0f} µs", f"{each.shard * 1e6:.0f} µs", f"{each.size:,.0f}"]
            for name, each in (("written", written), (f"sampled, batch {size}", sampled))
        ),
    )
    return written, sampled


def apex_rates() -> tuple[float, float]:
    """The steps a second of one collector, and then the samples a second of the learner."""
    from agents import console

    console.load_tensorflow()
    import agents

    alone = ["ApexRunner.num_collectors = 1", "DQNAgent.tf_device = '/cpu:0'"]
    free = ["RateLimiter.min_fill = 1", "RateLimiter.samples_per_insert = None"]
    agents.load_gin_configs(["apex_atari"], alone + free)
    with tempfile.TemporaryDirectory() as folder, agents.create_runner(folder) as runner:
        agent, memory = runner._agent, runner._memory
        while len(memory) < 500:
            runner._crew.visit(agent)
            time.sleep(0.2)
        collecting = per_second(lambda: time.sleep(0.5), lambda: len(memory))
        runner._crew.close()
        agent.learn()  # Traces the update.
        return collecting, BATCHES[-1] * per_second(agent.learn, lambda: agent.training_steps)


def per_second(work: Callable[[], Any], count: Callable[[], int], seconds: float = 8) -> float:
    before, start = count(), time.perf_counter()
    while time.perf_counter() < start + seconds:
        work()
    return (count() - before) / (time.perf_counter() - start)


def sizing(written: Costs, sampled: Costs, collecting: float, learning: float) -> None:
    table(
        "Ape-X on Pong",
        ["part", "a second"],
        [
            ["one collector, on one core", f"{collecting:,.0f} steps"],
            ["the learner, on the processor", f"{learning:,.0f} samples"],
        ],
    )
    header = ["collectors", "rows a second", "into the shards", "into the learner"]
    header += ["shards, at half a core each", "cores to receive batches", "updates a second"]
    table(
        "An estimate, at one sample for each row",
        header,
        (
            [
                count,
                f"{round(rows, -2):,.0f}",
                *(f"{rows * each.size * 8 / 1e9:.1f} Gbit/s" for each in (written, sampled)),
                math.ceil(2 * rows * (written.shard + sampled.shard)),
                f"{rows * sampled.caller:.1f}",
                f"{rows / BATCHES[-1]:.0f}",
            ]
            for count, rows in ((count, count * collecting) for count in COLLECTORS)
        ),
    )


def main() -> None:
    if not loopback.is_confined() and (prefix := loopback.prefix()):
        os.execvp(prefix[0], [*prefix, sys.executable, "-m", "benchmarks.distributed"])
    with connect():
        with contextlib.ExitStack() as resources:
            rows, shards = frames.classic_mix().rows(), {"local": 0, "1 shard": 1, "2 shards": 2}
            subjects = {name: Subject(count, rows, resources) for name, count in shards.items()}
            rates(subjects)
            per_row = costs(subjects["1 shard"])
        sizing(*per_row, *apex_rates())


if __name__ == "__main__":
    main()
