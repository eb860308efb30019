"""The gin files that ship with the package, installed as `agents.gin_configs`."""
