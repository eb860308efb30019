"""The parts of sharded replay that need no running Ray."""

import concurrent.futures
import json
import math
import shutil
import sys
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from replay import checkpoint
from replay.core.episodes import FINAL, STEP, TERMINAL
from replay.distributed import RateLimiter, Writer, connect
from replay.distributed.drawing import split
from replay.distributed.layout import ShardMap
from replay.distributed.limiter import share_out
from replay.distributed.shard import Order, Shard, Status
from replay.distributed.streams import CUT, Block, Position
from replay.util import sealed
from tests.distributed.helpers import PATIENCE, play, sharded, steps_of, wait_until
from tests.forks import in_child
from tests.helpers import DATA, run_python
from tests.interrupts import assert_all_or_nothing

ERRORS = types.SimpleNamespace(GetTimeoutError=TimeoutError, RayActorError=ChildProcessError)


def open_shard(stack=3, capacity=64, prioritized=True, allowance=math.inf, **options):
    options = {"update_horizon": 1, "storage": "memory"} | options
    options |= {"observation_shape": (2,), "observation_dtype": np.int32, "stack_size": stack}
    options |= {"batch_size": 8, "seed": 0, "storage_dir": None}
    shard = Shard(ShardMap(1, 2, capacity, prioritized, options), 0)
    shard.open(Status(-1, [Position()] * 2), [])
    shard.serve(Order(allowance, 1.0, []))
    return shard


def block(writer, start, flags, continues=False, stream=0):
    """Row i has the frame (writer, i), counting from 1, and that as its priority."""
    flags, numbers = np.array(flags, np.uint8), start + 1 + np.arange(len(flags))
    frames = np.stack([np.full(len(flags), writer), numbers], axis=1)
    columns = [frames, 0 * numbers, 1.0 * numbers, flags & TERMINAL != 0]
    return Block(stream, writer, start, continues, columns, flags, 1.0 * numbers * (flags != FINAL))


def test_writers_slots_and_keys_map_to_their_shards():
    layout = ShardMap(2, 5, 10, False, {})
    assert list(map(layout.place_of, range(5))) == [(0, 0), (1, 0), (0, 1), (1, 1), (0, 2)]
    assert layout.first_slots().tolist() == [0, 30, 50]
    keys = layout.global_keys(np.array([0, 7, -1]), shard=1, generation=3)
    assert keys.tolist() == [3 * 2**43 + 1, 3 * 2**43 + 15, -1]
    assert [part.tolist() for part in layout.local_keys(keys[:2])] == [[0, 7], [1, 1], [3, 3]]


def test_a_batch_is_split_in_proportion_to_mass():
    assert split(np.array([1.0, 0.0, 3.0]), np.full(8, 0.5)).tolist() == [2, 0, 6]
    assert [split(np.array([1.0, 3.0]), np.array([u])).tolist() for u in (0.24, 0.26)] == [
        [1, 0],
        [0, 1],
    ]


def test_room_that_one_shard_gives_up_reaches_the_other_a_round_later():
    rows, shares = np.array([50.0, 0.0]), np.ones(2)
    granted = share_out(100, rows, np.array([50.0, 50.0]), shares)
    assert granted.tolist() == [50, 25]
    assert share_out(100, rows, granted, shares).tolist() == [75, 25]


@given(st.lists(st.tuples(st.integers(0, 30), *[st.floats(0, 1)] * 3), max_size=30))
def test_shards_together_never_get_more_room_than_there_is(rounds):
    limit, rows, granted, shares = 10.0, np.zeros(3), np.zeros(3), np.array([1.0, 2.0, 3.0])
    for more, *used in rounds:
        limit += more
        new = share_out(limit, rows, granted, shares)
        most = np.maximum(rows, np.maximum(granted, new))
        assert most.sum() <= limit + 1e-6
        rows, granted = rows + used * (most - rows), new


@given(st.floats(0.01, 100), st.floats(0, 1000), st.integers(0, 10**4), st.integers(0, 10**6))
def test_the_limiter_never_holds_back_both_sides(ratio, slack, rows, samples):
    limiter = RateLimiter(50, ratio, slack)
    assert limiter._hindrance(rows, samples) is None or rows < limiter._most_rows(samples) + 1e-6


ROWS = st.sampled_from([STEP] * 5 + [STEP | TERMINAL, FINAL, CUT])


@pytest.mark.parametrize("prioritized", [False, True])
@given(st.lists(st.tuples(st.integers(0, 1), st.booleans(), st.lists(ROWS, min_size=1))))
def test_a_shards_mass_is_that_of_the_steps_that_it_can_draw(prioritized, blocks):
    shard = open_shard(capacity=9, prioritized=prioritized, update_horizon=2)
    engine, sent = shard._buffer._engine, [0, 0]
    for stream, gap, flags in blocks:
        assert shard.write(block(stream + 1, sent[stream] + gap, flags, gap, stream), 0, True)
        sent[stream] += gap + len(flags)
        drawable = engine.windows.drawable(np.arange(18))
        expected = engine.priorities.raw[drawable].sum() if prioritized else drawable.sum()
        assert shard._status().mass == expected


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("size", [1, 2, 5])
def test_after_lost_rows_no_stack_shows_what_the_environment_did_not(prioritized, size):
    shard = open_shard(prioritized=prioritized)
    shard.write(block(1, 0, [STEP] * 3), 0, True)
    flags = [STEP] * 4 + [STEP | TERMINAL]
    for first in range(0, 5, size):
        shard.write(block(1, 10 + first, flags[first : first + size], continues=True), 0, True)
    stacks = {tuple(state[1]) for state in shard._buffer.sample(500)["state"].tolist()}
    assert stacks == {(0, 0, 1), (0, 1, 2), (11, 12, 13), (12, 13, 14), (13, 14, 15)}
    assert (shard._status().missed, len(shard._buffer)) == (7, 5)


def test_writers_that_wait_take_turns_and_a_replaced_one_is_dropped():
    shard = open_shard(stack=1, allowance=0)
    ending = [STEP | TERMINAL]
    assert not shard.write(block(1, 0, ending), 0, True)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        calls = []
        for writer, stream in (1, 0), (2, 1), (3, 0):
            calls.append(pool.submit(shard.write, block(writer, 0, ending, 0, stream), 99, True))
            wait_until(lambda w=writer, s=stream: shard._streams.positions[s].writer == w)
        with pytest.raises(RuntimeError, match="taken over"):
            calls[0].result(PATIENCE)
        for rows, call in enumerate(calls[1:], 1):
            shard.serve(Order(rows, 1.0, []))
            assert call.result(PATIENCE)
            assert len(shard._buffer) == rows
    assert set(steps_of(shard._buffer.sample(100))) == {(2, 1), (3, 1)}


def test_an_open_shard_has_nothing_left_to_compile():
    run_python("""
        import gc, numba, numpy as np
        from tests.distributed.test_parts import FINAL, STEP, Order, block, open_shard

        def compiled():
            kind = numba.core.dispatcher.Dispatcher
            kernels = (each for each in gc.get_objects() if issubclass(type(each), kind))
            return {(each.__name__, types) for each in kernels for types in each.signatures}

        for prioritized, storage in (False, "memory"), (True, "compressed"):
            shard = open_shard(prioritized=prioritized, storage=storage)
            before = compiled()
            shard.write(block(1, 0, [STEP] * 5 + [FINAL]), 0, True)
            _, batch = shard.serve(Order(9, 1.0, [], "draw", ("sample", 5)))
            shard.serve(Order(9, 1.0, [(batch["keys"], np.ones(5))] * prioritized))
            assert before and compiled() == before, compiled() - before
    """)


def test_a_shard_that_must_not_overwrite_refuses_a_block_whole():
    shard = open_shard(capacity=8, use_cyclic_buffer=False)
    with pytest.raises(RuntimeError, match="needs 9 rows"):
        shard.write(block(1, 0, [STEP, STEP | TERMINAL, STEP, STEP, STEP]), 0, True)
    assert len(shard._buffer) == 0
    assert shard.write(block(1, 0, [STEP, STEP | TERMINAL, STEP, STEP]), 0, True)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sharded(num_shards=0), "num_shards must be at least 1"),
        (lambda: sharded(num_shards=3, num_writers=2), "3 shards needs a writer"),
        (lambda: sharded(replay_capacity=7, num_writers=2), "not enough capacity"),
        (lambda: sharded(storage="tape"), "tape"),
        (lambda: sharded(storage="disk"), "storage_dir"),
        (lambda: sharded(prioritized=True, alpha=-1), "alpha must be"),
        (lambda: sharded(timeout=-1), "timeout must be"),
        (lambda: sharded(limiter=4), "limiter must be a RateLimiter"),
        (lambda: RateLimiter(min_fill=0), "min_fill must be at least 1"),
        (lambda: RateLimiter(samples_per_insert=0), "samples_per_insert must be positive"),
        (lambda: RateLimiter(slack=math.nan), "slack must be"),
        (lambda: connect("localhost"), "'host:port' or 'auto'"),
        (lambda: connect("ray://localhost:10001"), "'host:port' or 'auto'"),
    ],
)
def test_a_bad_setting_is_named_before_ray_is_needed(build, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ValueError, match=message):
        build()


def test_importing_loads_neither_ray_nor_tensorflow():
    code = "import sys, replay.distributed; print({'ray', 'tensorflow'} & sys.modules.keys())"
    assert run_python(code) == "set()\n"


def test_a_sharded_checkpoint_is_described_verified_and_removed_as_one(tmp_path):
    folder = shutil.copytree(DATA / "sharded_buffer_1", tmp_path / "données")
    assert (checkpoint.list_checkpoints(folder), checkpoint.verify(folder, 0)) == (["0"], [])
    expected = {"num_shards": 2, "num_streams": 4, "capacity": 64, "steps": 18, "episodes": 5}
    expected["returns"] = {"mean": (4 * 6 + 15) / 5, "min": 6, "max": 15}
    described = checkpoint.describe(folder, 0)
    assert {key: described[key] for key in expected} == expected
    (lost := next(folder.glob("*-1/*reward*"))).unlink()
    assert checkpoint.verify(folder, 0) == [f"Missing file: {lost}"]
    checkpoint.remove(folder, 0)
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(
    ("change", "signed", "message"),
    [
        ({"beta": 0.5}, False, "its checksum is wrong"),
        ({"version": 2}, True, "has format version 2"),
        ({"save_id": "../elsewhere"}, True, "out of range"),
        ({"rows": [-1, 3]}, True, "out of range"),
    ],
)
def test_a_damaged_or_newer_index_is_named(change, signed, message, tmp_path):
    path = shutil.copytree(DATA / "sharded_buffer_1", tmp_path / "copy") / "shards_ckpt.0.json"
    body = json.loads(path.read_text()) | change
    digest = body.pop("sha256")
    path.write_bytes(
        sealed.dumps(body) if signed else json.dumps(body | {"sha256": digest}).encode()
    )
    (problem,) = checkpoint.verify(path.parent, 0)
    assert message in problem and str(path) in problem


@pytest.mark.parametrize(
    "options",
    [{"alpha": 0.6}, {"beta": 1}, {"storage_dir": "x"}, {"action_dtype": float, "num_actions": 2}],
)
def test_a_setting_without_effect_is_warned_of_once(options, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.warns(UserWarning, match="no effect") as caught, pytest.raises(ImportError):
        sharded(**options)
    assert len(caught) == 1


@pytest.mark.parametrize("name", ["add", "end_episode", "flush"])
def test_an_interrupted_writer_delivers_each_row_once_or_not_at_all(name, monkeypatch):
    monkeypatch.setattr("replay.distributed.writer.result_of", lambda reply, timeout: reply)
    ray = types.SimpleNamespace(exceptions=ERRORS)
    monkeypatch.setattr("replay.distributed.writer.import_ray", lambda: ray)

    def build():
        shard = open_shard(stack=1, prioritized=False)

        def write(*args):  # On a thread, where no interrupt lands, as none does in another process.
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                return pool.submit(shard.write, *args).result()

        actor = types.SimpleNamespace(write=types.SimpleNamespace(remote=write))
        return shard, play(Writer(actor, shard._layout, 0, 2, 1.0), 1, [1, 2, 3, 4])

    def call(pair):
        getattr(pair[1], name)(
            *{"add": ([1, 5], 0, 5, False), "end_episode": ([1, 5],)}.get(name, ())
        )

    def observe(pair):
        play(pair[1], 1, [6, 7, 8]).flush()
        engine = pair[0]._buffer._engine
        return engine.ring.columns["observation"].rows.tolist(), engine.episodes.flags.tolist()

    assert_all_or_nothing(build, call, observe)


def test_a_writer_is_refused_in_a_forked_child_rather_than_hang():
    own = Writer(None, open_shard()._layout, 0, 2, 1.0)
    error, _ = in_child(own.flush)
    assert isinstance(error, RuntimeError) and "fork" in str(error)
