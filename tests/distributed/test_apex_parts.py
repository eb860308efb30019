"""The parts of Ape-X that need neither Ray nor TensorFlow."""

from types import SimpleNamespace

import numpy as np
import pytest

from agents.distributed.crew import epsilon_ladder
from agents.distributed.priorities import PrioritizingWriter


def test_the_ladder_runs_from_the_base_to_its_power():
    assert epsilon_ladder(3, 0.5, 2) == [0.5, 0.25, 0.125]
    assert epsilon_ladder(1, 0.4, 7) == [0.4]


@pytest.mark.parametrize("size", [1, 3, 50])
def test_first_priorities_are_n_step_errors_that_respect_both_endings(size):
    written = []
    writer = SimpleNamespace(
        add=lambda observation, *_, priority: written.append((observation, round(priority, 4))),
        end_episode=written.append,
    )
    rows = PrioritizingWriter(writer, horizon=2, gamma=0.5, size=size)
    for _ in range(20):  # Until its own ring has wrapped.
        for terminal in True, False:
            for step in range(1, 5):  # The action taken is worth `step`, and the other 8 * step.
                rows.add(step, np.array([step, 8 * step]), 0, 1.0, terminal and step == 4)
        rows.end_episode("final", np.array([100, -1]))
    whole = [(1, 1.5 + 24 / 4 - 1), (2, 1.5 + 32 / 4 - 2)]
    ended = [(3, 3 - 1.5), (4, 4 - 1)]
    timed_out = [(3, 1.5 + 100 / 4 - 3), (4, 1 + 100 / 2 - 4), "final"]
    assert written == (whole + ended + whole + timed_out) * 20
