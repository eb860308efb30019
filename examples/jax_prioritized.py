"""Double DQN in JAX on CartPole, with priorities and 3-step returns. Install jax first.

python examples/jax_prioritized.py [STEPS [SEED]]
"""

import itertools
import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax.example_libraries import optimizers

import replay

WARM_UP = 500
DECAY = 4000  # Steps until epsilon is at its lowest.
TARGET_PERIOD = 100
REPORT_PERIOD = 1000
GOAL = 195

start_adam, step_adam, weights_of = optimizers.adam(5e-4)


def make_weights(key, sizes):
    draw = jax.nn.initializers.lecun_normal()
    layers = zip(jax.random.split(key, len(sizes) - 1), itertools.pairwise(sizes), strict=True)
    return [(draw(key, shape), jnp.zeros(shape[1])) for key, shape in layers]


def q_values(weights, states):
    for matrix, bias in weights[:-1]:
        states = jax.nn.relu(states @ matrix + bias)
    matrix, bias = weights[-1]
    return states @ matrix + bias


def loss_and_errors(online, target, batch):
    rows = jnp.arange(len(batch["action"]))
    best = q_values(online, batch["next_state"]).argmax(1)
    next_values = q_values(target, batch["next_state"])[rows, best]
    targets = batch["reward"] + batch["discount"] * next_values
    errors = q_values(online, batch["state"])[rows, batch["action"]] - targets
    return (batch["weights"] * errors**2).mean(), jnp.abs(errors)


@jax.jit
def update(number, adam, target, batch):
    gradients, errors = jax.grad(loss_and_errors, has_aux=True)(weights_of(adam), target, batch)
    return step_adam(number, gradients, adam), errors


@jax.jit
def best_action(adam, observation):
    return q_values(weights_of(adam), observation).argmax()


def main(steps=40_000, seed=0):
    random = np.random.default_rng(seed)
    env = gymnasium.make("CartPole-v1", max_episode_steps=200)
    env = gymnasium.wrappers.RecordEpisodeStatistics(env, 20)
    target = make_weights(jax.random.key(seed), (4, 128, 128, 2))
    adam = start_adam(target)

    buffer = replay.ReplayBuffer.from_env(
        env, 100_000, update_horizon=3, prioritized=True, alpha=0.6, beta=0.4, seed=seed
    )
    observation, _ = env.reset(seed=seed)
    for step in range(1, steps + 1):
        is_exploring = random.random() < max(0.01, 1 - step / DECAY)
        action = random.integers(2) if is_exploring else int(best_action(adam, observation))
        after, reward, terminated, truncated, _ = env.step(action)
        buffer.add(observation, action, reward, after, terminated, truncated)
        observation = env.reset()[0] if terminated or truncated else after

        if step > WARM_UP:
            buffer.beta = 0.4 + 0.6 * step / steps
            batch = buffer.sample(64)  # A dict of numpy arrays, which `jit` takes as it is.
            adam, errors = update(step - WARM_UP - 1, adam, target, batch)
            buffer.update_priorities(batch["keys"], np.asarray(errors) + 1e-6)
        if step % TARGET_PERIOD == 0:
            target = weights_of(adam)
        if step % REPORT_PERIOD == 0:
            average = np.mean(env.return_queue)
            print(f"{step:6,} steps: the last 20 episodes average {average:.0f}")
            if average >= GOAL:
                break


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
