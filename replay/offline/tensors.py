"""Mini-batches as float32 tensors, with scalers applied. A framework is imported on first use."""

import abc
from typing import Any

import numpy as np

from replay.graph import tensors


class _TensorMiniBatch(abc.ABC):
    """A mini-batch as float32 tensors, after any scalers. A reward's sees the n-step sum."""

    def __init__(
        self,
        batch: Any,
        device: Any = None,
        scaler: Any = None,
        action_scaler: Any = None,
        reward_scaler: Any = None,
    ) -> None:
        def convert(array: np.ndarray, by: Any = None) -> Any:
            tensor = self._float_tensor(array)
            return tensor if by is None else by.transform(tensor)

        self.device = device
        self.observations = convert(batch.observations, scaler)
        self.next_observations = convert(batch.next_observations, scaler)
        self.actions = convert(batch.actions, action_scaler)
        self.next_actions = convert(batch.next_actions, action_scaler)
        self.rewards = convert(batch.rewards, reward_scaler)
        self.next_rewards = convert(batch.next_rewards, reward_scaler)
        self.terminals = convert(batch.terminals)
        self.n_steps = convert(batch.n_steps)
        self.masks = None if batch.masks is None else convert(batch.masks)

    @abc.abstractmethod
    def _float_tensor(self, array: np.ndarray) -> Any:
        """Frames cross to the device as bytes, and become floats there."""


class TorchMiniBatch(_TensorMiniBatch):
    """The fields of a `TransitionMiniBatch` as PyTorch tensors on `device`."""

    def _float_tensor(self, array: np.ndarray) -> Any:
        try:
            import torch
        except ImportError:
            raise ImportError("TorchMiniBatch needs PyTorch: pip install torch") from None
        # A copy, so that a scaler that works in place leaves the batch as it is.
        return torch.from_numpy(array).to(self.device).to(torch.float32, copy=True)


class TensorFlowMiniBatch(_TensorMiniBatch):
    """The fields of a `TransitionMiniBatch` as TensorFlow tensors on `device`."""

    def _float_tensor(self, array: np.ndarray) -> Any:
        tf = tensors.tensorflow()
        with tf.device(self.device):
            return tf.identity(tf.cast(tf.constant(array), tf.float32))
