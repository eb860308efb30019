"""A recurrent DQN on CartPole with hidden velocities, which only its memory can make up for.

Each step is stored with the memory that the agent had before it. A trajectory starts from that
memory, brings it up to date over a burn-in, and writes the newer memories back.

python examples/recurrent_dqn.py [--seed 0] [--steps 12000]
"""

import argparse

import gymnasium
import keras
import numpy as np
import tensorflow as tf

import replay

BURN_IN = 4
LENGTH = 8  # Rows after the burn-in. The last is only a target for the one before.
GAMMA = 0.97
WARM_UP = 1000
UPDATE_PERIOD = 3
TARGET_PERIOD = 150
NO_MEMORY = np.zeros(32, np.float32)


def make_env():
    """CartPole for 200 steps, showing only the cart's position and the pole's angle, scaled."""
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1", max_episode_steps=200),
        lambda observation: observation[::2] * np.float32([1, 20]),
        gymnasium.spaces.Box(-10, 10, (2,)),
    )


def make_buffer(env, seed):
    return replay.ReplayBuffer.from_env(env, 50_000, extras={"memory": NO_MEMORY}, seed=seed)


def play(env, act, epsilon, random, buffer=None):
    """Plays an episode, and yields each reward."""
    observation, _ = env.reset(seed=int(random.integers(2**31)))
    memory = NO_MEMORY
    terminated = truncated = False
    while not (terminated or truncated):
        greedy, next_memory = act(observation, memory)
        action = random.integers(2) if random.random() < epsilon else int(greedy)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        if buffer is not None:
            step = observation, action, reward, next_observation, terminated, truncated
            buffer.add(*step, memory=memory)
        observation = next_observation
        memory = np.asarray(next_memory)
        yield reward


def make_network():
    """From an observation and a memory to the actions' values and the next memory."""
    observation = keras.Input([2])
    memory = keras.Input(NO_MEMORY.shape)
    hidden = keras.layers.Dense(64, "relu")(keras.layers.concatenate([observation, memory]))
    next_memory = keras.layers.Dense(len(NO_MEMORY), "tanh")(hidden)
    values = keras.layers.Dense(2)(keras.layers.Dense(64, "relu")(hidden))
    return keras.Model([observation, memory], [values, next_memory])


def unroll(network, batch):
    """The values `[B, LENGTH, 2]` after the burn-in, and the memories that went into them."""
    values = []
    memories = []
    memory = batch["memory"][:, 0]
    for t in range(BURN_IN + LENGTH):
        if t:  # Near an episode's start, padding comes first. Take up the first real row's memory.
            memory = tf.where(batch["mask"][:, t - 1, None], memory, batch["memory"][:, t])
        if t == BURN_IN:
            memory = tf.stop_gradient(memory)
        memories.append(memory)
        value, memory = network([batch["state"][:, t], memory])
        values.append(value)
    return tf.stack(values[BURN_IN:], axis=1), tf.stack(memories[BURN_IN:], axis=1)


class Agent:
    def __init__(self, updates):
        self.online = make_network()
        self.target = make_network()
        rate = keras.optimizers.schedules.CosineDecay(2e-3, updates)
        self.optimizer = keras.optimizers.Adam(rate)

    @tf.function(jit_compile=True)
    def act(self, observation, memory):
        values, next_memory = self.online([observation[None], memory[None]])
        return tf.argmax(values[0]), next_memory[0]

    @tf.function(jit_compile=True)
    def learn(self, batch):
        """One step of double Q-learning. Returns the memories after the burn-in."""
        # A row has the action taken in it and the reward for that. The next row has the outcome.
        now = np.s_[:, BURN_IN:-1]
        then = np.s_[:, BURN_IN + 1 :]
        target_values, _ = unroll(self.target, batch)
        with tf.GradientTape() as tape:
            values, memories = unroll(self.online, batch)
            best = tf.gather(target_values, tf.argmax(values, axis=2), batch_dims=2)[:, 1:]
            targets = batch["reward"][now] + tf.where(batch["is_terminal"][then], 0.0, GAMMA * best)
            taken = tf.gather(values[:, :-1], batch["action"][now], batch_dims=2)
            loss = tf.reduce_mean(tf.where(batch["mask"][then], tf.square(taken - targets), 0.0))
        weights = self.online.trainable_variables
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        return memories


def train(seed, steps):
    keras.utils.set_random_seed(seed)
    random = np.random.default_rng(seed)
    agent = Agent(updates=steps // UPDATE_PERIOD)
    env = make_env()
    buffer = make_buffer(env, seed)

    step = 0
    while True:
        for _ in play(env, agent.act, max(0.05, 1 - 3 * step / steps), random, buffer):
            step += 1
            if step % TARGET_PERIOD == 0:
                agent.target.set_weights(agent.online.get_weights())
            if step > WARM_UP and step % UPDATE_PERIOD == 0:
                batch = buffer.sample_trajectories(32, LENGTH, burn_in=BURN_IN)
                buffer.update(batch["keys"][:, BURN_IN:], memory=agent.learn(batch))
            if step % 2000 == 0 or step == steps:
                returns = [sum(play(make_env(), agent.act, 0, random)) for _ in range(10)]
                print(f"{step:6,} steps: 10 greedy episodes average {np.mean(returns):.0f}")
            if step >= steps:
                return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=12_000)
    # The network is too small to gain from more threads.
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    train(**vars(parser.parse_args()))
