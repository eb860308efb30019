"""Making a change of several statements safe against Ctrl-C."""

from collections.abc import Callable


def see_through(change: Callable[[], object]) -> None:
    """Calls `change`. If it is interrupted, calls it once more before passing the interrupt on.

    So the change is made whole, provided that repeating any part of it does no harm.
    """
    try:
        change()
    except BaseException:
        change()
        raise
