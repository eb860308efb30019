"""Experience replay for reinforcement learning."""
