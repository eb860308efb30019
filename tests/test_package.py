"""The wheel, and what the package needs at import."""

import ast
import graphlib
import importlib.util
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import ROOT, run_python

USE = """
import replay
buffer = replay.OutOfGraphReplayBuffer((64,), 2, 9, 1)
buffer.add([7] * 64, 0, 0, True)
print(buffer.sample()["state"].sum())
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ("replay", "agents", "gin_configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", source]
    subprocess.run(command, check=True, capture_output=True)
    (path,) = (source / "dist").iterdir()
    return path


def test_the_wheel_is_pure_typed_and_holds_the_gin_files(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert wheel.name.endswith("-py3-none-any.whl")
    assert {"replay/py.typed", "agents/py.typed"} <= names
    assert {f"agents/gin_configs/{path.name}" for path in ROOT.glob("gin_configs/*.gin")} <= names
    sources = (*ROOT.glob("replay/**/*.py"), *ROOT.glob("agents/**/*.py"))
    assert {path.relative_to(ROOT).as_posix() for path in sources} <= names


def test_an_install_where_no_cache_can_be_written_still_samples(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    # Files in the way work for root too, whom permissions would not stop.
    for package in tmp_path.glob("replay/**/"):
        (package / "__pycache__").touch()
    blocked = str(tmp_path / "replay" / "py.typed")
    environment = {"HOME": blocked, "XDG_CACHE_HOME": blocked, "NUMBA_CACHE_DIR": ""}
    printed = run_python(USE + "print(replay.__file__)", cwd=tmp_path, **environment)
    assert printed.split() == ["448", str(tmp_path / "replay" / "__init__.py")]


def test_a_second_process_compiles_nothing():
    run_python(USE)
    log = run_python(USE, NUMBA_DEBUG_CACHE="1")
    assert re.search(r"data loaded from .*interleave_2x1", log)
    assert "data saved" not in log


def test_the_numpy_side_works_where_tensorflow_is_not_installed(tmp_path):
    code = "import sys; sys.modules['tensorflow'] = sys.modules['keras'] = None" + USE
    code += "import replay.keyed, replay.recording\n"
    code += "buffer.save(sys.argv[1], 0); buffer.load(sys.argv[1], 0)"
    assert run_python(code, tmp_path) == "448\n"


def imports():
    """Each source file's dotted name with each dotted name that it imports, anywhere in it."""
    for path in (*ROOT.glob("replay/**/*.py"), *ROOT.glob("agents/**/*.py")):
        source = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{source} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((source, prefix + name.name) for name in node.names)


# Low to high. A package or module may import only what stands on an earlier line.
PLACES = """
    replay.util
    replay.core
    replay.checkpoint
    replay.buffer
    replay.graph replay.staging replay.sum_tree
    replay.compat
    replay.circular_replay_buffer replay.keyed replay.frame_memory replay.recording
    replay.prioritized_replay_buffer
    replay replay.restore
    replay.drivers replay.distributed
    replay.offline
    agents.checks agents.compat agents.console agents.devices agents.environments agents.exploration
    agents.learner agents.losses agents.networks agents.predicting agents.video
    agents.atari agents.config agents.episodes agents.optimizers
    agents.runs
    agents.configurable agents.frame_memory agents.persistence agents.reporting
    agents.dqn_agent agents.runner
    agents.distributed agents.offline agents.rainbow_agent
    agents.quantile_agent agents.implicit_quantile_agent
    agents.factories
    agents.trained
    agents.collect
    agents.commands
    agents.cli
    agents.train agents
"""
LEVELS = {name: level for level, line in enumerate(PLACES.splitlines()) for name in line.split()}


def module_of(name):
    """The source file's dotted name, without the name that was imported from it."""
    path = ROOT.joinpath(*name.split("."))
    if path.is_dir() or path.with_suffix(".py").exists():
        return name.removesuffix(".__init__")
    return module_of(name.rpartition(".")[0])


def own_imports():
    ours = (pair for pair in imports() if pair[1].split(".")[0] in ("replay", "agents"))
    return {(module_of(source), module_of(name)) for source, name in ours}


def test_every_package_imports_only_what_is_below_it():
    places = {tuple(".".join(name.split(".")[:2]) for name in pair) for pair in own_imports()}
    assert [(a, b) for a, b in sorted(places) if a != b and LEVELS[a] <= LEVELS[b]] == []


def test_no_modules_import_each_other_in_a_circle_not_even_late():
    sorter = graphlib.TopologicalSorter()
    for source, name in own_imports():
        sorter.add(source, name)
    assert len(list(sorter.static_order())) > 100


def test_the_lower_packages_need_no_framework_and_only_the_distributed_ones_need_ray():
    packages = {(source, name.split(".")[0]) for source, name in imports()}

    def needs(package):
        names = {name for source, name in packages if source.startswith(f"replay.{package}.")}
        return names - sys.stdlib_module_names - {"numpy", "replay"}

    assert needs("core") == {"cramjam", "llvmlite", "numba", "psutil"}
    assert needs("checkpoint") == {"isal"}
    assert needs("buffer") == {"gymnasium"}
    assert {source.split(".")[1] for source, name in packages if name == "ray"} == {"distributed"}


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not a dependency")
def test_the_pytorch_example_trains_without_tensorflow():
    printed = run_python("""
        import runpy, sys
        runpy.run_path("examples/pytorch_dqn.py")["main"](250)
        print("tensorflow" in sys.modules)
    """)
    assert re.fullmatch(r" *1,\d+ steps: the last 24 episodes average \d+\nFalse\n", printed)
