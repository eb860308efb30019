"""Playing episodes through preprocessors into a frame memory, with each action repeated."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from agents.environments import TRUNCATED, GymPreprocessing
from agents.frame_memory.preprocessors import Preprocessor
from replay.frame_memory import ActionReplayMemory
from replay.util.checks import whole_number


class Player:
    """Plays a Gymnasium environment, or one whose `step` gives (observation, reward, done, info).

    With a `memory`, it stores what it plays.
    """

    def __init__(
        self,
        env: Any,
        preprocessor: Preprocessor,
        action_repeat: int,
        memory: ActionReplayMemory | None = None,
    ) -> None:
        self._repeat = whole_number("action_repeat", action_repeat)
        if isinstance(env, gymnasium.Env):
            _settle_frameskip(env, self._repeat)
            env = GymPreprocessing(env)
        self._env, self._preprocessor, self._memory = env, preprocessor, memory
        if memory is not None:
            memory.end_episode(None, False)  # An interrupted episode must not run into ours.

    def play(
        self,
        choose: Callable[[Any], int],
        max_steps: int | None,
        after_step: Callable[[], None] = lambda: None,
    ) -> tuple[float, int]:
        """Plays one episode, and returns its unprocessed return and its length in steps."""
        preprocessor, memory = self._preprocessor, self._memory
        preprocessor.reset()
        state = preprocessor.process_state_for_memory(np.array(self._env.reset()))
        total, length, over = 0.0, 0, False
        while not over:
            action = choose(state)
            observation, reward, done, terminal = self._step(action)
            total, length = total + reward, length + 1
            over = done or length == max_steps
            if memory is not None:
                memory.append(state, action, preprocessor.process_reward(reward))
            state = preprocessor.process_state_for_memory(observation)
            if memory is not None and over:
                memory.end_episode(state, terminal)
            after_step()
        return total, length

    def _step(self, action: int) -> tuple[np.ndarray, float, bool, bool]:
        """Returns the maximum of the last two frames, the summed reward, done and terminal."""
        frames, total = list[np.ndarray](), 0.0
        for _ in range(self._repeat):
            frame, reward, done, info = self._env.step(action)
            frames.append(np.array(frame))  # A copy: an environment may reuse its array.
            total += float(reward)
            if done:
                break
        pooled = np.maximum(*frames[-2:]) if len(frames) > 1 else frames[0]
        return pooled, total, bool(done), bool(done and not (info or {}).get(TRUNCATED))


def memory_burn_in(
    env: Any,
    memory: ActionReplayMemory,
    preprocessors: Preprocessor,
    burn_in_size: int,
    policy: Any,
    *,
    action_repeat: int = 4,
) -> None:
    """Plays `policy`, which gets no action values, until `len(memory) >= burn_in_size`.

    The last episode is closed as at a time limit.
    """
    wanted = whole_number("burn_in_size", burn_in_size, 0, memory.max_size)
    try:
        inspect.signature(policy.select_action).bind()
    except TypeError:
        raise ValueError(
            f"{type(policy).__name__} needs action values, and a burn-in has no network. "
            "Use UniformRandomPolicy."
        ) from None
    player = Player(env, preprocessors, action_repeat, memory)
    while len(memory) < wanted:
        player.play(lambda _: policy.select_action(), wanted - len(memory))


def _settle_frameskip(env: Any, action_repeat: int) -> None:
    """Makes `env.frameskip = 1` count, which ALE reads only when the game is made."""
    game = env.unwrapped
    if not hasattr(game, "_frameskip"):
        return
    if env.has_wrapper_attr("frameskip"):
        game._frameskip = env.get_wrapper_attr("frameskip")
    if game._frameskip != 1 and action_repeat > 1:
        warnings.warn(
            f"The environment has frameskip={game._frameskip}, and each action is also repeated "
            f"{action_repeat} times. Make it with frameskip=1, or pass action_repeat=1.",
            stacklevel=4,
        )
