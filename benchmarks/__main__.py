"""`python -m benchmarks [NAME...]` runs the named benchmarks, or all, each in its own process.

Their tables are printed, and replace those between the docs' `<!-- NAME -->` and `<!-- end -->`.
"""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import machine

NAMES = (
    *("peers", "small", "compression", "camera", "reading", "staging", "startup"),
    *("checkpoints", "million", "soak", "dqn", "checkpointing", "kills"),
    *("sb3", "writers", "distributed", "keyed", "offline"),
)
DOCS = Path(__file__).parent.parent / "docs"


def run(name: str) -> str:
    """Runs a benchmark, shows what it prints, and returns the lines of its tables."""
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONIOENCODING": "utf-8"}
    command, lines = [sys.executable, "-m", f"benchmarks.{name}"], []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, encoding="utf-8", env=environment
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            if line.startswith(("|", "#", "\n")):
                lines.append(line)
    if process.returncode:
        sys.exit(f"The benchmark {name} failed, and its tables stay as they were.")
    return "".join(lines)


def publish(name: str, text: str, docs: Path = DOCS) -> None:
    for page in docs.glob("*.md"):
        before, start, rest = page.read_text(encoding="utf-8").partition(f"<!-- {name} -->")
        if start:
            after = rest[rest.index("<!-- end -->") :]
            page.write_text(f"{before}{start}\n\n{text.strip()}\n\n{after}", encoding="utf-8")


def main(names: list[str]) -> None:
    if unknown := set(names) - set(NAMES):
        sys.exit(
            f"No benchmark is named {', '.join(sorted(unknown))}. There are: {', '.join(NAMES)}."
        )
    print(machine(), flush=True)
    for name in names or NAMES:
        publish(name, run(name))
    publish("machine", machine())


if __name__ == "__main__":
    main(sys.argv[1:])
