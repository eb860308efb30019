"""What every command does about the terminal: plain messages, and none of TensorFlow's."""

import contextlib
import importlib
import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterator

# What a user's input or machine can cause. Anything else is a bug, and keeps its traceback.
_EXPECTED = (ValueError, OSError, ImportError, FloatingPointError, MemoryError)
# The TypeError of a configurable for which the gin files leave out a required argument.
_UNBOUND = re.compile(r"missing \d+ required .*\n +No values supplied by Gin")


def run(command: Callable[[], int | None]) -> int:
    """Runs a command, and returns its exit status. REPLAY_TRACEBACK=1 shows errors in full."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _show_plain_messages()
    try:
        return command() or 0
    except (*_EXPECTED, TypeError) as error:
        is_bug = not isinstance(error, _EXPECTED) and not _UNBOUND.search(str(error))
        if is_bug or os.environ.get("REPLAY_TRACEBACK"):
            raise
        # gin appends the chain of configurables through which an error passed.
        message = re.split(
            r"\n +(?:In call to configurable|No values supplied by Gin)", str(error)
        )[0]
        print(f"error: {message or type(error).__name__}", file=sys.stderr)
        return 1


def load_tensorflow() -> None:
    """Imports TensorFlow without its start-up messages, unless TF_CPP_MIN_LOG_LEVEL is set."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    with _stderr_discarded():  # Some of them are written before that level is read.
        tensorflow = importlib.import_module("tensorflow")
        tensorflow.config.list_physical_devices()
    tensorflow.get_logger().setLevel(logging.ERROR)


def _show_plain_messages() -> None:
    for name in "agents", "replay":
        logger = logging.getLogger(name)
        logger.handlers = [logging.StreamHandler()]
        logger.setLevel(logging.INFO)
        logger.propagate = False
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"


@contextlib.contextmanager
def _stderr_discarded() -> Iterator[None]:
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(original, 2)
        os.close(original)
