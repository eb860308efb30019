"""Running a function in a forked child."""

import multiprocessing
import warnings


def in_child(function, method="fork", *args):
    """What `function(*args)` returns or raises in a child, and the warnings that it gives there."""
    context = multiprocessing.get_context(method)
    receiver, sender = context.Pipe(False)
    child = context.Process(target=_report, args=(function, args, sender), daemon=True)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # About threads.
        child.start()
    try:
        assert receiver.poll(120), "The child hangs."
        return receiver.recv()
    finally:
        child.kill()
        child.join()


def _report(function, args, sender):
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = function(*args)
        except Exception as error:
            result = error
    sender.send((result, [str(warning.message) for warning in caught]))
