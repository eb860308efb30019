"""From an environment's screens and rewards to what the frame memory and a network take."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from replay.util import checks

_GREY = np.array([0.2989, 0.5870, 0.1140], np.float32)


class Preprocessor:
    """Changes nothing. A subclass overrides the methods that it needs."""

    def process_state_for_memory(self, state: Any) -> Any:
        """Returns the state as it is stored."""
        return state

    def process_state_for_network(self, state: Any) -> Any:
        """Returns the state as a network takes it."""
        return state

    def process_batch(self, samples: Any) -> Any:
        """Returns stored states as a network takes them."""
        return samples

    def process_reward(self, reward: float) -> float:
        """Returns the reward as it is learned from."""
        return reward

    def reset(self) -> None:
        """Forgets the episode."""

    def clone(self) -> Self:
        """Returns a copy with an empty history."""
        twin = copy.deepcopy(self)
        twin.reset()
        return twin


class AtariPreprocessor(Preprocessor):
    """Makes a screen grey and resizes it to `new_size`, which is (H, W) or one side of a square.

    It resizes by area. The result is rounded to uint8 for the memory, and float32 for a network.

    A `reward_mode` of "positive" gives 1 for a positive reward and else 0, "sign" gives -1, 0 or
    1, and only "clip" uses the two bounds.
    """

    def __init__(
        self,
        new_size: int | Sequence[int],
        min_reward: float = -1.0,
        max_reward: float = 1.0,
        *,
        reward_mode: str = "positive",
    ) -> None:
        sides = np.ravel(new_size).tolist()
        if len(sides) not in (1, 2):
            raise ValueError(f"new_size must be (height, width) or one number, got {new_size!r}.")
        checks.one_of("reward_mode", reward_mode, ["positive", "sign", "clip"])
        if reward_mode == "clip" and not min_reward <= max_reward:
            raise ValueError(f"min_reward ({min_reward}) is above max_reward ({max_reward}).")
        self.new_size = (
            checks.whole_number("new_size", sides[0]),
            checks.whole_number("new_size", sides[-1]),
        )
        self.min_reward = min_reward
        self.max_reward = max_reward
        self.reward_mode = reward_mode

    def process_state_for_memory(self, state: Any) -> np.ndarray:
        return np.rint(self._grey(state)).astype(np.uint8)

    def process_state_for_network(self, state: Any) -> np.ndarray:
        return self._grey(state)

    def process_batch(self, samples: Any) -> np.ndarray:
        return np.asarray(samples, np.float32)

    def process_reward(self, reward: float) -> float:
        if self.reward_mode == "clip":
            return float(min(max(reward, self.min_reward), self.max_reward))
        return float(np.sign(reward) if self.reward_mode == "sign" else reward > 0)

    def _grey(self, state: Any) -> np.ndarray:
        screen = np.asarray(state, np.float32)
        if screen.ndim < 2 or screen.shape[2:] not in ((), (1,), (3,)):
            raise ValueError(f"A screen must be [H, W, 3] or grey, got shape {screen.shape}.")
        if screen.shape[2:] == (3,):
            screen = (screen.reshape(-1, 3) @ _GREY).reshape(screen.shape[:2])
        cv2 = checks.from_extra("cv2", "atari")
        return cv2.resize(screen, self.new_size[::-1], interpolation=cv2.INTER_AREA)


class HistoryPreprocessor(Preprocessor):
    """Lists the latest frames, newest first, with 0 for those before the episode's start.

    Both state methods add to the same history, so call only one of them for each step.
    """

    def __init__(self, history_length: int = 1) -> None:
        self.history_length = checks.whole_number("history_length", history_length)
        self.reset()

    def process_state_for_memory(self, state: Any) -> list[Any]:
        # A copy, because an environment may reuse its array.
        self._frames: list[Any] = [copy.copy(state), *self._frames[:-1]]
        return list(self._frames)

    process_state_for_network = process_state_for_memory

    def reset(self) -> None:
        self._frames = [0] * self.history_length


class NumpyPreprocessor(Preprocessor):
    """Stacks a history's n frames as [H, W, n], with a frame of zeros for each 0."""

    def process_state_for_memory(self, state: Sequence[Any]) -> np.ndarray:
        if not isinstance(state, list | tuple) or not state:
            raise ValueError(
                "NumpyPreprocessor needs a list of frames: put a HistoryPreprocessor before it."
            )
        blank = np.zeros_like(max(state, key=np.ndim))
        missing = (np.ndim(frame) == 0 and frame == 0 for frame in state)
        return np.stack([blank if m else f for f, m in zip(state, missing, strict=True)], axis=-1)

    process_state_for_network = process_state_for_memory


class PreprocessorSequence(Preprocessor):
    """Applies each method of some preprocessors, from left to right."""

    def __init__(self, preprocessors: Iterable[Preprocessor]) -> None:
        self.preprocessors = list(preprocessors)

    def process_state_for_memory(self, state: Any) -> Any:
        return self._chain("process_state_for_memory", state)

    def process_state_for_network(self, state: Any) -> Any:
        return self._chain("process_state_for_network", state)

    def process_batch(self, samples: Any) -> Any:
        return self._chain("process_batch", samples)

    def process_reward(self, reward: float) -> float:
        return self._chain("process_reward", reward)

    def reset(self) -> None:
        for preprocessor in self.preprocessors:
            preprocessor.reset()

    def _chain(self, method: str, value: Any) -> Any:
        for preprocessor in self.preprocessors:
            value = getattr(preprocessor, method)(value)
        return value
