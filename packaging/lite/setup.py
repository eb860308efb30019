"""Packaging for staged-replay-lite: `replay` alone, with the settings of the main setup.py."""

import runpy
import shutil
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.sdist import sdist

# An sdist cannot reach outside its own folder, so it holds a copy of what it needs.
COPY = "source"
ROOT = COPY if Path(COPY).exists() else "../.."
FULL = runpy.run_path(f"{ROOT}/setup.py")


class SelfContainedSdist(sdist):
    """Puts the files from outside this folder under `COPY`."""

    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, [name for name in files if not name.startswith(ROOT)])
        caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(ROOT, "replay"), Path(base_dir, COPY, "replay"), ignore=caches)
        shutil.copy(Path(ROOT, "setup.py"), Path(base_dir, COPY))


setup(
    name="staged-replay-lite",
    description="Fast, exact experience replay for reinforcement learning, without TensorFlow",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    packages=find_packages(ROOT, include=["replay", "replay.*"]),
    package_dir={"replay": f"{ROOT}/replay"},
    package_data={"replay": ["py.typed"]},
    install_requires=FULL["REPLAY_REQUIRES"],
    extras_require=FULL["REPLAY_EXTRAS"],
    cmdclass={"sdist": SelfContainedSdist},
    **FULL["COMMON"],
)
