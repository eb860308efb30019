"""Double DQN in PyTorch on eight CartPoles, with no TensorFlow loaded. Install torch first.

python examples/pytorch_dqn.py [STEPS [SEED]]
"""

import copy
import sys

import gymnasium
import numpy as np
import torch

from replay import OutOfGraphReplayBuffer, StagingArea
from replay.recording import RecordVectorReplay

ENVIRONMENTS, WARM_UP, DECAY, TARGET_PERIOD, GOAL = 8, 125, 1500, 50, 195


def update(online, target, optimizer, batch):
    states, next_states = batch["state"].flatten(1), batch["next_state"].flatten(1)
    with torch.no_grad():
        best = online(next_states).argmax(1, keepdim=True)
        targets = batch["reward"] + batch["discount"] * target(next_states).gather(1, best)[:, 0]
    values = online(states).gather(1, batch["action"][:, None])[:, 0]
    optimizer.zero_grad()
    torch.nn.functional.smooth_l1_loss(values, targets).backward()
    optimizer.step()


def act(online, observations, epsilon, random):
    with torch.no_grad():
        greedy = online(torch.from_numpy(observations)).argmax(1).numpy()
    exploring = random.random(len(greedy)) < epsilon
    return np.where(exploring, random.integers(2, size=len(greedy)), greedy)


def main(steps=12_000, seed=0):
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    layers = torch.nn.Linear(4, 128), torch.nn.ReLU(), torch.nn.Linear(128, 128), torch.nn.ReLU()
    online = torch.nn.Sequential(*layers, torch.nn.Linear(128, 2))
    target, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters(), 1e-3)

    env = gymnasium.make_vec("CartPole-v1", ENVIRONMENTS, "sync", max_episode_steps=200)
    buffer = OutOfGraphReplayBuffer.from_env(
        env, replay_capacity=100_000, batch_size=128, update_horizon=3, seed=seed
    )
    env = gymnasium.wrappers.vector.RecordEpisodeStatistics(RecordVectorReplay(env, buffer), 24)
    observations, _ = env.reset(seed=seed)
    random = np.random.default_rng(seed)

    with StagingArea(buffer, convert=torch.from_dlpack) as staged:
        for step in range(1, steps + 1):
            epsilon = max(0.01, 1 - step / DECAY)
            observations, *_ = env.step(act(online, observations, epsilon, random))
            if step > WARM_UP:
                update(online, target, optimizer, staged.sample())
            if step % TARGET_PERIOD == 0:
                target.load_state_dict(online.state_dict())
            if step % 250 == 0:
                average = np.mean(env.return_queue)
                print(f"{len(buffer):6,} steps: the last 24 episodes average {average:.0f}")
                if average >= GOAL:
                    break


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
