"""`replay.util.checks` under its old name, which a released example imported."""

from replay.util.checks import (  # noqa: F401
    at_least,
    fraction,
    from_extra,
    one_of,
    positive,
    suggestion,
)
