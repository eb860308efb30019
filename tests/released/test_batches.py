"""A seed gives the batches that it gave in the release."""

import json

import pytest

from tests.helpers import DATA
from tests.released.batches import CASES, digest

RELEASED = json.loads((DATA / "released_batches.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", CASES)
def test_a_seed_draws_the_released_batches(name):
    assert digest(CASES[name]()) == RELEASED[name]
