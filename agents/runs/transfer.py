"""Starts an agent from another run's weights, as far as they fit."""

import itertools
import logging
import os
from typing import Any

import numpy as np

from agents.runs import layout
from agents.runs.directory import RunDirectory
from replay.util import paths

_log = logging.getLogger(__name__)


def init_from(source: str | os.PathLike[str], agent: Any) -> None:
    """Gives the agent a run's latest weights, or its best ones if `source` is its best.npz.

    Weights are paired in the order in which the networks hold them. A layer is loaded only if all
    of its own have the right shape: a bias means nothing beside a new kernel.
    """
    if not hasattr(agent, "_acting_weights"):
        raise ValueError(f"init_from needs a DQNAgent, got {type(agent).__name__}.")
    path = paths.local_path(source, "init_from")
    run, which = (path.parent, "best") if path.name == layout.BEST else (path, "latest")
    saved, origin = RunDirectory(run).read_weights(which)
    variables = agent._acting_weights()
    weights = agent.get_weights()
    pairs = zip(itertools.count(), variables, itertools.chain(saved, itertools.repeat(None)))
    left_out = []
    loaded = 0
    for layer, group in itertools.groupby(pairs, lambda pair: _layer_of(pair[1])):
        members = list(group)
        if mismatches := [text for _, *pair in members if (text := _mismatch(*pair))]:
            left_out.append(f"{layer} starts anew: {mismatches[0]}.")
            continue
        for place, _, value in members:
            weights[place] = value
        loaded += len(members)
    if not loaded:
        raise ValueError(f"init_from: no layer of {run} fits this agent. {' '.join(left_out)}")
    if len(saved) > len(variables):
        left_out.append(f"This agent has no place for the last {len(saved) - len(variables)}.")
    agent.set_weights(weights)
    _log.info("Loaded %d of the %d arrays in the %s of %s.", loaded, len(saved), origin, run)
    for line in left_out:
        _log.warning("init_from: %s", line)


def _layer_of(variable: Any) -> str:
    name = getattr(variable, "path", variable.name)
    return name.rpartition("/")[0] or name


def _mismatch(variable: Any, value: Any) -> str | None:
    if value is None:
        return f"nothing was saved for its {variable.name}"
    if np.shape(value) != (shape := tuple(variable.shape)):
        return f"its {variable.name} has shape {shape}, and the saved one {np.shape(value)}"
    return None
