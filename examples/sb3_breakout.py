"""Stable-Baselines3's DQN on Breakout, with a million steps in under a gigabyte.

It needs the `sb3` and `atari` extras. Ten million steps want a GPU, and take hours on one.

python examples/sb3_breakout.py [STEPS [SEED]]
"""

import sys

import ale_py
import gymnasium
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

import replay

WARM_UP = 100_000


def main(steps=10_000_000, seed=0):
    gymnasium.register_envs(ale_py)
    env = VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", seed=seed), 4)
    model = DQN(
        "CnnPolicy",
        env,
        buffer_size=1_000_000,
        learning_starts=WARM_UP,
        target_update_interval=1000,
        exploration_final_eps=0.01,
        replay_buffer_class=replay.sb3.ReplayBuffer,  # These two lines are the whole change.
        replay_buffer_kwargs={"stack_size": 4},
        seed=seed,
        verbose=1,
    )
    model.learn(steps, log_interval=100)
    buffer = model.replay_buffer
    print(f"{buffer.size():,} steps take {buffer.nbytes / 1e6:,.0f} MB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
