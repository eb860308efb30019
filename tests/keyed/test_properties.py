"""Every mix of options gives what the list-based model gives, and what cpprb gives."""

import importlib
import io
import itertools
import sys
import tempfile

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replay import keyed
from tests.helpers import assert_same, stored_as
from tests.model import Model

MOVES = st.lists(st.tuples(st.integers(1, 9), st.integers(0, 11)), min_size=3, max_size=25)


@pytest.fixture
def cpprb():
    if sys.version_info >= (3, 14):
        pytest.skip("cpprb does not build here")
    return importlib.import_module("cpprb")


def steps(depth):
    """Stacks that slide, but that now and then jump; 70 items make a slice worth compressing."""
    for number in itertools.count(1):
        obs, following = (
            np.tile(np.arange(start, start + depth) + 1000 * (start // 13), (70, 1)).astype("f4")
            for start in (number, number + 1 + (number % 17 == 0))
        )
        yield number, {"obs": obs, "next_obs": following, "rew": 16.0 * number, "id": number}


@settings(max_examples=150)
@given(
    st.integers(1, 9),
    st.integers(1, 4),
    st.sampled_from([None, 1, 2, 4]),
    st.fixed_dictionaries(
        {
            "prioritized": st.booleans(),
            "next_of": st.sampled_from([None, "obs"]),
            "stack_compress": st.sampled_from([None, "obs", ["obs", "next_obs"]]),
            "storage": st.sampled_from(["memory", "compressed", "disk"]),
        }
    ),
    st.sampled_from([["next_obs"], [], ["obs", "id"]]),
    MOVES,
)
def test_a_keyed_buffer_holds_what_the_model_holds(size, depth, horizon, options, from_last, moves):
    fields = {name: {"shape": (70, depth)} for name in ("obs", "next_obs")} | {
        "rew": {},
        "done": {},
        "id": {},
    }
    nstep = horizon and {
        "size": horizon,
        "gamma": 0.5,
        "rew": "rew",
        "next": from_last,
        "discount": True,
    }
    model, source, added, released = Model(10**6, 1, horizon or 1), steps(depth), {}, 0

    def expected(position):
        window = model.transitions()[position].window
        first, last = added[window[0]], added[window[-1]]
        row = {name: (last if name in (*from_last, "done") else first)[name] for name in fields}
        row["rew"] = sum(added[number]["rew"] * 0.5**j for j, number in enumerate(window))
        return row | ({"discount": 0.5 ** len(window)} if horizon else {})

    with tempfile.TemporaryDirectory() as directory:

        def build(seed):
            return keyed.create_buffer(
                size,
                fields,
                Nstep=nstep,
                seed=seed,
                **options | stored_as(options.get("storage", "memory"), directory),
            )

        buffer = build(0)
        for count, kind in moves:
            block = list(itertools.islice(source, count if kind % 2 else 1))
            for number, row in block:
                added[number] = row | {"done": float(number % 5 == 0 and kind < 6)}
                model.add(0, number, terminal=bool(added[number]["done"]))
            rows = {name: [added[number][name] for number, _ in block] for name in fields}
            extra = {"priorities": [n % 3 for n, _ in block]} if options["prioritized"] else {}
            buffer.add(**(rows if kind % 2 else added[block[0][0]]), **extra)
            released = max(released, len(added) - (horizon or 1) + 1)
            if kind % 3 == 0:
                buffer.on_episode_end()
                released, model.streams[0][-1].terminal = len(added), True
            if kind == 7 and released:
                buffer.save(directory, 0)
                (twin := build(1)).load(directory, 0)
                assert_same(twin.sample(5), buffer.sample(5))
                buffer = twin

        model.add(0, -1)  # The model wants a row after each window; here a step brings its own.
        stored, positions = buffer.get_all_transitions(), range(max(0, released - size), released)
        assert buffer.get_stored_size() == len(positions)
        for position in positions:
            for name, value in expected(position).items():
                np.testing.assert_array_equal(stored[name][position % size], value)
        if positions:
            check_draws(buffer, stored, positions, size)


def check_draws(buffer, stored, positions, size):
    batch = buffer.sample(300)
    rows, drawn = (
        {tuple(a[n][i].tobytes() for n in stored) for i in range(len(a["id"]))}
        for a in (stored, batch)
    )
    if "indexes" not in batch:
        assert drawn == rows
        return
    assert drawn <= rows
    masses = {p % size: ((p + 1) % 3 + 1e-4) ** 0.6 for p in positions}
    weights = [(min(masses.values()) / masses[slot]) ** 0.4 for slot in batch["indexes"].tolist()]
    np.testing.assert_allclose(batch["weights"], weights, 1e-5)
    assert_same(batch["id"], stored["id"][batch["indexes"].astype(int)])


def play_both(cpprb, options, episodes=6):
    """Episodes that cpprb gets right: it is told of each end, and stacks do overlap."""
    fields = {"obs": {"shape": (3, 4)}, "act": {"dtype": np.int32}, "rew": {}, "done": {}}
    if "next_of" not in options:
        fields["next_obs"] = {"shape": (3, 4)}
    buffers = [
        module.PrioritizedReplayBuffer(32, dict(fields), **options) for module in (keyed, cpprb)
    ]
    random, getters = np.random.default_rng(0), ("stored_size", "next_index", "current_episode_len")
    for _ in range(episodes):
        slices = random.random((3, random.integers(10, 18)))
        for t in range(slices.shape[1] - 4):
            row = {
                "obs": slices[:, t : t + 4],
                "next_obs": slices[:, t + 1 : t + 5],
                "act": t,
                "done": 0,
            }
            row |= {"rew": random.random(), "priorities": random.random() * 3}
            results = [
                (b.add(**row), *(getattr(b, f"get_{name}")() for name in getters)) for b in buffers
            ]
            assert results[0] == results[1]
        if "Nstep" not in options:
            for buffer in buffers:
                buffer.on_episode_end()
    return buffers


def assert_close(ours, theirs):
    assert {n: (a.shape, a.dtype) for n, a in ours.items()} == {
        n: (a.shape, a.dtype) for n, a in theirs.items()
    }
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], 1e-5, err_msg=name)


OPTIONS = [
    {},
    {"next_of": "obs"},
    {"next_of": "obs", "stack_compress": "obs"},
    {"Nstep": {"size": 3, "gamma": 0.9, "rew": "rew", "next": "next_obs"}},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_rows_counters_and_weights_agree_with_cpprb(cpprb, options):
    ours, theirs = play_both(cpprb, options)
    assert_close(ours.get_all_transitions(), theirs.get_all_transitions())
    assert ours.get_max_priority() == pytest.approx(theirs.get_max_priority())
    for buffer in (ours, theirs):
        buffer.update_priorities(np.arange(32), np.linspace(0.5, 2, 32))
    batches = [buffer.sample(640) for buffer in (ours, theirs)]
    firsts = [np.unique(batch["indexes"], return_index=True)[1] for batch in batches]
    assert_close(
        *({n: a[rows] for n, a in b.items()} for b, rows in zip(batches, firsts, strict=True))
    )


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_files_go_both_ways(cpprb, options, safe):
    written = play_both(cpprb, options)
    for writer, reader in ((0, 1), (1, 0)):
        written[writer].save_transitions(file := io.BytesIO(), safe=safe)
        file.seek(0)
        # cpprb reads a file right only into a buffer without next_of, as it is told of no ends.
        fresh = play_both(cpprb, options if reader == 0 or "Nstep" in options else {}, episodes=0)[
            reader
        ]
        fresh.load_transitions(file)
        assert_close(fresh.get_all_transitions(), written[0].get_all_transitions())


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_fields_from_an_environment_are_cpprbs(cpprb, name):
    assert keyed.create_env_dict(gymnasium.make(name)) == cpprb.create_env_dict(
        gymnasium.make(name)
    )


@pytest.mark.parametrize("episode_length", [1, 2, 5, 99])
@pytest.mark.parametrize("steps", [0, 5, 8, 13])
@pytest.mark.parametrize(
    "options",
    [
        {"stack_compress": "obs"},
        {"stack_compress": ["obs", "next_obs"]},
        {"stack_compress": "obs", "next_of": "obs"},
    ],
    ids=str,
)
def test_cpprb_reads_an_unsafe_file_into_a_compressed_buffer(cpprb, options, steps, episode_length):
    names = ["obs"] if "next_of" in options else ["obs", "next_obs"]
    ours, again, theirs = (
        module.ReplayBuffer(8, {name: {"shape": (2, 3)} for name in names}, **options)
        for module in (keyed, keyed, cpprb)
    )
    slices = np.random.default_rng(0).random((2, 200))
    for step in range(steps):
        start = step + 5 * (step // episode_length)
        ours.add(obs=slices[:, start : start + 3], next_obs=slices[:, start + 1 : start + 4])
    ours.save_transitions(file := io.BytesIO(), safe=False)
    for reader in (again, theirs):
        file.seek(0)
        reader.load_transitions(file)
        assert_close(reader.get_all_transitions(), ours.get_all_transitions())


@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1"])
def test_a_step_is_split_as_cpprb_splits_it(cpprb, name):
    env = gymnasium.make(name)
    step = (1, 2, 0), 1, (3, 4, 1), 0.5, False
    assert keyed.create_before_add_func(env)(*step) == cpprb.util.create_before_add_func(env)(*step)
