"""The planner's shortcut against the long way round."""

import numpy as np
import pytest

from replay import OutOfGraphPrioritizedReplayBuffer, OutOfGraphReplayBuffer


def long_way(buffer):
    return buffer._reader.at(buffer._reader.draw(16)).fill()


@pytest.mark.parametrize("episode_length", [1, 12, 500])
@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize("cls", [OutOfGraphReplayBuffer, OutOfGraphPrioritizedReplayBuffer])
def test_the_shortcut_gives_the_batches_of_drawing_and_then_planning(cls, episode_length, streams):
    quick, slow = (cls((1,), 4, 300, 16, 3, num_streams=streams, seed=0) for _ in range(2))
    for step in range(400):
        priority = [] if cls is OutOfGraphReplayBuffer else [step % 7]
        for buffer in quick, slow:
            terminal = step // streams % episode_length == episode_length - 1
            buffer.add([step % 251], step, step, terminal, *priority, stream=step % streams)
        if step > 20:
            got, expected = quick.sample(), long_way(slow._plain_buffer)
            assert all(np.array_equal(got[name], expected[name]) for name in expected)
