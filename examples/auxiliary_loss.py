"""DQN on CartPole whose torso also learns to predict how the next action changes the observation.

    python examples/auxiliary_loss.py run && tensorboard --logdir run

The new head is trained, checkpointed and resumed with the rest: stop the script, and start it
again. docs/extending.md describes the hooks.
"""

import argparse

import gin
import keras
import numpy as np
import tensorflow as tf

import agents


@gin.configurable
class PredictingAgent(agents.DQNAgent):
    """Adds `weight` times the error of that prediction to DQN's loss."""

    def __init__(self, num_actions, weight=1.0, **options):
        super().__init__(num_actions, **options)
        self.weight = weight
        self.predictor = keras.Sequential(
            [keras.layers.Dense(64, "relu"), keras.layers.Dense(self.observation_shape[0])]
        )

    # With n-step returns, `next_state` is n steps on. So the change over one step is stored too.

    def _extra_spaces(self):
        return {"change": np.zeros(self.observation_shape, np.float32)}

    def _extra_values(self, state, action, result):
        return {"change": result.observation - state[..., -1]}

    def _loss(self, roles, batch):
        features = self._torso_features(roles.online, batch["state"])  # [B, F]
        actions = tf.one_hot(batch["action"], self.num_actions)
        predicted = self.predictor(tf.concat([features, actions], axis=1))
        errors = tf.reduce_sum((predicted - batch["change"]) ** 2, axis=1)  # [B]
        self._log_scalar("Auxiliary/Error", errors)
        return super()._loss(roles, batch) + self.weight * errors


def main(base_dir, bindings=()):
    chosen = ["create_agent.agent_name = @PredictingAgent", "Runner.seed = 0"]
    agents.load_gin_configs(["dqn_cartpole"], [*chosen, *bindings])
    agents.create_runner(base_dir).run_experiment()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("base_dir")
    parser.add_argument("bindings", nargs="*", help="gin bindings, such as Runner.seed=1")
    main(**vars(parser.parse_args()))
