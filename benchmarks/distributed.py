"""Remote writers and shards on three Ray nodes, with real frames; and what a cluster would need.

Reverb needs an older TensorFlow. To race it too, name a Python that has it in `REVERB_PYTHON`.
"""

import functools
import json
import math
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from agents.runs.directory import RunDirectory
from benchmarks import frames, loopback, nodes
from benchmarks.frames import STACK
from benchmarks.harness import rate, table
from benchmarks.writers import (
    BATCH,
    CAPACITY,
    GAMES,
    ROUNDS,
    SECONDS,
    TIME_TO_START,
    Rates,
    act,
    learn,
    transitions,
)
from replay import ReplayBuffer, StagingArea
from replay.distributed import Shards, connect, remote_writer

SPACES = np.zeros(frames.SHAPE, np.uint8), 0
APEX_BLOCK, APEX_BATCH = 50, 512
COLLECTORS = 8, 64, 360


class Actor:
    """Plays one game's recording into whichever writer it was last given."""

    def __init__(self, game: str) -> None:
        self._steps = transitions(game, False)

    def take(self, writer: Any) -> None:
        self._writer = writer
        with writer:
            writer.add(*self._steps[-1])

    def act(self, start: float) -> int:
        return act(self._writer.add, self._writer.flush, self._steps, start)


class Costs(NamedTuple):
    """Of one row: bytes between nodes, and processor seconds in the learner and in its mailbox."""

    size: float
    learner: float
    mailbox: float


def seconds_used(actor: Any) -> float:
    import ray

    return ray.get(actor.__ray_call__.remote(lambda _: time.process_time()))


def start_actors(actors: list[Any], start: float) -> Callable[[], list[int]]:
    import ray

    return functools.partial(ray.get, [actor.act.remote(start) for actor in actors])


def writing(
    cluster: nodes.Nodes, actors: list[Any], buffer: Any, writer_for: Callable[[int], Any]
) -> tuple[list[Rates], float]:
    """The rates of each round, and then the bytes of a row while nobody samples."""
    import ray

    ray.get([actor.take.remote(writer_for(stream)) for stream, actor in enumerate(actors)])
    rounds = []
    for _ in range(1 + ROUNDS):  # The first compiles kernels and touches the pages.
        start = time.monotonic() + TIME_TO_START
        rounds.append(learn(buffer, start, start_actors(actors, start)))
    before = cluster.bytes_moved()
    rows = sum(start_actors(actors, time.monotonic())())
    return rounds[1:], (cluster.bytes_moved() - before) / rows


def reverb() -> list[Rates]:
    """It listens on every interface, so it gets a namespace that has nothing but loopback."""
    with tempfile.TemporaryDirectory() as folder:
        for game in GAMES:
            np.save(Path(folder, game), [step[0] for step in transitions(game, False)])
        script = Path(__file__).with_name("reverb_peer.py")
        command = [*loopback.prefix(), os.environ["REVERB_PYTHON"], script, folder, str(ROUNDS)]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return [Rates(*rates) for rates in json.loads(output)]


def per_second(work: Callable[[], Any], count: Callable[[], float] | None, seconds: float) -> float:
    """How fast `count` rises while `work` is repeated; without one, how often that is."""
    before, start, calls = count() if count else 0, time.perf_counter(), 0
    while time.perf_counter() < start + seconds:
        work()
        calls += 1
    return (count() - before if count else calls) / (time.perf_counter() - start)


def reading(cluster: nodes.Nodes, shards: Shards) -> Iterator[list[str]]:
    with StagingArea(shards) as staged:
        for name, source in ("`sample`", shards), ("staged", staged):
            sample = functools.partial(source.sample, BATCH)
            before = cluster.bytes_moved()
            rates = [per_second(sample, None, SECONDS) for _ in range(ROUNDS)]
            size = (cluster.bytes_moved() - before) / (sum(rates) * SECONDS * BATCH)
            yield [name, rate(rates), f"{size:,.0f}"]


def race(cluster: nodes.Nodes, actors: list[Any]) -> None:
    results: dict[str, tuple[list[Rates], float]] = {}
    with ReplayBuffer(*SPACES, CAPACITY, stack_size=STACK, num_streams=2) as buffer:
        writer_for = functools.partial(remote_writer, buffer)
        results["`remote_writer`"] = writing(cluster, actors, buffer, writer_for)
    away = {"num_shards": 2, "actor_options": {"resources": {"away": 0.6}}}
    with Shards(*SPACES, CAPACITY, stack_size=STACK, **away) as shards:
        # Each actor writes to the shard on the other node.
        there = [nodes.node_of(link.actor) for link in shards._fleet.links]
        results["two shards"] = writing(
            cluster, actors, shards, lambda stream: shards.writer(there.index(2 - stream))
        )
        batches = list(reading(cluster, shards))
    if "REVERB_PYTHON" in os.environ:
        results["Reverb, on one node"] = reverb(), math.nan
    table(
        "Two actors on other nodes, and a learner",
        ["through", "rows a second", "batches a second", "bytes on the cables, for a row"],
        (
            [name, *map(rate, zip(*rates, strict=True)), f"{size:,.0f}".replace("nan", "")]
            for name, (rates, size) in results.items()
        ),
    )
    table("Batches from two idle shards", ["call", "batches a second", "bytes a sample"], batches)


def costs(cluster: nodes.Nodes, actor: Any) -> Costs:
    """With Ape-X's settings, and one actor, so that each block is fetched by itself."""
    import ray

    options = {"stack_size": STACK, "prioritized": True, "storage": "compressed"}
    with ReplayBuffer(*SPACES, CAPACITY, **options) as buffer:
        ray.get(actor.take.remote(remote_writer(buffer, block_size=APEX_BLOCK)))
        mailbox = buffer.engine.receiver.mailbox

        def used() -> np.ndarray:
            return np.array([cluster.bytes_moved(), time.process_time(), seconds_used(mailbox)])

        before = used()
        rows = sum(ray.get(actor.act.remote(time.monotonic())) for _ in range(ROUNDS))
        return Costs(*(used() - before) / rows)


def apex(name: str, folder: str, *bindings: str) -> Any:
    """A runner whose collectors are on the other nodes."""
    from agents import console

    console.load_tensorflow()
    import gin

    import agents

    gin.clear_config()
    away = "ApexRunner.collector_options = {'resources': {'away': 0.6}}"
    agents.load_gin_configs([name], [away, "DQNAgent.tf_device = '/cpu:0'", *bindings])
    return agents.create_runner(folder)


def apex_rates() -> tuple[float, float]:
    """The steps a second of one collector on Pong, and then the samples a second of the learner."""
    free = "RateLimiter.min_fill = 1", "RateLimiter.samples_per_insert = None"
    with (
        tempfile.TemporaryDirectory() as folder,
        apex("apex_atari", folder, "ApexRunner.num_collectors = 1", *free) as runner,
    ):
        agent = runner._agent
        while len(agent.replay) < 500:
            runner._crew.visit(agent)
            time.sleep(0.2)
        collecting = per_second(lambda: time.sleep(0.5), agent.replay.__len__, 8)
        runner._crew.close()
        agent.learn()  # Traces the update.
        return collecting, APEX_BATCH * per_second(agent.learn, None, 8)


def sizing(row: Costs, collecting: float, learning: float) -> None:
    header = ["collectors", "rows a second", "into the learner's node", "cores: learner's thread"]
    table(
        f"An estimate for Pong. A collector plays {collecting:,.0f} steps a second, and this "
        f"learner takes {learning:,.0f} samples",
        [*header, "cores: mailbox", "updates a second, at one sample for each row"],
        (
            [
                count,
                f"{round(rows, -2):,.0f}",
                f"{rows * row.size * 8 / 1e6:.0f} Mbit/s",
                *(f"{rows * seconds:.2f}" for seconds in row[1:]),
                f"{rows / APEX_BATCH:.0f}",
            ]
            for count, rows in ((count, count * collecting) for count in COLLECTORS)
        ),
    )


def cartpole(seeds: range = range(3)) -> None:
    def last_evaluation(seed: int) -> str:
        with tempfile.TemporaryDirectory() as folder:
            apex("apex_cartpole", folder, f"Runner.seed = {seed}").run_experiment()
            return f"{RunDirectory(folder).read_metrics()[-1]['eval_average_return']:.0f}"

    scores = ", ".join(map(last_evaluation, seeds))
    table("Ape-X on CartPole, across the three nodes", ["last evaluation, by seed"], [[scores]])


def main() -> None:
    if not loopback.is_confined() and (prefix := loopback.prefix()):
        os.execvp(prefix[0], [*prefix, sys.executable, "-m", "benchmarks.distributed"])
    if reason := nodes.hindrance():
        sys.exit(f"This benchmark needs three nodes, but {reason}.")
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()  # Nodes share a token, and Ray makes none.
    import ray

    with nodes.Nodes() as cluster, connect(nodes.ADDRESS):
        remote = ray.remote(Actor)
        actors = [remote.options(**nodes.on(n)).remote(game) for n, game in enumerate(GAMES, 1)]
        race(cluster, actors)
        row = costs(cluster, actors[1])
        del actors
        sizing(row, *apex_rates())
        cartpole()


if __name__ == "__main__":
    main()
