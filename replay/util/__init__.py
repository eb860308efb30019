"""Plumbing that every package shares. It knows nothing of replay."""
