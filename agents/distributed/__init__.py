"""Ape-X: collectors on Ray fill a sharded buffer, and one learner trains on it."""
