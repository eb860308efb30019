import logging
import signal
import sys

import gin
import pytest

from agents import cli, console
from tests.agents import tiny


@pytest.fixture(autouse=True)
def _fresh_gin():
    gin.clear_config()
    yield
    gin.clear_config()


@pytest.fixture(autouse=True)
def _no_notes_on_tracing(monkeypatch):
    # TensorFlow takes many agents in one process for retracing, and tests compare the whole log.
    monkeypatch.setattr(logging.getLogger("tensorflow"), "disabled", True)


@pytest.fixture(scope="session")
def plain_run(tmp_path_factory):
    """A finished run of `tiny.RUN`. Tests share it, so they change only copies."""
    return tiny.train(tmp_path_factory.mktemp("runs") / "un run été")


@pytest.fixture
def replay(capsys, monkeypatch):
    """Runs the command in this process, and gives its exit status and its output."""
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)
    monkeypatch.setattr(console, "_show_plain_messages", lambda: None)
    monkeypatch.setattr(console, "load_tensorflow", lambda: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")

    def call(*arguments):
        gin.clear_config()
        capsys.readouterr()
        status = cli.main([str(argument) for argument in arguments])
        return status, "".join(capsys.readouterr())

    return call
