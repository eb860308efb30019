"""The calls that read batches, written once for every class that has them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from replay.util.checks import not_negative, plain, whole_number


class Request(NamedTuple):
    """A kind of batch: the method that gives it, and what to call it with."""

    method: str
    args: tuple[Any, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()  # Only those that a caller gave.

    def call(self, memory: Any) -> Any:
        """Asks `memory` for the batch."""
        if not hasattr(memory, self.method):
            raise TypeError(f"A {type(memory).__name__} has no {self.method}.")
        return getattr(memory, self.method)(*self.args, **dict(self.options))

    def checked(self, batch_size: int | None) -> "Request":
        """This request with plain, valid numbers. `batch_size` stands in for a missing size."""
        if not self.method.startswith("sample"):
            return self
        size, *rest = self.args
        args = [whole_number("length", length) for length in rest]
        if size is None:
            size = batch_size
        if type(size) is int and size > 0:
            args.insert(0, size)
        elif size is not None or rest:  # Otherwise a foreign memory chooses the size.
            args.insert(0, whole_number("batch_size", size))
        options = [(name, _CHECKS[name](name, value)) for name, value in self.options]
        return Request(self.method, tuple(args), tuple(options))


def _flag(name: str, value: Any) -> bool:
    if plain(value) not in (False, True):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return bool(plain(value))


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("update_horizon", "newest", "count", "stride"), whole_number),
    **dict.fromkeys(("replace", "cross_episodes", "full"), _flag),
    "gamma": lambda name, value: not_negative(name, value, maximum=1),
    "burn_in": lambda name, value: whole_number(name, value, minimum=0),
}


def given(**options: Any) -> tuple[tuple[str, Any], ...]:
    """The options that are not None, as a `Request` holds them."""
    return tuple(item for item in options.items() if item[1] is not None)


class Readable:
    """Gives a class the reading calls. Each becomes a `Request`, not yet checked, for `_serve`."""

    def _serve(self, request: Request) -> Any:
        raise NotImplementedError

    def _epoch_keys(self, batch_size: int | None) -> Iterator[np.ndarray]:
        raise NotImplementedError

    def sample(
        self,
        batch_size: int | None = None,
        *,
        update_horizon: int | None = None,
        gamma: float | None = None,
        newest: int | None = None,
        replace: bool | None = None,
        count: int | None = None,
    ) -> dict[str, Any]:
        """A dict of `[B, ...]` arrays, drawn from every step whose n-step window is known.

        The target is `reward + discount * value(next_state)`. The arrays are the caller's own.

        Args:
            update_horizon: This call's n.
            gamma: This call's discount.
            newest: Draw only from so many of the newest steps, an equal share from each stream.
            replace: If False, no step is in a batch twice.
            count: Give so many batches at once, as `[count, B, ...]`.
        """
        if update_horizon is gamma is newest is replace is count is None:
            return self._serve(Request("sample", (batch_size,)))
        window = given(update_horizon=update_horizon, gamma=gamma)
        draw = given(newest=newest, replace=replace, count=count)
        return self._serve(Request("sample", (batch_size,), window + draw))

    def sample_sequences(self, batch_size: int | None, length: int) -> dict[str, Any]:
        """`sample` for `[B, T]` consecutive steps, with a `mask` that is False where they stop.

        A sequence stops at its episode's end or at the newest known window. Zeros follow.
        """
        return self._serve(Request("sample_sequences", (batch_size, length)))

    def sample_trajectories(
        self,
        batch_size: int | None,
        length: int,
        *,
        burn_in: int = 0,
        cross_episodes: bool = False,
        full: bool = False,
        stride: int = 1,
    ) -> dict[str, Any]:
        """`[B, burn_in + length]` consecutive rows, final rows included, each once.

        A trajectory is drawn by its first step after the burn-in. `mask` is False, and all else
        zero, where it runs out of its episode or of the stored rows.

        Args:
            burn_in: How many rows go before that step.
            cross_episodes: Run on into other episodes of the stream, and have no padding.
            full: Draw only where all of `length` fits.
            stride: Draw only every so many steps of an episode, from its first. Checkpoints of
                Dopamine and of the first release do not say where their oldest episode began, so
                that one is left out.
        """
        options = given(burn_in=burn_in, cross_episodes=cross_episodes, full=full, stride=stride)
        return self._serve(Request("sample_trajectories", (batch_size, length), options))

    def valid_keys(self) -> Any:
        """The keys of all steps that `sample` may draw, stream by stream and oldest first."""
        return self._serve(Request("valid_keys"))

    def get(self, keys: Any) -> dict[str, Any]:
        """The batch that `sample` would give for these keys. One that is gone raises KeyError."""
        return self._serve(Request("get", (keys,)))

    def epoch(self, batch_size: int | None = None) -> Iterator[dict[str, Any]]:
        """Batches that hold each valid step once, shuffled. The last may be smaller.

        Steps that are added meanwhile are left out, and so are those that they overwrite.
        """
        return get_each(self, self._epoch_keys(batch_size), self.get)


def get_each(
    source: Any, batches_of_keys: Iterator[np.ndarray], get: Callable[[np.ndarray], Any]
) -> Iterator[Any]:
    """`map(get, batches_of_keys)`, less the steps that another thread overwrites just before."""
    for keys in batches_of_keys:
        while len(keys):
            try:
                batch = get(keys)
            except KeyError:
                is_valid = np.isin(keys, source.valid_keys())
                if is_valid.all():
                    raise
                keys = keys[is_valid]
            else:
                yield batch
                break
