"""`python -m benchmarks [NAME...]` runs the named benchmarks, or all, each in its own process."""

import subprocess
import sys

from benchmarks.harness import machine

NAMES = ("atari", "small", "staging", "compression", "checkpoints", "million", "keyed", "drivers")


def main(names: list[str]) -> None:
    if unknown := set(names) - set(NAMES):
        sys.exit(
            f"No benchmark is named {', '.join(sorted(unknown))}. There are: {', '.join(NAMES)}."
        )
    print(machine(), flush=True)
    for name in names or NAMES:
        if status := subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
            sys.exit(status)


if __name__ == "__main__":
    main(sys.argv[1:])
