"""Policies that draw their actions uniformly."""

from collections.abc import Callable
from typing import Any

import numpy as np

from replay.core.randomness import make_generator
from replay.drivers.policies import PyPolicy, TFPyPolicy
from replay.drivers.specs import BoundedArraySpec
from replay.drivers.time_steps import TimeStep
from replay.drivers.trajectories import PolicyStep
from replay.util.nest import flatten, is_leaf, pack


class RandomPyPolicy(PyPolicy):
    """Uniform actions within the spec's bounds. An infinite bound gives a normal tail instead."""

    def __init__(
        self, time_step_spec: TimeStep, action_spec: Any, *, seed: int | None = None
    ) -> None:
        super().__init__(time_step_spec, action_spec)
        self._generator = make_generator(seed)
        self._leaves = [_Leaf(BoundedArraySpec.from_spec(s)) for s in flatten(self.action_spec)]
        self._nested = not is_leaf(self.action_spec)

    def _action(self, time_step: TimeStep, policy_state: Any) -> PolicyStep:
        leading = getattr(time_step.step_type, "shape", ())
        if not self._nested:
            return PolicyStep(self._leaves[0].draw(self._generator, leading), policy_state)
        actions = [leaf.draw(self._generator, leading) for leaf in self._leaves]
        return PolicyStep(pack(self.action_spec, actions), policy_state)


class RandomTFPolicy(TFPyPolicy):
    """`RandomPyPolicy` on tensors. A seed draws the same actions in both."""

    def __init__(
        self, time_step_spec: TimeStep, action_spec: Any, *, seed: int | None = None
    ) -> None:
        super().__init__(RandomPyPolicy(time_step_spec, action_spec, seed=seed))


class _Leaf:
    """Draws one array of an action."""

    def __init__(self, spec: BoundedArraySpec) -> None:
        self._shape = spec.shape
        self._dtype = spec.dtype
        self._low = spec.minimum
        self._high = spec.maximum
        self.draw: Callable[[np.random.Generator, tuple[int, ...]], Any] = self._floats
        if spec.dtype.kind in "biu":
            self._low = self._low.tolist()
            self._high = self._high.tolist()
            self.draw = self._whole
        elif not np.isfinite(self._low).all() or not np.isfinite(self._high).all():
            self.draw = self._unbounded

    def _whole(self, generator: np.random.Generator, leading: tuple[int, ...]) -> Any:
        shape = leading + self._shape or None
        return generator.integers(self._low, self._high, shape, self._dtype, True)

    def _floats(self, generator: np.random.Generator, leading: tuple[int, ...]) -> Any:
        share = generator.random(leading + self._shape)
        mixed = (1 - share) * self._low + share * self._high  # high - low could overflow.
        return np.clip(mixed, self._low, self._high).astype(self._dtype)

    def _unbounded(self, generator: np.random.Generator, leading: tuple[int, ...]) -> Any:
        normal = generator.standard_normal(leading + self._shape)
        has_low = np.isfinite(self._low)
        has_high = np.isfinite(self._high)
        with np.errstate(invalid="ignore"):
            choices = [self._floats(generator, leading), self._low + abs(normal)]
        choices.append(self._high - abs(normal))
        cases = [has_low & has_high, has_low, has_high]
        return np.select(cases, choices, normal).astype(self._dtype)
