"""Describe a run, a replay checkpoint (ours or Dopamine's), or a dataset."""

import argparse
import json
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

from agents.commands import common, datasets, targets
from agents.runs import layout
from agents.runs.directory import RunDirectory
from agents.study import tables
from replay import checkpoint
from replay.util import paths

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a run, replay checkpoints, or a dataset")
    parser.add_argument("--suffix", metavar="N", help="which replay checkpoint (default: newest)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--frames", metavar="FILE", help="draw sampled stacks into a .png")
    parser.add_argument(
        "--dataset", action="store_true", help="load a run's or a folder's shards as one dataset"
    )
    datasets.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    found = datasets.format_of(arguments.path)
    is_file = os.path.isfile(paths.path_or_url(arguments.path))
    if arguments.dataset or (found != "replay" and (found or is_file)):
        _inspect_dataset(arguments)
        return
    picture = arguments.frames and common.output_path(arguments.frames, [".png"])
    target = targets.resolve(arguments.path, arguments.suffix)
    if isinstance(target, RunDirectory):
        report, newest = _describe_run(target)
    else:
        report = {"kind": "replay", "path": target.directory, "checkpoints": target.suffixes}
        newest = target.directory, target.suffixes[-1]
    report["replay"] = newest and checkpoint.describe(*newest)
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_as_text(report)))
    if picture:
        from agents.commands import frames

        if newest is None:
            raise FileNotFoundError(f"{arguments.path} has no saved replay buffer to draw from.")
        frames.draw(*newest, picture)
        _log.info("Wrote %s", picture)


def _inspect_dataset(arguments: argparse.Namespace) -> None:
    if arguments.frames:
        raise ValueError("--frames draws from a replay checkpoint, which `replay convert` makes.")
    report = datasets.describe(datasets.load(arguments, arguments.suffix), arguments.path)
    lines = _lines(datasets.rows(report))
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(lines))


def _describe_run(run: RunDirectory) -> tuple[dict[str, Any], tuple[str, str] | None]:
    """Returns the description, and the directory and suffix of the newest buffer."""
    markers = {}
    for each in run.checkpoints():
        try:
            markers[each] = each.read_marker()
        except (FileNotFoundError, layout.DamagedRunError) as error:
            _log.warning("Skipping %s. %s", each, error)
    newest = next(reversed(markers.values()), None)
    settings = newest.settings if newest else {}
    metrics = newest.progress.metrics() if newest else []
    evaluated = [row for row in reversed(metrics) if row["eval_average_return"] is not None]
    report = {
        "kind": "run",
        "path": os.fspath(run.path),
        "agent": settings.get("agent"),
        "environment": settings.get("environment"),
        "iterations": len(metrics),
        "training_steps": newest.progress.training_steps if newest else 0,
        "latest": metrics[-1] if metrics else None,
        "best": max(evaluated, key=lambda row: row["eval_average_return"], default=None),
        "checkpoints": [str(each).removeprefix("checkpoint ") for each in markers],
        "bytes_on_disk": sum(path.stat().st_size for path in run.path.rglob("*") if path.is_file()),
        "settings": settings,
    }
    buffers = [(os.fspath(c.directory), str(c.number)) for c, m in markers.items() if m.has_replay]
    return report, buffers[-1] if buffers else None


def _as_text(report: dict[str, Any]) -> Iterator[str]:
    rows = list(_run_rows(report)) if report["kind"] == "run" else [("path", report["path"])]
    rows.append(("checkpoints", ", ".join(report["checkpoints"]) or "none"))
    rows.extend(_replay_rows(report["replay"]) if report["replay"] else [("replay", "not saved")])
    return _lines(rows)


def _lines(rows: Iterable[tuple[str, str]]) -> Iterator[str]:
    return (tables.printable(f"{label:<12} {value}") for label, value in rows)


def _run_rows(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "run", f"{report['path']} ({_size(report['bytes_on_disk'])})"
    yield from ((key, report[key]) for key in ("agent", "environment") if report[key])
    yield "progress", f"{report['iterations']} iterations, {report['training_steps']:,} steps"
    for key in "latest", "best":
        if row := report[key]:
            returns = {phase: row[f"{phase}_average_return"] for phase in ("train", "eval")}
            listed = [f"{phase} return {x:.1f}" for phase, x in returns.items() if x is not None]
            yield key, ", ".join([f"iteration {row['iteration']}", *listed])


def _replay_rows(replay: dict[str, Any]) -> Iterator[tuple[str, str]]:
    kind = "prioritized" if replay["prioritized"] else "uniform"
    yield "replay", f"checkpoint {replay['suffix']}, {kind}, format {replay['format']}"
    for index, (name, field) in enumerate(replay["fields"].items()):
        yield "" if index else "  fields", f"{name}: {field['dtype']} {list(field['shape'])}"
    yield "  stack", f"{replay['stack_size'] or 'unknown'}, streams {replay['num_streams']}"
    fill = replay["rows"] / max(replay["capacity"], 1)
    yield "  fill", f"{replay['rows']:,} of {replay['capacity']:,} rows ({fill:.0%})"
    yield "  episodes", f"{replay['episodes']:,}, with {replay['steps']:,} steps"
    if returns := replay["returns"]:
        yield "  returns", "mean {mean:.4g}, min {min:.4g}, max {max:.4g}".format(**returns)
    yield (
        "  size",
        f"{_size(replay['bytes_on_disk'])} on disk, {_size(replay['bytes_in_memory'])} raw",
    )


def _size(count: int) -> str:
    from tqdm import tqdm

    return tqdm.format_sizeof(count, "B")
