"""The engine behind every front door: numpy and numba only. Nothing in here is public."""
