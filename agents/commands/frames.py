"""Draws transitions sampled from a replay checkpoint, for `replay inspect --frames`."""

from pathlib import Path
from typing import Any

import numpy as np

from replay.core.storage import QUIETLY_COMPRESSED
from replay.restore import restore_buffer
from replay.util import checks

_ROWS = 6


def draw(directory: str, suffix: str, path: Path) -> None:
    """Draws a row for each sample: its stack, oldest first, and then the next observation."""
    figures = checks.from_extra("matplotlib.figure", "plot")
    with restore_buffer(directory, suffix, storage=QUIETLY_COMPRESSED, seed=0) as buffer:
        try:
            batch = buffer.sample(_ROWS)
        except RuntimeError as error:
            raise ValueError(f"There is nothing to draw: {error}") from error
    states = _images(batch["state"])
    next_states = _images(batch["next_state"])
    frames = np.concatenate([states, next_states[..., -1:]], axis=-1)  # [B, H, W, C, K + 1]
    low = float(frames.min())
    high = float(frames.max())
    frames = (frames.astype(np.float32) - low) / ((high - low) or 1)
    columns = frames.shape[-1]
    figure = figures.Figure((1.4 * columns + 1.4, 1.4 * _ROWS), layout="constrained")
    grid = figure.subplots(_ROWS, columns, squeeze=False)
    for (row, column), axes in np.ndenumerate(grid):
        axes.imshow(frames[row, ..., column], cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set(xticks=[], yticks=[])
    for axes, age in zip(grid[0], range(columns - 2, -2, -1), strict=True):
        axes.set_title({0: "t", -1: "next"}.get(age, f"t-{age}"), fontsize=10)
    for row, axes in enumerate(grid[:, 0]):
        axes.set_ylabel(_caption(batch, row), rotation=0, ha="right", va="center", fontsize=9)
    figure.savefig(path, dpi=100)


def _images(states: Any) -> np.ndarray:
    """Returns [B, H, W, C, K] with 1 or 3 channels. A vector becomes one line of pixels."""
    if isinstance(states, dict):
        return max(map(_images, states.values()), key=np.size)
    batch, *shape, stack = states.shape if states.ndim > 1 else (*states.shape, 1)
    if len(shape) == 3 and shape[2] == 3:
        return states.reshape(batch, *shape, stack)
    height = shape[0] if len(shape) > 1 and shape[1] > 1 else 1
    return states.reshape(batch, height, -1, 1, stack)


def _caption(batch: dict[str, Any], row: int) -> str:
    shown = {"slot": "indices", "action": "action", "reward": "reward", "terminal": "terminal"}
    return "\n".join(
        f"{label} {np.array2string(batch[key][row], precision=2, threshold=4)}"
        for label, key in shown.items()
    )
