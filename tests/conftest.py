import gc
import os

import gin
import hypothesis
import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """Spares each garbage collection the million objects of TensorFlow and the other imports."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def nothing_waits_for_the_disk():
    """Only a power cut could tell, and `tests/checkpoint/test_crashes.py` simulates those."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)  # A bad descriptor still raises.
        yield


@pytest.fixture(autouse=True)
def no_gin_bindings_are_left_behind():
    yield
    gin.clear_config()
