"""What a study reads from one run: its settings, its environment, and how far it has come."""

import contextlib
import functools
import graphlib
import math
import re
from collections.abc import Sequence

import numpy as np

from agents.runs import layout
from agents.runs.directory import RunDirectory
from replay.util import checks

Curve = tuple[np.ndarray, np.ndarray]  # training steps, and a metric after them

_LONGEST_VALUE = 2**16  # Macros that each use the next one twice would have no end.
_MACRO = re.compile(r"%([\w./]+)")


class Run:
    """A run's directory, read without running anything from it."""

    def __init__(self, directory: RunDirectory) -> None:
        directory.require()
        self._directory = directory
        self.path = directory.path
        self.metrics = directory.read_metrics()
        config = layout.read_bounded(self.path / layout.CONFIG).decode("utf-8-sig", "replace")
        self.settings = _bindings(config)

    @property
    def is_set_up_by_gin(self) -> bool:
        """False if Python made the agent: its arguments are then not among the settings."""
        return bool(self._setting("agent_name") or self._setting("create_agent_fn"))

    @functools.cached_property
    def environment(self) -> str:
        """The environment's name in Gymnasium, or else the function that made it."""
        if game := self.settings.get("create_atari_environment.game_name"):
            return f"ALE/{_unquoted(game)}-v5"
        if name := self.settings.get("create_gym_environment.environment_name"):
            name = _unquoted(name).rpartition(":")[2]
            version = _unquoted(self.settings.get("create_gym_environment.version", "v0"))
            return name if re.search(r"-v\d+$", name) else f"{name}-{version}"
        function = self._setting("create_environment_fn") or "unnamed"
        return self._checkpointed.get("environment", function.lstrip("@"))

    @functools.cached_property
    def seed(self) -> int | None:
        """The runner's seed, or None if the run drew its own."""
        seed = self._setting("seed", "Runner") or self._checkpointed.get("Runner.seed", "")
        return int(seed) if seed.isdecimal() else None

    @property
    def steps(self) -> int:
        """The training steps of the finished iterations."""
        return self.metrics[-1]["training_steps"] if self.metrics else 0

    @property
    def planned_iterations(self) -> int | None:
        """`Runner.num_iterations`, or None if it was passed in Python."""
        return self._count("num_iterations")

    @property
    def has_spent_its_steps(self) -> bool:
        """Tells whether the run has reached `Runner.max_training_steps`."""
        return self.steps >= (self._count("max_training_steps") or math.inf)

    def curve(self, metric: str) -> Curve:
        """Returns the iterations that have a value of `metric`."""
        checks.one_of("--metric", metric, list({key: 0 for row in self.metrics for key in row}))
        rows = [row for row in self.metrics if row.get(metric) is not None]
        if not rows:
            raise ValueError(f"{self.path} has no values of {metric}.")
        for row in rows:
            if not isinstance(row[metric], int | float) or not math.isfinite(row[metric]):
                raise ValueError(
                    f"{self.path} has {row[metric]!r} for {metric} in iteration "
                    f"{row['iteration']}, which is not a finite number."
                )
        steps, values = np.array([(row["training_steps"], row[metric]) for row in rows], float).T
        return steps, values

    def _setting(self, parameter: str, owner: str = "") -> str | None:
        """A subclass's binding beats that of `Runner`, which then is not in the file."""
        for name, value in self.settings.items():
            if name.endswith(f"{owner}.{parameter}") and value != "None":
                return value
        return None

    def _count(self, parameter: str) -> int | None:
        with layout.parsing(self.path / layout.CONFIG):
            value = self._setting(parameter, "Runner")
            return None if value is None else int(float(value))

    @functools.cached_property
    def _checkpointed(self) -> dict[str, str]:
        """The newest checkpoint's settings, which name what was chosen in Python too."""
        for checkpoint in reversed(self._directory.checkpoints()):
            with contextlib.suppress(FileNotFoundError, layout.DamagedRunError):
                return checkpoint.read_marker().settings
        return {}


def find(names: Sequence[str]) -> list[Run]:
    """Returns the runs at or below these paths, each once."""
    found = {}
    for name in names:
        given = RunDirectory(name)
        inside = [] if given.exists() else sorted(given.path.glob(f"**/{layout.HEADER}"))
        for directory in [RunDirectory(header.parent) for header in inside] or [given]:
            found[directory.path.resolve()] = directory
    return [Run(directory) for directory in found.values()]


def _bindings(config: str) -> dict[str, str]:
    """Returns each binding's value as text, with each macro replaced by its value."""
    # gin continues a long value on indented lines.
    lines = re.sub(r"\\?\r?\n +", "", config).splitlines()
    statements = [line.partition(" = ") for line in lines if line and not line.startswith("#")]
    values = {name: value for name, _, value in statements}
    macros = set(_MACRO.findall(config)) & values.keys()
    # A macro may use another, which is then replaced first.
    uses = {name: set(_MACRO.findall(values[name])) & macros for name in values}
    for name in graphlib.TopologicalSorter(uses).static_order():
        value = _MACRO.sub(lambda use: values.get(use[1], use[0]), values[name])
        values[name] = value[:_LONGEST_VALUE]
    return {name: value for name, value in values.items() if name not in macros}


def _unquoted(value: str) -> str:
    return value.strip("'\"")
