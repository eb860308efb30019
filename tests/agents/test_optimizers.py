import keras
import numpy as np
import pytest
import tensorflow as tf

import agents


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("AdamOptimizer", {}),
        ("AdamOptimizer", {"learning_rate": 0.09, "epsilon": 0.0003125, "beta1": 0.5}),
        ("RMSPropOptimizer", {"learning_rate": 0.1}),
        (
            "RMSPropOptimizer",
            {"learning_rate": 0.1, "decay": 0.95, "epsilon": 0.01, "centered": True},
        ),
        ("RMSPropOptimizer", {"learning_rate": 0.1, "momentum": 0.9, "centered": True}),
    ],
)
def test_updates_equal_those_of_tf_train(name, settings):
    ours, theirs = getattr(agents, name)(**settings), getattr(tf.compat.v1.train, name)(**settings)
    ours = type(ours).from_config(ours.get_config())  # As the learner copies it.
    our_weights, their_weights = keras.Variable(np.zeros(3, "float32")), tf.Variable(tf.zeros(3))
    for gradient in np.random.default_rng(0).normal(size=(20, 3)) * [1, 1e-2, 1e-4]:
        ours.apply([tf.constant(gradient, tf.float32)], [our_weights])
        theirs.apply_gradients([(tf.constant(gradient, tf.float32), their_weights)])
        np.testing.assert_allclose(our_weights.numpy(), their_weights.numpy(), rtol=2e-3)
