"""Trains an agent, or resumes the run in --base_dir.

python -m agents.train --base_dir=run --gin_files=dqn_cartpole --gin_bindings=Runner.seed=1
"""

from absl import app, flags

from agents import console
from agents.commands import train

_BASE_DIR = flags.DEFINE_string("base_dir", None, train.BASE_DIR_HELP)
_GIN_FILES = flags.DEFINE_multi_string("gin_files", [], train.GIN_FILES_HELP)
_GIN_BINDINGS = flags.DEFINE_multi_string("gin_bindings", [], train.GIN_BINDINGS_HELP)


def main(argv: list[str]) -> int:
    """Runs with absl's parsed flags. Further arguments are gin files."""
    gin_files = [*argv[1:], *_GIN_FILES.value]
    return console.run(lambda: train.train(_BASE_DIR.value or "", gin_files, _GIN_BINDINGS.value))


if __name__ == "__main__":
    flags.mark_flag_as_required("base_dir")
    app.run(main)
