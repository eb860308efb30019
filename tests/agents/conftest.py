import logging

import gin
import pytest


@pytest.fixture(autouse=True)
def _fresh_gin():
    gin.clear_config()
    yield
    gin.clear_config()


@pytest.fixture(autouse=True)
def _no_notes_on_tracing(monkeypatch):
    # TensorFlow takes many agents in one process for retracing, and tests compare the whole log.
    monkeypatch.setattr(logging.getLogger("tensorflow"), "disabled", True)
