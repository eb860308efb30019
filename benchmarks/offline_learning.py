"""The CartPole recipe: log a DQN run, then train another agent on that log alone."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import table

SEEDS = 0, 1, 2


def train(config: str, directory: Path, *bindings: str) -> list[dict]:
    options = [f"--gin_bindings={binding}" for binding in bindings]
    command = [sys.executable, "-m", "agents.train", config, f"--base_dir={directory}", *options]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def recipe(seed: int) -> list[object]:
    with tempfile.TemporaryDirectory() as scratch:
        log, seeded = Path(scratch, "logged"), f"Runner.seed = {seed}"
        online = train("dqn_cartpole", log, seeded, "Runner.log_shard_size = 5000")
        data = f"OfflineRunner.data_dir = {str(log)!r}"
        offline = train("offline_cartpole", Path(scratch, "offline"), seeded, data)
    steps, episodes = online[-1]["training_steps"], sum(row["train_episodes"] for row in online)
    returns = ", ".join(f"{row['eval_average_return']:.1f}" for row in offline)
    return [seed, f"{steps:,}", f"{steps / episodes:.1f}", returns]


def main(seeds: tuple[int, ...] = SEEDS) -> None:
    header = ["seed", "logged steps", "the log's mean return", "offline return, by iteration"]
    table("Offline learning on CartPole", header, map(recipe, seeds))


if __name__ == "__main__":
    main(tuple(map(int, sys.argv[1:])) or SEEDS)
