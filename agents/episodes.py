"""Playing an environment, and the one place that decides when and how an episode ends."""

from collections.abc import Callable
from typing import Any, NamedTuple

from agents import compat
from agents.environments import TRUNCATED, as_reward


class Step(NamedTuple):
    """What an action brought."""

    observation: Any
    reward: float
    ended: bool  # The agent's episode ends here.
    terminal: bool  # Nothing follows. An end that is not terminal is a time limit.


class Game:
    """An environment from a reset until it is `over`, which is after `max_steps` at the latest.

    A game holds several of the agent's episodes if the environment calls a lost life an end.
    """

    def __init__(self, environment: Any, seed: int | None, max_steps: int | None) -> None:
        if seed is not None and hasattr(environment, "seed"):
            environment.seed(seed)
        self._environment = environment
        self._max_steps = max_steps
        self.first_observation = environment.reset()
        self.steps = 0
        self.total = 0.0  # The unclipped return.
        self.over = False

    def step(self, action: Any) -> Step:
        """Takes an action. A terminal on the last allowed step counts as a terminal."""
        observation, reward, done, info = self._environment.step(action)
        reward = as_reward(reward)
        self.steps += 1
        self.total += reward
        out_of_time = self._max_steps is not None and self.steps >= self._max_steps
        self.over = bool(getattr(self._environment, "game_over", done) or out_of_time)
        terminal = bool(done and not (info or {}).get(TRUNCATED))
        return Step(observation, reward, bool(done or self.over), terminal)


def play_episode(
    agent: Any,
    environment: Any,
    seed: int,
    max_steps: int,
    clip_rewards: bool = True,
    on_step: Callable[[], object] = lambda: None,
) -> tuple[int, float]:
    """Plays one game, and returns its length and its unclipped return."""
    agent = compat.taking_time_limits(agent)
    game = Game(environment, seed, max_steps)
    action = agent.begin_episode(game.first_observation)
    while True:
        observation, reward, ended, terminal = game.step(action)
        on_step()
        if clip_rewards:
            reward = min(max(reward, -1.0), 1.0)
        if terminal:
            agent.end_episode(reward)
        elif ended:
            agent.end_episode(reward, terminal=False, final_observation=observation)
        if game.over:
            return game.steps, game.total
        action = agent.begin_episode(observation) if ended else agent.step(reward, observation)
