"""Batches that are gathered ahead of time on a worker thread, for any framework."""

from replay.buffer.staging import StagingArea

__all__ = ["StagingArea"]
