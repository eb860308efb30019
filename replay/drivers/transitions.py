"""Turning windows of rows into transitions, on arrays or on tensors."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from replay.drivers.bridge import array_module, tensorflow, untraced
from replay.drivers.time_steps import FIRST, LAST, TimeStep
from replay.drivers.trajectories import PolicyStep, Trajectory, Transition
from replay.util.nest import map_structure


@untraced
def to_transition(trajectory: Trajectory, next_trajectory: Trajectory | None = None) -> Transition:
    """`[B, T]` rows as `[B, T - 1]` transitions, or each row paired with its `next_trajectory`.

    The reward and discount of the first time step are not known, and are zeros.
    """
    rows = trajectory
    following = next_trajectory
    xp = array_module(trajectory)
    if following is None:
        _require_windows(trajectory)
        rows = map_structure(lambda leaf: leaf[:, :-1], trajectory)
        following = map_structure(lambda leaf: leaf[:, 1:], trajectory)
    unknown = map_structure(xp.zeros_like, (rows.reward, rows.discount))
    return Transition(
        TimeStep(rows.step_type, unknown[0], unknown[1], rows.observation),
        PolicyStep(rows.action, (), rows.policy_info),
        TimeStep(rows.next_step_type, rows.reward, rows.discount, following.observation),
    )


def to_transition_spec(trajectory_spec: Trajectory) -> Transition:
    """The spec of the transitions that rows of this spec give."""
    spec = trajectory_spec
    time_step = TimeStep(spec.step_type, spec.reward, spec.discount, spec.observation)
    return Transition(time_step, PolicyStep(spec.action, (), spec.policy_info), time_step)


@untraced
def to_n_step_transition(trajectory: Trajectory, gamma: Any) -> Transition:
    """`[B, n + 1]` rows as `[B]` transitions, each over the L <= n steps of its first episode.

    reward = sum over j < L of gamma^j * r_j * d_0 * ... * d_(j-1), and
    discount = gamma^(L-1) * d_0 * ... * d_(L-1): the learner supplies the last gamma.

    A window without a step, such as one that starts on a boundary row, has step type LAST, reward
    0 and discount 0. The reward and discount of the first time step are not known, and are NaN.
    """
    _require_windows(trajectory)
    xp = array_module(trajectory, gamma)
    rows = map_structure(xp.asarray, trajectory)
    within = _within_first_episode(xp, rows)  # [B, n]
    steps = xp.sum(xp.asarray(within, np.int32), axis=1)  # [B]
    length = xp.maximum(steps, 1)
    weights, discounts = _weights(xp, rows.discount[:, :-1], gamma)  # [B, n]
    newest = functools.partial(_column, xp, length - 1)
    start = map_structure(lambda leaf: leaf[:, 0], rows)
    unknown = map_structure(lambda x: x * np.nan, (start.reward, start.discount))
    return Transition(
        TimeStep(
            xp.where(steps > 0, start.step_type, LAST), unknown[0], unknown[1], start.observation
        ),
        PolicyStep(start.action, (), start.policy_info),
        TimeStep(
            newest(rows.next_step_type),
            map_structure(_weighted_sum(xp, weights, within), rows.reward),
            newest(xp.where(within, discounts, xp.zeros_like(discounts))),
            map_structure(functools.partial(_column, xp, length), rows.observation),
        ),
    )


def _within_first_episode(xp: Any, rows: Trajectory) -> Any:
    """Which of the first n rows are steps of the first one's episode, with a known outcome."""
    # After a reset by the caller, the next row does not hold the next observation.
    abandoned = (rows.step_type[:, 1:] == FIRST) & (rows.discount[:, :-1] != 0)
    stops = (rows.step_type[:, :-1] == LAST) | abandoned
    stops |= _shifted(xp, rows.step_type[:, 1:] == FIRST, xp.zeros_like)
    return xp.cumsum(xp.asarray(stops, np.int32), axis=1) == 0


def _weights(xp: Any, discounts: Any, gamma: Any) -> tuple[Any, Any]:
    """The weight of each step's reward, and the discount of a window that ends with that step."""
    gamma = xp.asarray(gamma, discounts.dtype)
    weights = xp.cumprod(_shifted(xp, gamma * discounts, xp.ones_like), axis=1)
    return weights, weights * discounts


def _shifted(xp: Any, values: Any, fill: Callable[[Any], Any]) -> Any:
    """`[B, n]` values, each one column later."""
    return xp.concatenate([fill(values[:, :1]), values[:, :-1]], axis=1)


def _weighted_sum(xp: Any, weights: Any, within: Any) -> Callable[[Any], Any]:
    def total(rewards: Any) -> Any:
        spread = (..., *[None] * (len(rewards.shape) - 2))  # [B, n] to [B, n, *reward]
        counted = xp.where(within[spread], rewards[:, :-1], xp.zeros_like(rewards[:, :-1]))
        return xp.sum(xp.asarray(weights, rewards.dtype)[spread] * counted, axis=1)

    return total


def _column(xp: Any, columns: Any, values: Any) -> Any:
    """`values[b, columns[b]]` for each b."""
    if xp is np:
        return values[np.arange(len(values)), columns]
    return tensorflow().gather(values, columns, batch_dims=1)


def _require_windows(rows: Trajectory) -> None:
    shape = tuple(rows.step_type.shape)
    if len(shape) != 2 or (shape[1] is not None and shape[1] < 2):
        raise ValueError(
            f"Transitions need rows of shape [B, T] with T >= 2, but step_type has shape {shape}."
        )
