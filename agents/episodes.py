"""Plays one episode of an agent in an environment."""

from collections.abc import Callable
from typing import Any

from agents.environments import TRUNCATED


def play_episode(
    agent: Any,
    environment: Any,
    seed: int,
    max_steps: int,
    clip_rewards: bool = True,
    on_step: Callable[[], object] = lambda: None,
) -> tuple[int, float]:
    """Returns the episode's length and its unclipped return."""
    if hasattr(environment, "seed"):
        environment.seed(seed)
    action = agent.begin_episode(environment.reset())
    steps, total = 0, 0.0
    while True:
        observation, reward, done, info = environment.step(action)
        steps += 1
        total += float(reward)
        on_step()
        if clip_rewards:
            reward = min(max(reward, -1.0), 1.0)
        over = getattr(environment, "game_over", done) or steps >= max_steps
        if done and not (info or {}).get(TRUNCATED):
            agent.end_episode(reward)
        elif done or over:
            agent.end_episode(reward, terminal=False, final_observation=observation)
        if over:
            return steps, total
        action = agent.begin_episode(observation) if done else agent.step(reward, observation)
