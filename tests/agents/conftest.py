import logging

import gin
import pytest

from tests.agents import tiny


@pytest.fixture(autouse=True)
def _fresh_gin():
    gin.clear_config()  # A shared run may have been trained just now.


@pytest.fixture(autouse=True)
def _no_notes_on_tracing(monkeypatch):
    # TensorFlow takes many agents in one process for retracing, and tests compare the whole log.
    monkeypatch.setattr(logging.getLogger("tensorflow"), "disabled", True)


@pytest.fixture(scope="session")
def plain_run(tmp_path_factory):
    """A finished run of `tiny.RUN`. Tests share it, so they change only copies."""
    return tiny.train(tmp_path_factory.mktemp("runs") / "un run été")
