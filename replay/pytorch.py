"""Batches as torch tensors on a device, for a `StagingArea`."""

from typing import Any

import numpy as np
import torch

from replay.buffer.staging import Converter
from replay.util import nest

__all__ = ["ToDevice"]


class ToDevice(Converter):
    """A staging area's `convert`: `StagingArea(buffer, convert=ToDevice("cuda"))`.

    On the CPU a tensor shares its array's memory. To a CUDA device the worker copies it through
    pinned memory, on a stream of its own, so that the copy runs beside the learner's kernels.
    """

    def __init__(self, device: str | torch.device = "cpu") -> None:
        self.device = torch.device(device)
        self._is_quick = self.device.type == "cpu"
        self._stream = None
        if self.device.type == "cuda":
            if not torch.cuda.is_available():
                raise ValueError(f"The device is '{device}', but torch finds no CUDA device.")
            self._stream = torch.cuda.Stream(self.device)
            self.device = self._stream.device  # Each thread has its own idea of a plain "cuda".

    def __call__(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        if self._stream is None:
            return tensor.to(self.device)
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            pinned = tensor.pin_memory()
            copy = pinned.to(self.device, non_blocking=True)
        # Only this thread waits. Then the copy is whole, and the pinned memory free for reuse.
        self._stream.synchronize()
        return copy

    def _hand_over(self, batch: Any) -> None:
        """Keeps the next copy out of a dropped batch that the learner's kernels still read.

        torch reuses a tensor's memory as soon as the stream that made it is done with it, unless
        it is told of other streams.
        """
        if self._stream is not None:
            learner = torch.cuda.current_stream(self.device)
            for tensor in nest.flatten(batch):
                tensor.record_stream(learner)
