"""The released home of checks that `replay.util.checks` has now. Copies of an example use it."""

from replay.util.checks import (  # noqa: F401
    at_least,
    fraction,
    from_extra,
    one_of,
    positive,
    suggestion,
)
