"""Logging a run's steps, and training and scoring agents on logged steps."""
