"""Agents, environments and the runner that trains them."""
