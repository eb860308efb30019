"""Writers: a buffer that they fill holds what it would have held had it been given the steps."""

import copy
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replay import ReplayBuffer, StagingArea
from replay.recording import RecordReplay, RecordVectorReplay
from tests.forks import in_child
from tests.helpers import ROOT, assert_same, content, stored_as
from tests.interrupts import assert_all_or_nothing

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
FORK = multiprocessing.get_context("fork")
PATIENCE = 120


def make(capacity=200, **options):
    return ReplayBuffer(frame(0), gymnasium.spaces.Discrete(3), capacity, seed=0, **options)


def frame(number):
    return np.array([number, *range(63)], np.int32)


def step(number, terminated=False):
    return frame(number), number % 3, float(number), frame(number + 1), terminated, False


def steps(numbers):
    return [np.array(column) for column in zip(*map(step, numbers), strict=True)]


def play(target, numbers, **options):
    for number in numbers:
        target.add(*step(number, number % 7 == 0), **options)


def rewards(buffer):
    return buffer.get(buffer.valid_keys())["reward"].tolist()


def started(function, *args, context=FORK):
    process = context.Process(target=function, args=args, daemon=True)
    process.start()
    return process


def wait_until(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize(
    ("method", "storage"),
    [("spawn", "memory"), *(("fork", kind) for kind in ("memory", "compressed", "zstd", "disk"))],
)
def test_two_actors_fill_their_streams_and_have_flushed_when_joined(method, storage, tmp_path):
    options = {"num_streams": 2, "stack_size": 3, "update_horizon": 2, "prioritized": True}
    buffer = make(**options, **stored_as(storage, tmp_path))
    twin = make(**options)
    shares = range(1, 300), range(1000, 1050)
    context = multiprocessing.get_context(method)
    actors = [
        started(play, buffer.writer(stream, queue_size=16), share, context=context)
        for stream, share in enumerate(shares)
    ]
    for stream, actor in enumerate(actors):
        play(twin, shares[stream], stream=stream)
        actor.join(PATIENCE)
    assert [actor.exitcode for actor in actors] == [0, 0]
    assert_same(content(buffer), content(twin))


def stack(number):
    """Frames take turns along the last axis."""
    return np.arange(number, number + 3, dtype=np.float32) + np.array([[0], [0.5]], np.float32)


CALLS = st.tuples(
    st.sampled_from(["add", "add", "extend", "add_batch", "end_episode"]),
    st.integers(0, 1),  # The stream.
    st.sampled_from([0, 0, 0, 5]),  # A jump, as after a restart.
    st.sampled_from([(False, False)] * 3 + [(True, False), (False, True)]),
    st.sampled_from([None, "max", 0.5]),
)


@settings(max_examples=30)
@given(st.lists(CALLS, max_size=30), st.sampled_from([2, 5, None]), st.booleans())
def test_every_way_to_add_gives_what_the_buffers_own_gives(calls, queue_size, stacked):
    def observe(numbers):
        return {"image": np.array(list(map(stack, numbers))), "clock": np.array(numbers)}

    def first(values):
        return {name: value[0] for name, value in values.items()}

    options = {"stack_size": {"image": 3}, "stacked": stacked, "prioritized": True, "seed": 0}
    options |= {"num_streams": 3, "extras": {"name": "four"}}
    buffer, twin = (ReplayBuffer(first(observe([0])), 0, 60, **options) for _ in range(2))
    streams = np.array([2, 0])
    clocks = np.array([0, 100])
    with buffer, buffer.writer(streams, queue_size=queue_size) as writer:
        for name, own, jump, ends, priority in calls:
            clocks[own] += jump
            numbers = clocks if name == "add_batch" else clocks[own] + np.arange(7)
            now, after = observe(numbers), observe(numbers + 1)
            args = now, numbers, numbers / 2, after, *(end & (numbers % 2 == 0) for end in ends)
            named = {"priority": priority, "name": numbers.astype("U4")}
            if name == "add":
                args = first(now), numbers[0], 1, first(after), *ends
                named["name"] = "one"
            if name == "end_episode":
                writer.end_episode(stream=own)
                twin.end_episode(stream=streams[own])
            elif name == "add_batch":
                writer.add_batch(*args, **named)
                twin.add_batch(*args, **named, streams=streams)
                clocks += 1
            else:
                getattr(writer, name)(*args, **named, stream=own)
                getattr(twin, name)(*args, **named, stream=streams[own])
                clocks[own] += 1 if name == "add" else 7
    assert_same(content(buffer), content(twin))


def test_the_largest_priority_is_the_learners_when_the_step_is_stored():
    buffer = make(prioritized=True)
    with buffer.writer() as writer:
        play(writer, [1])
    buffer.update_priorities(buffer.valid_keys(), [5.0])
    with writer:
        for number, priority in (2, None), (3, 9), (4, "max"):
            play(writer, [number], priority=priority)
    assert buffer.engine.priorities.raw[:5].tolist() == [5, 5, 9, 9, 0]


@pytest.mark.parametrize(
    "call",
    [
        lambda to: to.add(stack(1)[0], 0, 0, stack(2), False, False),
        lambda to: to.add(stack(1), 3, 0, stack(2), False, False),
        lambda to: to.add(stack(1), 0, np.nan, stack(2), False, False),
        lambda to: to.add(stack(1), 0, 0, stack(3), False, False),
        lambda to: to.add(stack(1), 0, 0, stack(2), False, False, priority=-1.0),
        lambda to: to.add(stack(1), 0, 0, stack(2), False, False, stream=1),
        lambda to: to.add(stack(1), 0, 0, stack(2), False, False, colour=1),
        lambda to: to.extend([stack(1)] * 2, [0, 0], [0, 0], [stack(2), stack(3)], False, False),
        lambda to: to.add_batch([stack(1)], [0], [0], [stack(2)], False, False, priority=[-1]),
    ],
)
def test_a_bad_step_is_refused_at_once_in_the_buffers_own_words(call):
    actions = gymnasium.spaces.Discrete(3)
    with ReplayBuffer(stack(0), actions, 20, stack_size=3, stacked=True, prioritized=True) as own:
        with pytest.raises((TypeError, ValueError)) as expected:
            call(own)
        with own.writer(queue_size=1) as writer, pytest.raises(expected.type) as raised:
            call(writer)
        assert (str(raised.value), len(own)) == (str(expected.value), 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stream": 2}, r"stream must be in \[0, 2\)"),
        ({"stream": [1, 1]}, "different numbers"),
        ({"stream": []}, "at least one stream"),
        ({"stream": [0, 1], "queue_size": 1}, "queue_size must be at least 2"),
        ({"queue_size": 10**12}, "all memory holds only"),
        ({"timeout": -1}, "timeout must be"),
    ],
)
def test_a_bad_setting_is_named_and_replaces_no_writer(options, message):
    with make(num_streams=2) as buffer, buffer.writer() as writer:
        with pytest.raises(ValueError, match=message):
            buffer.writer(**options)
        play(writer, [1])


def test_an_override_that_a_writer_goes_round_is_refused():
    class Clipping(ReplayBuffer):
        def add(self, *args): ...

    with pytest.raises(TypeError, match="would not go through Clipping"):
        Clipping(0, 0, 10).writer()


def test_the_recorders_take_a_writer():
    def record(one, several):
        for env in (
            gymnasium.wrappers.Autoreset(RecordReplay(gymnasium.make("CartPole-v1"), one)),
            RecordVectorReplay(gymnasium.make_vec("CartPole-v1", 2), several),
        ):
            env.reset(seed=0)
            env.action_space.seed(0)
            for _ in range(40):
                env.step(env.action_space.sample())

    buffer, one, several = (
        ReplayBuffer.from_env(gymnasium.make("CartPole-v1"), 100 * count, num_streams=count)
        for count in (3, 1, 2)
    )
    started(record, buffer.writer(0), buffer.writer(range(1, 3))).join(PATIENCE)
    record(one, several)
    states = [each.get(each.valid_keys())["state"].tolist() for each in (buffer, one, several)]
    assert len(states[0]) > 80
    assert sorted(states[0]) == sorted(states[1] + states[2])


def test_the_workers_of_a_vector_environment_record_with_a_writer_each():
    def builder(writer):
        return lambda: RecordReplay(gymnasium.make("Pendulum-v1"), writer)

    buffer = ReplayBuffer.from_env(gymnasium.make("Pendulum-v1"), 100, num_streams=2)
    builders = [builder(buffer.writer(stream)) for stream in range(2)]
    env = gymnasium.vector.AsyncVectorEnv(builders, context="fork")
    env.reset(seed=0)
    earned = [env.step(np.zeros((2, 1), np.float32))[1] for _ in range(5)]
    env.close()
    np.testing.assert_allclose(rewards(buffer), np.transpose(earned).ravel(), rtol=1e-6)


def test_a_full_queue_waits_then_raises_and_loses_nothing():
    buffer = make()
    writer = buffer.writer(queue_size=4, timeout=0.05)
    with buffer.engine.lock:  # As during a long save.
        play(writer, [1, 2, 3])  # Taking the stream over used a record too.
        for call in lambda: play(writer, [4]), writer.flush:
            with pytest.raises(TimeoutError, match=r"in 0\.05 s"):
                call()
        with pytest.raises(TimeoutError, match="0 of this call's 2 steps"):
            writer.extend(*steps([4, 5]))
    wait_until(lambda: len(buffer) == 3)
    play(writer, [4])
    buffer.close()
    assert rewards(buffer) == [1, 2, 3, 4]


def test_closing_stores_the_last_steps_even_from_a_signal_handler():
    buffer = make()
    with buffer.engine.lock:  # The signal came in the middle of a call.
        play(buffer.writer(), [1, 2])
        buffer.close()
        assert rewards(buffer) == [1, 2]


@pytest.mark.parametrize("is_new", [True, False], ids=["a new writer", "the same one"])
def test_a_killed_actor_loses_no_step_and_the_next_takes_its_stream(is_new):
    def die(writer):
        play(writer, [1, 2, 3])
        os.kill(os.getpid(), signal.SIGKILL)

    buffer = make(stack_size=2)
    writer = buffer.writer()
    with buffer.engine.lock:  # Its steps are still queued when it dies.
        started(die, writer).join(PATIENCE)
        writer = buffer.writer() if is_new else writer
    started(play, writer, [4, 5]).join(PATIENCE)
    stacks = buffer.get(buffer.valid_keys())["state"][:, 0].tolist()
    assert stacks == [[0, 1], [1, 2], [2, 3], [0, 4], [4, 5]]


def test_actors_that_are_killed_at_any_moment_leave_only_whole_steps():
    buffer = make(100_000)
    for life in range(1, 6):
        held = len(buffer)
        actor = started(play, buffer.writer(queue_size=8), range(life * 10**6, 10**7))
        wait_until(lambda held=held: len(buffer) > held + 20)
        actor.kill()
        actor.join()
    buffer.close()
    batch = buffer.get(buffer.valid_keys())
    assert (batch["state"] == list(map(frame, batch["reward"]))).all()
    assert (batch["next_state"] == list(map(frame, batch["reward"] + 1))).all()
    assert np.count_nonzero(np.diff(batch["reward"]) != 1) == 4


def test_a_replaced_writer_is_refused_and_so_is_a_second_process(monkeypatch):
    monkeypatch.setattr("replay.buffer.writers._CLAIM_SECONDS", 0)
    buffer = make()
    old = buffer.writer()
    play(old, [1])
    assert "Another process is adding" in str(in_child(lambda: play(old, [2]))[0])
    with buffer.writer() as new:
        with pytest.raises(RuntimeError, match="taken over"):
            play(old, [3])
        play(new, [4])
    assert rewards(buffer) == [1, 4]


def test_a_writer_goes_from_task_to_task_of_a_pool():
    with FORK.Pool(2) as pool, make() as buffer:
        writer = buffer.writer()
        for number in range(1, 5):
            pool.apply(play, (writer, [number]))
        writer.flush()
        assert rewards(buffer) == [1, 2, 3, 4]


def test_a_dropped_spare_copy_leaves_one_producer(monkeypatch):
    monkeypatch.setattr("replay.buffer.writers._CLAIM_SECONDS", 0)
    with make() as buffer:
        play(writer := buffer.writer(), [1])
        spare = pickle.loads(multiprocessing.reduction.ForkingPickler.dumps(writer))
        del spare
        gc.collect()
        assert "Another process is adding" in str(in_child(lambda: play(writer, [2]))[0])
        play(writer, [2])
    assert rewards(buffer) == [1, 2]


@pytest.mark.parametrize("how", ["save", "save in the background", "pickle"])
def test_a_step_whose_add_has_returned_is_in_a_checkpoint(how, tmp_path, monkeypatch):
    monkeypatch.setattr("replay.buffer.writers.Drain._run", lambda self: None)  # It is late.
    with make() as buffer:
        play(buffer.writer(), [1, 2, 3])
        assert len(buffer) == 0
        if how == "pickle":
            other = copy.deepcopy(buffer)
        else:
            buffer.save(tmp_path, 0, wait=how == "save")
            (other := make()).load(tmp_path, 0)
    assert rewards(other) == [1, 2, 3]


def test_the_steps_of_4096_streams_are_stored_in_a_few_calls(monkeypatch):
    count = 4096
    with ReplayBuffer(0, 0, 8 * count, num_streams=count) as buffer:
        calls = mock.Mock(wraps=buffer.engine.add_many)
        monkeypatch.setattr(buffer.engine, "add_many", calls)
        clocks = np.arange(count) * 10
        with buffer.writer(range(count), queue_size=4 * count) as writer, buffer.engine.lock:
            for now in range(3):
                writer.add_batch(clocks + now, clocks, clocks + now, clocks + now + 1, False, False)
        assert rewards(buffer) == (clocks[:, None] + np.arange(3)).ravel().tolist()
        assert calls.call_count <= 2


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_queue_has_its_space_also_where_python_lacks_memfd_create(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with make() as buffer, buffer.writer(queue_size=4096) as writer:
        links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
        file = next(link for link in links if str(tmp_path) in os.readlink(link)).stat()
        assert file.st_blocks * 512 >= file.st_size > 4096 * 2 * frame(0).nbytes
        assert list(tmp_path.iterdir()) == []
        play(writer, [1])
    assert rewards(buffer) == [1]


def test_checkpoints_and_copies_are_whole_while_an_actor_adds(tmp_path):
    def play_on(writer):
        with pytest.raises(RuntimeError, match="closed"):
            play(writer, range(1, 10**7))

    with make(storage="compressed") as buffer:
        actor = started(play_on, buffer.writer())
        wait_until(lambda: len(buffer) > 100)
        buffer.save(tmp_path, 0)
        (loaded := make()).load(tmp_path, 0)
        for other in loaded, copy.deepcopy(buffer):
            assert set(np.diff(rewards(other))) == {1}
        buffer.load(tmp_path, 0)
        wait_until(lambda: buffer.sample()["reward"].min() > max(rewards(loaded)))
    actor.join(PATIENCE)
    assert actor.exitcode == 0


@pytest.mark.parametrize("staged", [False, True])
def test_an_epoch_leaves_out_steps_that_go_between_choosing_and_reading(staged):
    buffer = make(5)
    with buffer.writer() as writer:
        play(writer, [1, 2, 3, 4])
    epoch = (StagingArea(buffer) if staged else buffer).epoch()
    with writer:
        play(writer, [5, 6])
    (batch,) = epoch
    assert sorted(batch["reward"]) == [3, 4]


def test_a_failure_to_store_reaches_the_log_and_the_actor(monkeypatch, caplog):
    def fail(*args):
        raise MemoryError

    buffer = make()
    monkeypatch.setattr(buffer.engine, "add_many", fail)
    with pytest.raises(RuntimeError, match=r"could not store.*MemoryError"), buffer.writer() as to:
        play(to, [1])
    assert "could not store" in caplog.text


@pytest.mark.parametrize(
    "call",
    [lambda to: play(to, [3]), lambda to: to.extend(*steps([3, 4])), lambda to: to.end_episode()],
    ids=["add", "extend", "end_episode"],
)
def test_an_interrupted_call_adds_all_or_nothing(call):
    def build():
        buffer = make(stack_size=2)
        play(writer := buffer.writer(), [1, 2])
        return buffer, writer

    def observe(pair):
        play(pair[1], [3])
        pair[0].close()
        return pair[0].get(pair[0].valid_keys())["state"][:, 0].tolist()

    assert_all_or_nothing(build, lambda pair: call(pair[1]), observe, every=2)


def mapped_queues():
    """The system frees a "deleted" file with its last user, so not even SIGKILL can leave one."""
    name = "/memfd:replay-queue" if hasattr(os, "memfd_create") else f"{tempfile.gettempdir()}/#"
    mappings = Path("/proc/self/maps").read_text().splitlines()
    return sum(name in line and line.endswith("(deleted)") for line in mappings)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_replaced_writers_and_a_dropped_buffer_leave_no_thread_file_or_memory():
    def held():
        gc.collect()
        threads = [each.name for each in threading.enumerate()].count("replay-writers")
        return threads, mapped_queues(), psutil.Process().num_fds()

    wait_until(lambda: held()[:2] == (0, 0))
    before = held()
    buffer = make()
    for number in range(5):
        play(buffer.writer(), [number])
    wait_until(lambda: held()[:2] == (1, 1))
    del buffer
    wait_until(lambda: held() == before)


LEARNER = """
import multiprocessing, os, signal, sys, time
from replay import ReplayBuffer

def act(writer):
    try:
        while True:
            writer.add(0, 0, 0, 0, False, False)
    except RuntimeError as error:
        os.write(1, f"{error}\\n".encode())

buffer = ReplayBuffer(0, 0, 100, num_streams=2)
for writer in [buffer.writer(stream, timeout=None) for stream in range(2)]:
    multiprocessing.get_context("fork").Process(target=act, args=(writer,)).start()
while not len(buffer):
    time.sleep(0.01)
"""


@pytest.mark.parametrize("end", ["os.kill(os.getpid(), signal.SIGKILL)", "raise KeyError"])
def test_actors_notice_that_the_learner_has_gone(end):
    # The output ends only once the actors, which share it, have ended too.
    command = [sys.executable, "-c", LEARNER + end]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert result.stdout.count("The learner has gone") == 2, result.stderr
