"""Timing rivals in turns, and printing the results as Markdown tables."""

import os
import platform
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import psutil

_NAMED = (
    *("numpy", "numba", "tensorflow", "ray"),
    *("dopamine-rl", "cpprb", "stable-baselines3", "torch", "torchrl", "flashbax", "jax"),
)


class Timing(NamedTuple):
    """Seconds per call: the median of the rounds, and their quartiles."""

    median: float
    low: float
    high: float

    @property
    def spread(self) -> str:
        return f"±{(self.high - self.low) / 2 / abs(self.median):.0%}"

    def __str__(self) -> str:
        scale, unit = (1, "s") if self.median >= 0.05 else (1e6, "µs")
        digits = 0 if self.median * scale >= 100 else 1 if scale > 1 else 2
        return f"{self.median * scale:,.{digits}f} {unit} {self.spread}"


def race(
    rivals: dict[str, Callable[[], Any]], rounds: int = 15, seconds: float = 0.04
) -> dict[str, Timing]:
    """Runs each rival for about `seconds` in turn, `rounds` times, so that drift hits all alike."""
    for run in rivals.values():
        run()  # Compiles.
    calls = {name: max(1, int(seconds / _time(run, 3))) for name, run in rivals.items()}
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, run in rivals.items():
            times[name].append(_time(run, calls[name]))
    return {name: summary(values) for name, values in times.items()}


def summary(times: Sequence[float]) -> Timing:
    low, median, high = statistics.quantiles(times, method="inclusive")
    return Timing(median, low, high)


def rate(rounds: Sequence[float]) -> str:
    """The median of some counts a second, with its spread."""
    found = summary(rounds)
    return f"{found.median:,.0f} {found.spread}"


def _time(run: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def once(run: Callable[[], Any]) -> float:
    return _time(run, 1)


def peak_memory(run: Callable[[], Any]) -> tuple[float, int]:
    """The seconds that `run` takes, and the most resident bytes seen meanwhile, every 2 ms."""
    process, done, seen = psutil.Process(), threading.Event(), [0]

    def watch() -> None:
        while not done.wait(0.002):
            seen[0] = max(seen[0], process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        seconds = once(run)
    finally:
        done.set()
        watcher.join()
    return seconds, max(seen[0], process.memory_info().rss)


def ratio(numerator: Timing, denominator: Timing) -> str:
    value = numerator.median / denominator.median
    return f"{value:.{0 if value >= 20 else 1 if value >= 3 else 2}f}x"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = (line.split(": ")[1] for line in lines if line.startswith("model name"))
    installed = {package.name.lower().replace("_", "-") for package in metadata.distributions()}
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in _NAMED if name in installed)
    processor, memory = next(models, platform.processor()), psutil.virtual_memory().total / 1e9
    hardware = f"{os.cpu_count()} cores of {processor}, {memory:.0f} GB, {platform.system()}"
    return f"{hardware}; Python {platform.python_version()}, {versions}."


def dopamine(module: str = "circular_replay_buffer") -> Any:
    """One of Dopamine's replay modules. It imports TensorFlow."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    return __import__(f"dopamine.tf.replay_memory.{module}", fromlist=[module])
