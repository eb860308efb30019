"""Packaging for staged-replay: one pure-Python wheel. packaging/lite reads its settings too."""

from pathlib import Path

from setuptools import find_packages, setup

COMMON = {
    "version": "0.1.0",
    "long_description_content_type": "text/markdown",
    "python_requires": ">=3.11",
    "classifiers": [
        "Intended Audience :: Science/Research",
        "Programming Language :: Python :: 3.11",
        "Programming Language :: Python :: 3.12",
        "Programming Language :: Python :: 3.13",
        "Programming Language :: Python :: 3.14",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
}
REPLAY_REQUIRES = [
    "cramjam>=2.9",
    "filelock>=4.7",
    "gin-config>=0.5",
    "gymnasium>=1.1",
    "isal>=1.7",
    "numba>=0.61",
    "numpy>=2.1",
    "psutil>=6",
]
AGENTS_REQUIRES = [
    "absl-py>=2.1",
    "filelock>=4.7",
    "keras>=3.7",  # Before it, a layer's weights are no keras.Variable.
    "tensorboard>=2.19",
    "tensorflow>=2.19",
    "tqdm>=4.66",
]

OPENCV = "opencv-python-headless>=4.10.0.84"  # The first that is built for numpy 2.
REPLAY_EXTRAS = {
    "atari": ["ale-py>=0.12", OPENCV],  # Before it, the state of a game cannot be serialized.
    "offline": ["h5py>=3.11", "minari[hdf5]>=0.5.4", "pillow>=10"],
    # Local start-up is kept on loopback through Ray's internals: reread them before raising this.
    "ray": ["ray>=2.61,<2.62"],
    "remote": ["fsspec>=2024.3"],
}
EXTRAS = REPLAY_EXTRAS | {"plot": ["matplotlib>=3.8.4", OPENCV, "pillow>=10", "pygame-ce>=2.5"]}
FEATURES = [requirement for extra in EXTRAS.values() for requirement in extra]
# CUDA's libraries take several GB, so neither dev nor bench includes them.
EXTRAS["gpu"] = ["tensorflow[and-cuda]>=2.19"]
# So do torch's. Earlier releases of Stable-Baselines3 drop a model's n_steps without a warning.
EXTRAS["sb3"] = REPLAY_EXTRAS["sb3"] = ["stable-baselines3>=2.9.2"]
EXTRAS["dev"] = [
    *FEATURES,
    "build",
    "cpprb>=11; python_version < '3.14'",  # An oracle. It does not build there.
    "flask",  # With flask-cors, all that moto needs to serve S3.
    "flask-cors",
    "hypothesis",
    "moto[s3]>=5",
    "mypy",
    "pytest",
    "pytest-xdist>=3.8",
    "ruff",
    "s3fs>=2024.3",
    "scikit-learn",
    "scipy",
    "setuptools>=70.1",
    "types-psutil",
    "types-tqdm",
]
# For the tests. Dopamine's JAX agents, their oracle, need flax.
EXTRAS["frameworks"] = [*EXTRAS["sb3"], "flax", "jax", "sb3-contrib", "torch==2.13.0"]
EXTRAS["bench"] = [
    *FEATURES,
    "cpprb>=11",
    "flashbax>=0.1.3",
    "gymnasium-robotics>=1.4",
    "minatar>=1.0.15",
    "mujoco<3.4",
    *EXTRAS["sb3"],
    # TorchRL's sum tree is compiled against one release of torch.
    "torch==2.14.*",
    "torchrl==0.15.*",
    "vizdoom>=1.2.4",
]

if __name__ == "__main__":
    setup(
        name="staged-replay",
        description="Fast, exact experience replay for reinforcement learning",
        long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
        packages=[
            *find_packages(include=["replay", "replay.*", "agents", "agents.*"]),
            "agents.gin_configs",
        ],
        package_dir={"agents.gin_configs": "gin_configs"},
        package_data={
            "replay": ["py.typed"],
            "agents": ["py.typed"],
            "agents.study": ["*.csv"],
            "agents.gin_configs": ["*.gin"],
        },
        install_requires=REPLAY_REQUIRES + AGENTS_REQUIRES,
        extras_require=EXTRAS,
        entry_points={"console_scripts": ["replay = agents.cli:main"]},
        **COMMON,
    )
