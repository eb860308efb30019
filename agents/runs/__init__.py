"""A run's directory: its checkpoints, metrics and lock. Nothing here imports TensorFlow."""
