"""The files of a run besides its checkpoints: header, metrics, logs and best weights."""

import json
import logging
import os
import pickle
from typing import Any

from agents.runs import archive, checkpoints, layout
from agents.runs.progress import Progress
from replay.util import atomic, paths

_LOGS_KEPT = 4

_log = logging.getLogger(__name__)


class RunDirectory:
    """Reads and writes one run. Only the holder of its lock may write."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.fspath(path):
            raise ValueError("A run needs a directory on a local disk, got ''.")
        self.path = paths.local_path(path, "A run's directory")
        self.checkpoint_root = self.path / layout.CHECKPOINTS

    def exists(self) -> bool:
        """Tells whether a run has started here."""
        return (self.path / layout.HEADER).exists() or any(
            self.checkpoint_root.glob("complete.*.json")
        )

    def require(self) -> None:
        """Raises unless this is a run that this release can read."""
        if not self.exists():
            raise FileNotFoundError(f"{self.path} is not a run: it has no {layout.HEADER}.")
        self.check_version()

    def checkpoints(self) -> list[checkpoints.Checkpoint]:
        return checkpoints.find(self.checkpoint_root)

    def read_header(self) -> dict[str, Any]:
        path = self.path / layout.HEADER
        text = layout.read_bounded(path)
        with layout.parsing(path):
            header = json.loads(text)
        match header:
            case {"format": layout.FORMAT, "version": int(), "checkpointed": bool()}:
                return header
        raise layout.DamagedRunError(f"{path} is not the header of a run.")

    def write_header(self, checkpointed: bool) -> None:
        header = {"format": layout.FORMAT, "version": layout.VERSION, "checkpointed": checkpointed}
        atomic.write(self.path / layout.HEADER, json.dumps(header).encode() + b"\n")

    def check_version(self) -> None:
        """Refuses a newer format. A lost header is no obstacle: markers have the version too."""
        try:
            version = self.read_header()["version"]
        except (FileNotFoundError, layout.DamagedRunError):
            return
        if version not in layout.READABLE_VERSIONS:
            raise ValueError(
                f"{self.path} is a run of format {version}, and this release reads up to "
                f"{layout.VERSION}. Upgrade staged-replay."
            )

    def holds_work(self) -> bool:
        """Tells whether starting from zero would overwrite more than a first, unfinished save."""
        found = self.checkpoints()
        metrics = self.path / layout.METRICS
        if any(each.is_complete or each.number > 0 for each in found):
            return True
        if (metrics.exists() and metrics.stat().st_size) or any(self.path.glob("logs/*_[0-9]*")):
            return True
        try:
            return self.read_header()["checkpointed"]
        except FileNotFoundError:
            return bool(found)

    def read_metrics(self) -> list[dict[str, Any]]:
        """Returns a dict for each finished iteration."""
        path = self.path / layout.METRICS
        lines = layout.read_bounded(path).splitlines() if path.exists() else []
        rows = []
        for number, line in enumerate(lines, 1):
            if line.strip():
                with layout.parsing(f"{path}, line {number},"):
                    rows.append(json.loads(line))
                if not _is_metrics_line(rows[-1]):
                    raise layout.DamagedRunError(f"{path}, line {number}, is not a metrics line.")
        return rows

    def write_metrics(self, progress: Progress) -> list[dict[str, Any]]:
        """Brings `metrics.jsonl` into line with `progress`, and returns the lines it lacked."""
        path = self.path / layout.METRICS
        rows = progress.metrics()
        wanted = "".join(json.dumps(row) + "\n" for row in rows).encode()
        present = path.read_bytes() if path.exists() else b""
        if wanted.startswith(present):
            with path.open("ab") as file:  # Appending keeps `tail -f` working.
                file.write(wanted[len(present) :])
        else:
            atomic.write(path, wanted)
        return rows[present.count(b"\n") :]

    def write_log(self, progress: Progress, prefix: str, period: int) -> None:
        """Writes Dopamine's pickle of all iterations so far. Nothing here ever reads it."""
        number = len(progress.finished) - 1
        directory = self.path / layout.LOGS
        if number < 0 or number % period:
            return
        directory.mkdir(exist_ok=True)
        atomic.write(directory / f"{prefix}_{number}", pickle.dumps(progress.dopamine_logs(), 4))
        for path in directory.iterdir():
            stem, _, suffix = path.name.rpartition("_")
            ours = stem == prefix and suffix.isdecimal()
            if ours and not 0 <= number - int(suffix) < _LOGS_KEPT * period:
                path.unlink()

    def read_best(self) -> dict[str, Any]:
        """Returns the best-evaluated weights (`online`), their `iteration` and their `score`."""
        path = self.path / layout.BEST
        match archive.read(path):
            case {"online": list(), "iteration": int(), "score": float()} as best:
                return best
        raise layout.DamagedRunError(f"{path} does not hold an agent's weights.")

    def read_weights(self, which: str) -> tuple[list[Any], str]:
        """Returns the "best" or the "latest" weights, and words for where they come from."""
        self.require()
        if which == "best":
            if not (self.path / layout.BEST).exists():
                raise FileNotFoundError(
                    f"{self.path} has no {layout.BEST}, which its first evaluation writes. "
                    "Use the latest weights."
                )
            best = self.read_best()
            return best["online"], f"best weights (iteration {best['iteration']})"
        for each in reversed(self.checkpoints()):
            if problems := each.problems(check_replay=False):
                _log.warning("Skipping %s. %s", each, "; ".join(problems))
                continue
            saved = archive.read(each.directory / layout.weights_name(each.number))
            return saved["online"], f"latest weights ({each})"
        raise FileNotFoundError(f"{self.path} has no usable checkpoint.")

    def write_best(self, weights: list[Any], iteration: int, score: float) -> None:
        best = {"online": weights, "iteration": iteration, "score": score}
        archive.write(self.path / layout.BEST, best)


def _is_metrics_line(row: Any) -> bool:
    match row:
        case {
            "iteration": int(),
            "training_steps": int(),
            "train_average_return": int() | float() | None,
            "eval_average_return": int() | float() | None,
        }:
            return True
    return False
