"""`sample()` for a `wrapped_memory` that offers only Dopamine's tuple, as batch_rl's does."""

from typing import Any

import numpy as np

from replay.buffer.schema import ReplayElement


class TupleMemory:
    """Gives the tuple's arrays by name. Its windows are whole, so `discount` follows from them."""

    def __init__(self, memory: Any, discount: float) -> None:
        self._memory, self._discount = memory, np.float32(discount)

    def sample_transition_batch(self, *batch_size: int) -> Any:
        return self._memory.sample_transition_batch(*batch_size)

    def sample(self, *batch_size: int) -> dict[str, Any]:
        if hasattr(self._memory, "sample"):
            return self._memory.sample(*batch_size)
        names = [element.name for element in self._memory.get_transition_elements()]
        batch = dict(zip(names, self.sample_transition_batch(*batch_size), strict=True))
        if "terminal" in batch:
            batch.setdefault("discount", self._discount * np.logical_not(batch["terminal"]))
        if "indices" in batch:
            batch.setdefault("keys", np.asarray(batch["indices"], np.int64))
        return batch

    def sample_sequences(self, batch_size: int, length: int) -> dict[str, Any]:
        return self._memory.sample_sequences(batch_size, length)

    def _sample_elements(self, batch_size: int | None, length: int | None) -> list[ReplayElement]:
        if hasattr(self._memory, "_sample_elements"):
            return self._memory._sample_elements(batch_size, length)
        if length is not None:
            raise TypeError("The shapes of this wrapped_memory's sequences are not known.")
        elements = {element.name: element for element in self._memory.get_transition_elements()}
        for name, source, dtype in (
            ("discount", "terminal", np.float32),
            ("keys", "indices", np.int64),
        ):
            if source in elements:
                elements.setdefault(name, ReplayElement(name, elements[source].shape, dtype))
        return [
            ReplayElement(name, shape if batch_size is None else (batch_size, *shape[1:]), dtype)
            for name, shape, dtype in elements.values()
        ]
