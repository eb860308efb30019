"""The examples for Stable-Baselines3, PyTorch and JAX train for a moment."""

import importlib
import re

import numpy as np
import pytest

from tests.helpers import run_python


def example(name, needs, monkeypatch, **constants):
    for package in needs:
        pytest.importorskip(package)
    module = importlib.import_module(f"examples.{name}")
    for constant, value in constants.items():
        monkeypatch.setattr(module, constant, value)
    return module


def test_torch_is_loaded_only_by_the_modules_that_need_it_and_they_say_what_to_install():
    printed = run_python("""
        import sys, replay
        print("torch" in sys.modules, hasattr(replay, "other"))
        sys.modules["stable_baselines3"] = None
        try:
            replay.sb3
        except ImportError as error:
            print(error)
    """)
    assert re.fullmatch(r"False False\n.*pip install .*\[sb3\].*\n", printed)


@pytest.mark.slow
def test_the_stable_baselines_example_trains(capsys, monkeypatch):
    example("sb3_breakout", ["stable_baselines3", "ale_py"], monkeypatch, WARM_UP=40).main(48)
    assert re.search(r"^48 steps take \d\d MB$", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.slow
def test_the_pytorch_example_trains_on_stacks_of_frames(capsys, monkeypatch):
    constants = {"WARM_UP": 392, "REPORT_PERIOD": 400, "DECAY": 1}
    atari = example("pytorch_atari", ["torch", "ale_py"], monkeypatch, **constants)
    update = atari.update
    changes = []

    def watched(online, target, optimizer, batch):
        assert batch["state"].shape == (32, 4, 84, 84)
        update(online, target, optimizer, batch)
        changes.append((online[0].weight != target[0].weight).any().item())

    monkeypatch.setattr(atari, "update", watched)
    atari.main("Breakout", 400)
    assert changes == [True, True]
    assert re.fullmatch(r" *400 steps: .* takes \d\d MB\n", capsys.readouterr().out)


@pytest.mark.slow
def test_the_jax_example_writes_its_errors_back_as_priorities(capsys, monkeypatch):
    cartpole = example("jax_prioritized", ["jax"], monkeypatch, WARM_UP=50, REPORT_PERIOD=100)
    update = cartpole.update
    weights = []

    def watched(number, adam, target, batch):
        weights.append(len(np.unique(batch["weights"])))
        return update(number, adam, target, batch)

    monkeypatch.setattr(cartpole, "update", watched)
    cartpole.main(100)
    assert weights[0] == 1 and weights[-1] > 10
    assert re.fullmatch(r" *100 steps: .* average \d+\n", capsys.readouterr().out)
