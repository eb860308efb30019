"""A seed draws from a sharded buffer what it drew in the release."""

import pytest

from tests.distributed.helpers import play, sharded
from tests.released.batches import digest

pytestmark = pytest.mark.usefixtures("confined")


def test_a_seed_draws_the_released_batches():
    with sharded(replay_capacity=64, num_shards=2, prioritized=True, beta=1.0) as buffer:
        for stream in range(2):
            play(buffer, stream + 1, range(1, 50), 9, priority=stream + 1.0, stream=stream)
        batches = buffer.sample(), buffer.sample_sequences(3, 4), buffer.sample_transition_batch()
    assert digest(batches) == "0dab0d8977838811"
