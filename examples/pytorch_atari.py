"""DQN in PyTorch on an Atari game, with a million steps in about a gigabyte or less.

It needs torch and the `atari` extra. Ten million steps want a GPU, and take hours on one.

python examples/pytorch_atari.py [GAME [STEPS [SEED]]]
"""

import copy
import sys

import ale_py
import gymnasium
import numpy as np
import torch
from torch import nn

import replay

WARM_UP = 20_000
DECAY = 250_000  # Steps until epsilon is at its lowest.
UPDATE_PERIOD = 4
TARGET_PERIOD = 4000
REPORT_PERIOD = 10_000


def make_env(game):
    gymnasium.register_envs(ale_py)
    env = gymnasium.make(f"ALE/{game}-v5", frameskip=1)  # The next wrapper skips frames.
    env = gymnasium.wrappers.AtariPreprocessing(env, noop_max=0)
    return gymnasium.wrappers.FrameStackObservation(env, 4)


def make_network(actions):
    return nn.Sequential(
        *(nn.Conv2d(4, 32, 8, stride=4), nn.ReLU()),
        *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(64 * 7 * 7, 512), nn.ReLU()),
        nn.Linear(512, actions),
    )


def update(online, target, optimizer, batch):
    with torch.no_grad():
        next_values = target(batch["next_state"] / 255).amax(1)
    targets = batch["reward"] + batch["discount"] * next_values
    values = online(batch["state"] / 255).gather(1, batch["action"][:, None])[:, 0]
    optimizer.zero_grad()
    nn.functional.smooth_l1_loss(values, targets).backward()
    optimizer.step()


@torch.no_grad()
def best_action(online, observation, device):
    return online(torch.as_tensor(observation, device=device)[None] / 255).argmax().item()


def main(game="Breakout", steps=10_000_000, seed=0):
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    env = gymnasium.wrappers.RecordEpisodeStatistics(make_env(game))
    online = make_network(env.action_space.n).to(device)
    target = copy.deepcopy(online)
    optimizer = torch.optim.Adam(online.parameters(), 1e-4, eps=1.5e-4)

    stacks = {"stacked": True, "stack_size": 4, "stack_axis": 0}
    buffer = replay.ReplayBuffer.from_env(
        env, 1_000_000, update_horizon=3, storage="compressed", seed=seed, **stacks
    )
    observation, _ = env.reset(seed=seed)
    with replay.StagingArea(buffer, convert=replay.pytorch.ToDevice(device)) as staged:
        for step in range(1, steps + 1):
            if step <= WARM_UP or random.random() < max(0.01, 1 - step / DECAY):
                action = random.integers(env.action_space.n)
            else:
                action = best_action(online, observation, device)
            after, reward, terminated, truncated, _ = env.step(action)
            buffer.add(observation, action, np.sign(reward), after, terminated, truncated)
            observation = env.reset()[0] if terminated or truncated else after

            if step > WARM_UP and step % UPDATE_PERIOD == 0:
                update(online, target, optimizer, staged.sample(32))
            if step % TARGET_PERIOD == 0:
                target.load_state_dict(online.state_dict())
            if step % REPORT_PERIOD == 0 and env.return_queue:
                print(
                    f"{step:10,} steps: the last episodes average {np.mean(env.return_queue):.1f}, "
                    f"and the buffer takes {buffer.nbytes / 1e6:,.0f} MB"
                )


if __name__ == "__main__":
    main(*sys.argv[1:2], *map(int, sys.argv[2:]))
