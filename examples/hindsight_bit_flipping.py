"""DQN with hindsight on bit flipping: turn one random string of bits into another.

Every step costs 1 unless all bits match, which chance almost never brings about. So plain DQN sees
nothing to learn from, while hindsight takes the strings that it did reach for its goals.

python examples/hindsight_bit_flipping.py [--seed 0] [--rounds 150] [--no-hindsight]
"""

import argparse

import gymnasium
import keras
import numpy as np
import tensorflow as tf

import replay

BITS = 20  # Also the steps of an episode.
ACTIONS = BITS + 1  # The last flips nothing.
PLAYERS = 16  # Episodes that are played side by side.
UPDATES = 40  # After each round of episodes.
GAMMA = 0.9


def compute_reward(achieved_goal, desired_goal, info):
    return np.where((achieved_goal == desired_goal).all(axis=-1), 0.0, -1.0)


def make_buffer(seed):
    bits = gymnasium.spaces.MultiBinary(BITS)
    return replay.ReplayBuffer(
        gymnasium.spaces.Dict(achieved_goal=bits, desired_goal=bits),
        gymnasium.spaces.Discrete(ACTIONS),
        capacity=200_000,
        batch_size=128,
        gamma=GAMMA,
        num_streams=PLAYERS,
        seed=seed,
    )


def play(act, count, epsilon, random, buffer=None):
    """Plays `count` episodes at once, and returns the share that end at their goal."""
    bits, goal = random.integers(2, size=(2, count, BITS), dtype=np.int8)
    state = {"achieved_goal": bits, "desired_goal": goal}
    for step in range(1, BITS + 1):
        exploring = random.random(count) < epsilon
        action = np.where(exploring, random.integers(ACTIONS, size=count), act(state))
        bits = bits ^ (action[:, None] == np.arange(BITS))
        next_state = {"achieved_goal": bits, "desired_goal": goal}
        reward = compute_reward(bits, goal, {})
        if buffer is not None:
            # Only time ends an episode. Hindsight changes rewards, and not what was terminal.
            terminated = np.zeros(count, bool)
            truncated = np.full(count, step == BITS)
            buffer.add_batch(state, action, reward, next_state, terminated, truncated)
        state = next_state
    return np.mean(reward == 0)


def make_network():
    dense = keras.layers.Dense
    return keras.Sequential([keras.Input([2 * BITS]), dense(256, "relu"), dense(ACTIONS)])


def values(network, state):
    bits = tf.concat([state["achieved_goal"], state["desired_goal"]], axis=1)
    return network(2 * tf.cast(bits, tf.float32) - 1)


class Agent:
    def __init__(self):
        self.online = make_network()
        self.target = make_network()
        self.optimizer = keras.optimizers.Adam(1e-3)

    @tf.function(jit_compile=True)
    def act(self, state):
        return tf.argmax(values(self.online, state), axis=1)

    @tf.function(jit_compile=True)
    def learn(self, batch):
        best = tf.reduce_max(values(self.target, batch["next_state"]), axis=1)
        targets = batch["reward"] + batch["discount"] * tf.minimum(best, 0)  # No reward is above 0.
        with tf.GradientTape() as tape:
            taken = tf.gather(values(self.online, batch["state"]), batch["action"], batch_dims=1)
            loss = tf.reduce_mean(tf.square(taken - targets))
        weights = self.online.trainable_variables
        self.optimizer.apply(tape.gradient(loss, weights), weights)


def train(seed, rounds, hindsight):
    keras.utils.set_random_seed(seed)
    random = np.random.default_rng(seed)
    agent = Agent()
    buffer = make_buffer(seed)
    source = replay.Hindsight(buffer, compute_reward, "future", share=0.8) if hindsight else buffer

    for number in range(1, rounds + 1):
        play(agent.act, PLAYERS, 0.2, random, buffer)
        agent.target.set_weights(agent.online.get_weights())
        for _ in range(UPDATES):
            agent.learn(source.sample())
        if number % 50 == 0 or number == rounds:
            solved = play(agent.act, 1000, 0, random)
            print(f"{number * PLAYERS:6,} episodes: {solved:.1%} of 1,000 new goals are reached")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=150)
    parser.add_argument("--hindsight", action=argparse.BooleanOptionalAction, default=True)
    # The network is too small to gain from more threads.
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    train(**vars(parser.parse_args()))
