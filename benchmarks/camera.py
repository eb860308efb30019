"""`storage="zstd"` on colour frames from a moving camera."""

import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cramjam
import numpy as np

from benchmarks import extra_buffers, frames
from benchmarks.atari import HORIZON, adder
from benchmarks.harness import race, ratio, table
from replay import OutOfGraphReplayBuffer

STACK, BATCH = 3, 256
CORES = os.cpu_count() or 1


def filled(steps: frames.Steps, storage: str) -> Any:
    count, *shape = steps.frames.shape
    buffer = OutOfGraphReplayBuffer(tuple(shape), STACK, count, BATCH, HORIZON, storage=storage)
    with warnings.catch_warnings(action="ignore"):  # "compressed" says that it saves little.
        for row in steps.rows():
            buffer.add(*row)
    return buffer


def sizes() -> Iterator[list[str]]:
    """How much smaller than plain storage each codec is, in each scenario and in all."""
    totals = np.zeros(3)
    for name in frames.DOOM:
        steps = frames.recording(name, frames.DOOM_STEPS)
        held = np.array([filled(steps, kind).nbytes for kind in ("memory", "zstd", "compressed")])
        totals += held
        yield [name, *(f"{factor:.1f}x" for factor in held[0] / held[1:])]
    yield ["all four", *(f"{factor:.1f}x" for factor in totals[0] / totals[1:])]


def _zstd_frame(frame: np.ndarray) -> bytes:
    """What the codec stores, worked out with numpy."""
    planes = np.diff(frame, axis=0, prepend=np.uint8(0)).transpose(2, 0, 1).copy()
    planes[::2] -= planes[1]
    return bytes(cramjam.zstd.compress(planes.reshape(-1), 1))


def bare_decoding(steps: frames.Steps, pool: ThreadPoolExecutor) -> Callable[[], Any]:
    """The library alone on all cores, given a batch's distinct frames end to end."""
    compressed = functools.cache(lambda row: _zstd_frame(steps.frames[row]))
    random = np.random.default_rng(0)
    batches = []
    for _ in range(4):
        starts = random.integers(len(steps.frames) - STACK - HORIZON, size=(BATCH, 1))
        rows = random.permutation(np.unique(starts + np.arange(STACK + HORIZON)))
        batches.append([b"".join(map(compressed, part)) for part in np.array_split(rows, CORES)])
    outs = np.empty((CORES, (BATCH * (STACK + HORIZON) // CORES + 1) * steps.frames[0].size), "u1")
    source = itertools.cycle(batches)
    return lambda: list(pool.map(cramjam.zstd.decompress_into, next(source), outs))


def main() -> None:
    table("Smaller by", ["scenario", '`"zstd"`', '`"compressed"`'], sizes())
    steps = frames.camera_mix()
    packed = filled(steps, "zstd")
    plain = filled(steps, "memory")
    with ThreadPoolExecutor(CORES) as pool:
        calls = {"zstd": packed.sample, "plain": plain.sample, "bare": bare_decoding(steps, pool)}
        times = race(calls, seconds=0.1) | race({"add": adder(packed, steps)})
    ratios = (ratio(times["zstd"], times[name]) for name in ("bare", "plain"))
    header = ["`sample(256)`", "ours / decoding alone", "ours / plain", "`add`"]
    table("Speed", header, [[times["zstd"], *ratios, times["add"]]])
    table(
        "Beside sb3-extra-buffers",
        extra_buffers.HEADER,
        extra_buffers.compare(steps, STACK, packed),
    )


if __name__ == "__main__":
    main()
