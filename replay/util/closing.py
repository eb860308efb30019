"""Using an object that has a `close` method in a `with` block."""

from typing import Any, Self


class Closing:
    """A base class whose `close` is called at the end of a `with` block."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self: Any, *exception: object) -> None:
        self.close()
