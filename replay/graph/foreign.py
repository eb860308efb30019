"""`sample()` for a `wrapped_memory` that offers only Dopamine's tuple, as batch_rl's does."""

from typing import Any

import numpy as np

from replay.buffer.requests import Request
from replay.buffer.schema import specs_of


class ForeignMemory:
    """Gives the tuple's arrays by name. Its windows are whole, so `discount` follows from them."""

    def __init__(self, memory: Any, discount: float) -> None:
        self._memory = memory
        self._discount = np.float32(discount)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._memory, name)

    def sample(self, *batch_size: int, **options: Any) -> dict[str, Any]:
        """The memory's own `sample`, or else its tuple by name."""
        if hasattr(self._memory, "sample"):
            return self._memory.sample(*batch_size, **options)
        if options:
            raise TypeError(f"This wrapped_memory has only a tuple, and takes no {min(options)}.")
        names = [element.name for element in self._memory.get_transition_elements()]
        batch = dict(zip(names, self.sample_transition_batch(*batch_size), strict=True))
        if "terminal" in batch:
            batch.setdefault("discount", self._discount * np.logical_not(batch["terminal"]))
        if "indices" in batch:
            batch.setdefault("keys", np.asarray(batch["indices"], np.int64))
        return batch

    def _batch_specs(self, request: Request) -> dict[str, Any]:
        if hasattr(self._memory, "_batch_specs"):  # A proxy, which forwards to one of ours.
            args = request.args or (self._memory._batch_size,)
            return self._memory._batch_specs(request._replace(args=args))
        if request.method != "sample" or "count" in dict(request.options):
            raise TypeError(
                f"The shapes that this wrapped_memory gives for {request} are not known."
            )
        elements = {name: rest for name, *rest in self._memory.get_transition_elements()}
        if "terminal" in elements:
            elements.setdefault("discount", [elements["terminal"][0], np.float32])
        if "indices" in elements:
            elements.setdefault("keys", [elements["indices"][0], np.int64])
        return {
            name: specs_of((*request.args, *shape[1:]) if request.args else shape, dtype)
            for name, (shape, dtype) in elements.items()
        }
