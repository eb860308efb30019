"""SAC on Pendulum, with Stable-Baselines3's own buffer and with ours. It takes some minutes."""

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import replay
from benchmarks.harness import table

SEEDS = range(3)
STEPS = 7000
EPISODES = 20


def mean_return(buffer_class: type | None, seed: int) -> str:
    """That of the trained policy, from the same starts for every run."""
    model = SAC(
        "MlpPolicy",
        "Pendulum-v1",
        learning_rate=3e-3,
        policy_kwargs={"net_arch": [64, 64]},
        replay_buffer_class=buffer_class,
        seed=seed,
        device="cpu",
    ).learn(STEPS)
    return f"{evaluate_policy(model, make_vec_env('Pendulum-v1', seed=100), EPISODES)[0]:.0f}"


def main() -> None:
    torch.set_num_threads(1)
    table(
        f"SAC on Pendulum: the mean return of {EPISODES} episodes after {STEPS:,} steps",
        ["seed", "Stable-Baselines3's buffer", "ours"],
        ([s, mean_return(None, s), mean_return(replay.sb3.ReplayBuffer, s)] for s in SEEDS),
    )


if __name__ == "__main__":
    main()
