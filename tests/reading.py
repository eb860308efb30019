"""Checks of the reading calls against the list-based model, for any buffer that has them.

A game has a `model`, `options`, and `check_row`. Row n has the extra `tag` n, reward 16 n, and with
priorities, priority n % 4.
"""

import copy

import numpy as np
import pytest

from replay.util import nest
from tests.helpers import assert_same


def check_reading(game, buffer, bits):
    """`bits` chooses among the options."""
    choose = np.random.default_rng(bits)
    _check_keys(game, buffer)
    _check_options(game, buffer, choose)
    _check_trajectories(game, buffer, choose)


def _may_be_drawn(game, number):
    return game.options.alpha is None or number % 4 > 0


def _drawable(game, model):
    """By the number of the first step, stream by stream and oldest first."""
    transitions = (t for t in model.transitions().values() if _may_be_drawn(game, t.window[0]))
    return {transition.window[0]: transition for transition in transitions}


def _check_keys(game, buffer):
    drawable, keys = _drawable(game, game.model), buffer.valid_keys()
    batch = buffer.get(keys)
    assert batch["tag"].tolist() == list(drawable)
    assert_same(batch["keys"], keys)
    for place, transition in enumerate(drawable.values()):
        game.check_row(batch, place, transition)
    assert sorted(tag for batch in buffer.epoch(3) for tag in batch["tag"]) == sorted(drawable)


def _check_options(game, buffer, choose):
    model = copy.copy(game.model)
    model.horizon = int(choose.integers(1, min(5, model.size - model.stack_size) + 1))
    newest = int(choose.integers(len(model.streams), 12)) if choose.integers(2) else None
    drawable = _drawable(game, model)
    if newest:
        drawable = {n: t for n, t in drawable.items() if n in model.newest_steps(newest)}
    options = {"update_horizon": model.horizon, "gamma": 0.25, "newest": newest}
    with pytest.raises(RuntimeError, match="Cannot sample a batch"):
        buffer.sample(len(drawable) + 1, replace=False, **options)
    if not drawable:
        return
    assert set(buffer.sample(60 * len(drawable), **options)["tag"].tolist()) == set(drawable)
    batches = buffer.sample(len(drawable), replace=False, count=2, **options)
    assert np.sort(batches["tag"]).tolist() == [sorted(drawable)] * 2
    assert game.options.alpha is None or batches["weights"].max(axis=1).tolist() == [1, 1]
    for place, number in enumerate(batches["tag"][1].tolist()):
        game.check_row(batches, (1, place), drawable[number], gamma=0.25)


def _check_trajectories(game, buffer, choose):
    length, burn_in, stride = choose.integers([1, 0, 1], [6, 4, 4]).tolist()
    flags = dict(zip(("cross_episodes", "full"), choose.random(2) < 0.4, strict=True))
    expected = game.model.trajectories(length, burn_in, stride=stride, **flags)
    expected = {n: rows for n, rows in expected.items() if _may_be_drawn(game, n)}
    options = {"length": length, "burn_in": burn_in, "stride": stride, **flags}
    if not expected:
        with pytest.raises(RuntimeError, match="none fits"):
            buffer.sample_trajectories(3, **options)
        return
    batch = buffer.sample_trajectories(60 * len(expected), **options)
    assert ("weights" in batch) == (game.options.alpha is not None)
    batch.pop("weights", None)
    anchors, lanes = np.unique(batch["tag"][:, burn_in], return_index=True)
    assert anchors.tolist() == sorted(expected)
    for anchor, lane in zip(anchors.tolist(), lanes, strict=True):
        for time, entry in enumerate(expected[anchor]):
            _check_entry(game, nest.map_leaves(lambda a: a[lane, time], batch), entry)  # noqa: B023
    stored = batch["keys"] >= 0
    pairs = set(zip(batch["keys"][stored].tolist(), batch["tag"][stored].tolist(), strict=True))
    assert len(pairs) == len(dict(pairs))
    keys, tags = batch["keys"][lanes], batch["tag"][lanes]
    buffer.update(keys, tag=-1 - tags)
    again = buffer.sample_trajectories(9, **options)
    assert (again["tag"][again["keys"] >= 0] < 0).all()
    buffer.update(keys.astype(np.int32), tag=tags)


def _check_entry(game, row, entry):
    if entry is None:
        assert row.pop("keys") == -1
        assert not any(np.any(value) for value in nest.flatten(row))
        return
    assert_same(row["state"], game.options.state(list(map(abs, entry.state))))
    flags = [row[name] for name in ("mask", "is_first", "is_last", "is_terminal")]
    assert flags == [True, entry.is_first, entry.is_last, entry.is_terminal]
    assert (row["keys"] == -1) == (entry.row is None)
    if entry.is_last:
        assert not any(np.any(value) for value in nest.flatten((row["reward"], row["action"])))
    else:
        assert (row["tag"], row["reward"]) == (entry.row.number, 16 * entry.row.number)
