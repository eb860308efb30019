import gc
import pickle
import time

import gin
import numpy as np
import psutil
import pytest
import tensorflow as tf

from replay import (
    OutOfGraphPrioritizedReplayBuffer,
    OutOfGraphReplayBuffer,
    ReplayBuffer,
    ReplayElement,
    WrappedPrioritizedReplayBuffer,
    WrappedReplayBuffer,
)
from replay.graph import tensors
from replay.graph.wrapper import Wrapper
from replay.util import nest
from tests.helpers import DATA, assert_same, counter, play, run_python

staged_or_not = pytest.mark.parametrize("use_staging", [False, True])


def wrapper(cls=WrappedReplayBuffer, **options):
    return counter(cls, 2, **options)


def plain_twin():
    return play(counter(stack_size=2), range(30), 7)


def arrays(batch):
    return nest.map_leaves(np.asarray, batch)


class Fixed:
    """As little as batch_rl's fixed buffer offers."""

    def __init__(self):
        self._buffer, self.add_count = plain_twin(), 99

    def get_transition_elements(self):
        return self._buffer.get_transition_elements()

    def sample_transition_batch(self, batch_size=None, indices=None):
        # Not aligned, as a stranger's arrays need not be.
        batch = self._buffer.sample_transition_batch(batch_size, indices)
        return [np.concatenate([array[:1], array])[1:] for array in batch]

    def add(self, *args):
        pass

    save = load = add


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"update_horizon": 32}, r"Update horizon \(32\) should be significantly smaller than "
                                 r"replay capacity \(32\)\."),
        ({"update_horizon": 0}, r"Update horizon must be positive\."),
        ({"gamma": -1}, r"Discount factor \(gamma\) must be in \[0, 1\]\."),
        ({"staging_depth": 0}, "staging_depth must be at least 1"),
    ],
)  # fmt: skip
def test_bad_settings_give_dopamines_texts(options, text):
    with pytest.raises(ValueError, match=text):
        wrapper(**options)


@staged_or_not
def test_each_session_run_draws_exactly_one_fresh_batch(use_staging):
    with tf.Graph().as_default() as graph, wrapper(use_staging=use_staging) as replay:
        assert (
            graph.get_operation_by_name("sample_replay/replay_sample_py_func").type == "EagerPyFunc"
        )
        assert [(name, t.shape, t.dtype) for name, t in replay.transition.items()] == list(
            map(tuple, replay.memory.get_transition_elements())
        )
        play(replay, range(30), 7)
        twin, session = plain_twin(), tf.compat.v1.Session()
        shortcuts = (
            *(replay.states, replay.actions, replay.rewards, replay.next_states),
            *(replay.next_actions, replay.next_rewards, replay.terminals, replay.indices),
        )
        for _ in range(3):
            assert_same(session.run(shortcuts), twin.sample_transition_batch())


def test_prefetching_reports_an_empty_buffer_then_works_and_serves_no_batch_twice():
    with tf.Graph().as_default(), wrapper(use_staging=True) as replay:
        session = tf.compat.v1.Session()
        with pytest.raises(
            tf.errors.UnknownError, match="Cannot sample a batch with fewer than stack"
        ):
            session.run(replay._prefetch_batch)
        play(replay, range(30), 7)
        twin = plain_twin()
        for _ in range(3):
            session.run(replay._prefetch_batch)
            session.run(replay._prefetch_batch)
            assert_same(session.run(replay.indices), twin.sample_transition_batch()[7])


@staged_or_not
@pytest.mark.parametrize("way", ["eager", "function", "session"])
def test_sample_gives_the_plain_buffers_batches(way, use_staging):
    twin = plain_twin()
    with tf.Graph().as_default() if way == "session" else tf.init_scope():
        replay = wrapper(use_staging=use_staging)
        sample = replay.sample if way == "eager" else tf.function(replay.sample)
        if way == "session":
            sample = tf.compat.v1.Session().make_callable(replay.sample())
        with play(replay, range(30), 7):
            for _ in range(3):
                assert_same(arrays(sample()), twin.sample())


def test_inside_a_function_shapes_are_static_and_the_shortcuts_share_a_batch():
    replay = play(wrapper(), range(30))

    @tf.function
    def step():
        assert replay.sample(5)["state"].shape == (5, 1, 2)
        assert replay.sample_sequences(2, 3)["mask"].shape == (2, 3)
        return replay.states[:, 0, 1], replay.rewards

    first, second = arrays(step()), arrays(step())
    assert first[0].tolist() == first[1].tolist() != second[1].tolist()


def test_in_eager_mode_transition_is_fresh_and_a_lone_shortcut_is_refused():
    replay, twin = play(wrapper(), range(30), 7), plain_twin()
    for _ in range(2):
        assert_same(arrays(tuple(replay.transition.values())), twin.sample_transition_batch())
    with pytest.raises(AttributeError, match=r"Use sample\(\) or transition"):
        _ = replay.states


@staged_or_not
def test_eager_tensors_share_the_batchs_memory_and_never_change(use_staging, monkeypatch):
    addresses, to_tensor = set(), tensors.to_tensor
    monkeypatch.setattr(
        tensors, "to_tensor", lambda a: addresses.add(a.ctypes.data) or to_tensor(a)
    )
    with play(wrapper(use_staging=use_staging), range(30)) as replay:
        held = replay.sample()["state"]
        before = held.numpy().copy()
        assert np.asarray(memoryview(held)).ctypes.data in addresses
        for _ in range(40):
            replay.sample()
        assert_same(held.numpy(), before)


@staged_or_not
def test_dict_observations_priorities_and_odd_dtypes_pass_through_a_dataset(use_staging):
    extras = [ReplayElement("ok", (), bool), ReplayElement("name", (), "S4")]
    extras += [ReplayElement("half", (), tf.bfloat16), ReplayElement("nothing", (0,), np.float32)]
    replay = WrappedPrioritizedReplayBuffer(
        *({"image": (3, 3), "speed": ()}, {"image": 2}, use_staging, 20, 4),
        observation_dtype={"image": tf.uint8, "speed": tf.float64},
        extra_storage_types=extras,
        action_shape=(2,),
        action_dtype=np.float32,
    )
    with replay:
        replay.add(
            {"image": np.ones((3, 3)), "speed": 2.5},
            (1, 2),
            0,
            True,
            True,
            b"ab",
            0.5,
            [],
            priority=3.0,
        )
        dataset = replay.as_dataset(length=2)
        assert dataset.element_spec["state"]["image"] == tf.TensorSpec((4, 2, 3, 3, 2), tf.uint8)
        assert dataset.element_spec["weights"].shape == (4,)
        batch = next(iter(replay.as_dataset()))
        values = [
            batch[name].numpy()[0] for name in ("ok", "name", "half", "sampling_probabilities")
        ]
        assert (values, batch["state"]["speed"][0]) == ([True, b"ab", 0.5, 3], 2.5)
        epoch = tf.function(replay.epoch, autograph=False)  # TensorFlow's callbacks die with it.
        (step,) = epoch()
        assert_same(step, replay.get(step["keys"]))


@staged_or_not
def test_a_foreign_memory_serves_tuples_and_dicts(use_staging, tmp_path):
    twin = plain_twin()
    with wrapper(wrapped_memory=Fixed(), use_staging=use_staging, gamma=0.5) as replay:
        for sample in (replay.sample, tf.function(replay.sample)):
            batch, expected = arrays(sample()), twin.sample_transition_batch()
            assert_same(batch["state"], expected[0])
            assert_same(batch["discount"], np.float32(0.5) * (1 - expected[6]))
            replay.add([1], 0, 0, False)
        replay.load(tmp_path, 0)
        assert replay.transition["state"].shape == (8, 1, 2)


def test_add_waits_for_a_worker_that_runs_a_subclasss_sampler():
    class Sleepy(OutOfGraphReplayBuffer):
        def sample(self, batch_size=None):
            tf.linalg.inv(tf.eye(200))
            return super().sample(batch_size) | {"seen": self.add_count}

    with wrapper(wrapped_memory=play(counter(Sleepy, 2), range(5)), use_staging=True) as replay:
        seen = [int(play(replay, [1]).sample()["seen"]) for _ in range(5)]
    assert seen == [7, 7, 8, 9, 10]


def test_a_subclass_may_skip_the_constructor():
    class Bare(WrappedPrioritizedReplayBuffer):
        def __init__(self, memory):
            self.batch_size, self.memory = 8, memory
            self.create_sampling_ops(True)

    with tf.Graph().as_default(), Bare(plain_twin()) as replay:
        assert_same(
            tf.compat.v1.Session().run(replay.indices), plain_twin().sample_transition_batch()[7]
        )


def test_priorities_are_set_and_read_in_a_session_and_in_a_function():
    with tf.Graph().as_default():
        replay = play(wrapper(WrappedPrioritizedReplayBuffer), [1, 2, 3], priority=1.0)
        session, slots = tf.compat.v1.Session(), tf.constant([1, 2])
        session.run(replay.tf_set_priority(slots, [5.0, 6.0]))
        assert session.run(replay.tf_get_priority(slots)).tolist() == [5, 6]

    eager = play(wrapper(WrappedPrioritizedReplayBuffer), [1, 2, 3], priority=1.0)

    @tf.function
    def learn():
        batch = eager.sample()
        eager.update_priorities(batch["keys"], batch["reward"] * 10)

    learn()
    assert eager.tf_get_priority(np.int32([1, 2])).numpy().tolist() == [10, 20]


@pytest.mark.slow  # It imports TensorFlow anew.
def test_the_worker_copies_batches_to_the_device_also_with_eager_execution_disabled():
    printed = run_python("""
        import tensorflow as tf, replay
        cpu = tf.config.list_physical_devices("CPU")[0]
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        tf.compat.v1.disable_v2_behavior()
        buffer = replay.WrappedReplayBuffer((1,), 1, True, 9, 2, device="/cpu:1")
        for _ in range(2):
            buffer.add([3], 0, 0, True)
        tf.compat.v1.get_default_graph().finalize()
        device = buffer._staging.sample()["state"].device
        print(device[-5:], tf.compat.v1.Session().run(buffer.states).sum())
    """)
    assert printed == "CPU:1 6\n"


def test_gin_reaches_each_wrapper_alone_and_builds_one_by_itself():
    gin.parse_config("""
        WrappedReplayBuffer.batch_size = 5
        WrappedReplayBuffer.num_streams = 2
        WrappedPrioritizedReplayBuffer.alpha = 0.5
        OutOfGraphReplayBuffer.keep_every = 3
    """)
    uniform, prioritized = WrappedReplayBuffer((1,), 1), WrappedPrioritizedReplayBuffer((1,), 1)
    assert (uniform.batch_size, uniform.num_streams, uniform.memory._keep_every) == (5, 2, 3)
    assert (prioritized.batch_size, prioritized.num_streams, prioritized.alpha) == (32, 1, 0.5)
    gin.parse_config("""
        WrappedReplayBuffer.observation_shape = (2,)
        WrappedReplayBuffer.stack_size = 3
        WrappedReplayBuffer.gamma = 0.5
        WrappedReplayBuffer.update_horizon = 2
    """)
    batch = play(WrappedReplayBuffer(), range(9), shape=(2,)).sample()
    assert (batch["state"].shape, set(batch["discount"].numpy())) == ((5, 2, 3), {0.25})


@pytest.mark.parametrize("cls", [WrappedReplayBuffer, WrappedPrioritizedReplayBuffer])
def test_a_background_save_holds_the_staged_batches(cls, tmp_path):
    options = {"priority": 1.0} if cls is WrappedPrioritizedReplayBuffer else {}
    with wrapper(cls, use_staging=True) as first, wrapper(cls, use_staging=True) as second:
        play(first, range(30), 7, **options).sample()
        future = first.save(tmp_path, 0, wait=False)
        expected = tuple(arrays(first.sample()) for _ in range(3))
        play(first, range(30, 90), 7, **options)
        future.result()
        second.load(tmp_path, 0)
        assert_same(tuple(arrays(second.sample()) for _ in range(3)), expected)


def test_a_memory_that_cannot_save_in_the_background_is_waited_for(tmp_path):
    with pytest.warns(UserWarning, match="Fixed.save returns no future"):
        assert wrapper(wrapped_memory=Fixed()).save(tmp_path, 0, wait=False).done()


def test_a_missing_checkpoint_is_both_kinds_of_not_found(tmp_path):
    with pytest.raises(tf.errors.NotFoundError, match=r"^Missing file: .*_ckpt\.3\.gz$") as caught:
        wrapper().load(tmp_path / "nowhere", "3")
    assert isinstance(caught.value, FileNotFoundError)
    assert caught.value.message == str(caught.value)


@pytest.mark.parametrize(("traced", "batches"), [(False, 100_000), (True, 10_000)])
@pytest.mark.slow
def test_memory_stays_flat(traced, batches):
    def resident_after(count):
        for _ in range(count):
            sample()
        gc.collect()
        return psutil.Process().memory_info().rss

    with play(wrapper(use_staging=True, shape=(99,)), range(50), shape=(99,)) as replay:
        sample = tf.function(replay.sample) if traced else replay.sample
        early = resident_after(1000)
        assert resident_after(batches) - early < 4e6


def plain_memory(**options):
    seen = {"image": np.zeros((2, 2), np.uint8), "pair": (0, 0.0)}
    return ReplayBuffer(seen, 0, 32, batch_size=4, stack_size={"image": 2}, seed=0, **options)


def walk(buffer):
    def seen(i):
        return {"image": np.full((2, 2), i), "pair": (i, -i)}

    for i in range(9):
        buffer.add(seen(i), i, i, next_observation=seen(i + 1), terminated=False, truncated=False)
    buffer.end_episode()
    return buffer


@pytest.mark.parametrize("use_staging", [False, True])
@pytest.mark.parametrize("cls", [WrappedReplayBuffer, WrappedPrioritizedReplayBuffer])
def test_a_plain_buffer_feeds_eager_code_functions_and_datasets(cls, use_staging, tmp_path):
    options = {"prioritized": cls is WrappedPrioritizedReplayBuffer}
    twin = walk(plain_memory(**options))
    with walk(cls(wrapped_memory=plain_memory(**options), use_staging=use_staging)) as wrapped:
        traced = tf.function(wrapped.sample)
        for sample in wrapped.sample, traced, lambda: wrapped.transition:
            assert_same(sample(), twin.sample())
        wrapped.save(tmp_path, 0)
        copied = pickle.loads(pickle.dumps(wrapped))
        expected = twin.sample()
        assert_same(traced(), expected)
        wrapped.load(tmp_path, 0)
        for source in wrapped, copied:
            assert_same(source.sample(), expected)
        dataset = wrapped.as_dataset(3, 2)
        assert dataset.element_spec["state"]["image"].shape == (3, 2, 2, 2, 2)
        assert next(iter(dataset))["state"]["pair"][1].dtype == tf.float64


def test_a_plain_buffer_feeds_a_session_which_updates_its_priorities():
    memory = walk(plain_memory(prioritized=True))
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        wrapped = WrappedPrioritizedReplayBuffer(wrapped_memory=memory)
        update = wrapped.update_priorities(wrapped.transition["keys"], tf.zeros(4))
        actions, rewards, _ = session.run([wrapped.actions, wrapped.rewards, update])
    assert actions.tolist() == rewards.tolist()
    assert set(memory.sample(200)["action"]) == set(range(9)) - set(actions)


def test_a_wrapper_says_what_it_lacks_for_a_plain_buffer():
    buffer = ReplayBuffer(0.0, 0, 10, prioritized=True)
    with tf.Graph().as_default(), WrappedReplayBuffer(wrapped_memory=buffer) as wrapper:
        assert hasattr(wrapper, "states") and not hasattr(wrapper, "indices")
        wrapper.beta = 0.9
        assert buffer.beta == 0.9
    with pytest.raises(TypeError, match="wrapped_memory must be"):
        WrappedReplayBuffer(wrapped_memory=ReplayBuffer)


def test_settings_that_a_wrapper_cannot_apply_are_named():
    with pytest.warns(UserWarning, match="gamma, storage: no effect"):
        WrappedReplayBuffer(wrapped_memory=plain_memory(), gamma=0.5, batch_size=4, storage="disk")
    with pytest.raises(ValueError, match="staging_depth is only for"):
        WrappedReplayBuffer((1,), 1, replay_capacity=9, staging_depth=2)
    with pytest.raises(AttributeError, match="gamma"):
        wrapper().gamma = 0.997
    with pytest.raises(TypeError, match="needs observation_shape and stack_size"):
        WrappedReplayBuffer()


@pytest.mark.parametrize("use_staging", [False, True])
def test_an_ops_batch_is_not_copied_to_the_device_and_back(use_staging, monkeypatch):
    monkeypatch.setattr(tensors, "other_than_cpu", lambda device: device)  # The CPU stands in.
    wrapped = Wrapper(walk(plain_memory()), use_staging, device="/cpu:0")
    devices, convert = set(), tensors.ToTensor.prepare
    monkeypatch.setattr(
        tensors.ToTensor,
        "prepare",
        lambda to, x: devices.add(to._device) or convert(to, x),
    )
    with pytest.warns(UserWarning, match="prefetch_to_device"):
        next(iter(wrapped.as_dataset()))
    tf.function(wrapped.sample)()
    assert "/cpu:0" not in devices
    wrapped.sample()
    assert "/cpu:0" in devices


@pytest.mark.parametrize("use_staging", [False, True])
@pytest.mark.parametrize(
    "read",
    [
        lambda source: source.sample(3, count=2, newest=5, replace=False),
        lambda source: source.sample_trajectories(2, 3, burn_in=1, stride=2),
        lambda source: source.get(source.valid_keys()),
        lambda source: source.get([[1, 2], [3, 4]]),
    ],
)
def test_every_reading_call_is_an_op_with_static_shapes(read, use_staging):
    twin = walk(plain_memory(prioritized=True))
    memory = walk(plain_memory(prioritized=True))
    with WrappedReplayBuffer(wrapped_memory=memory, use_staging=use_staging) as wrapped:
        traced = tf.function(lambda: read(wrapped), autograph=False).get_concrete_function()
        for call in traced, lambda: read(wrapped), traced:
            assert_same(call(), expected := read(twin))
    shapes = traced.structured_outputs["state"]["image"].shape, expected["state"]["image"].shape
    assert shapes[0][1:] == shapes[1][1:]
    assert [op.type for op in traced.graph.get_operations()].count("EagerPyFunc") <= 2


def test_a_graph_anneals_its_window_writes_back_and_runs_an_epoch():
    wrapped = WrappedReplayBuffer(wrapped_memory=walk(plain_memory()))
    gamma = tf.Variable(0.5)

    @tf.function
    def learn(horizon):
        batch = wrapped.sample(gamma=gamma, update_horizon=horizon, newest=1)
        wrapped.update(tf.cast(batch["keys"], tf.int32), reward=batch["discount"])
        return wrapped.epoch(4).reduce(0.0, lambda total, b: total + tf.reduce_sum(b["reward"]))

    assert learn(tf.constant(2)) == sum(range(8)) + 0.5
    gamma.assign(0.25)
    assert learn(tf.constant(3)) == sum(range(8)) + 0.25
    assert [len(batch["keys"]) for batch in wrapped.epoch(4)] == [4, 4, 1]


@staged_or_not
def test_an_epochs_dataset_leaves_out_steps_that_another_thread_overwrites(use_staging):
    def overwrite_two():
        keys = ReplayBuffer.valid_keys(memory)
        for i in 4, 5:
            memory.add(i, 0, i, i + 1, False, False)
        return keys

    memory = ReplayBuffer(0, 0, 5)
    memory.extend(range(4), [0] * 4, range(4), range(1, 5), False, False)
    memory.valid_keys = overwrite_two
    with WrappedReplayBuffer(wrapped_memory=memory, use_staging=use_staging) as wrapped:
        epoch = tf.function(wrapped.epoch, autograph=False)
        (batch,) = epoch()
    assert sorted(batch["reward"].numpy()) == [2, 3]


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float16, np.uint16, np.float64, np.complex64])
@pytest.mark.parametrize("width", [3, 40_000])
def test_an_op_gives_every_dtype_bit_for_bit_whether_packed_or_not(dtype, width):
    frame = (np.arange(width) % 251 - 2).astype(dtype)
    (memory := ReplayBuffer(frame, 0, 4, batch_size=5)).add(frame, 1, 2, frame, True, False)
    assert_same(tf.function(WrappedReplayBuffer(wrapped_memory=memory).sample)(), memory.sample())


def test_gin_builds_a_wrapper_of_a_mix():
    gin.bind_parameter("Mix.sources", [walk(plain_memory()), walk(plain_memory(prioritized=True))])
    gin.parse_config("""
        WrappedPrioritizedReplayBuffer.wrapped_memory = @replay.Mix()
        Mix.shares = [0.25, 0.75]
    """)
    wrapped = WrappedPrioritizedReplayBuffer(use_staging=True)
    assert (tf.function(wrapped.sample)()["keys"] % 2).numpy().tolist() == [0, 1, 1, 1]
    wrapped.close()


def test_a_released_wrappers_pickle_opens_with_its_rows_and_staged_batches():
    """The file holds three pickled wrappers, and the batch that each gave next."""
    data, batches = pickle.loads((DATA / "wrappers_1.pickle").read_bytes())
    staged, unstaged, plain = pickle.loads(data)
    assert_same(staged.sample(), batches[0])
    assert (unstaged.alpha, unstaged.batch_size) == (0.5, 4)
    assert_same(unstaged.get(batches[1]["keys"])["state"], batches[1]["state"])
    assert_same(tf.function(plain.sample)(), batches[2])


@staged_or_not
def test_a_wrapper_has_its_memorys_sink_and_draws_from_a_memory_that_is_assigned(use_staging):
    with Wrapper(ReplayBuffer(0, 0, 9, 2), use_staging) as wrapped:
        wrapped.sink.add(1, 0, 0, 2, True, False)
        assert wrapped.sample()["state"].numpy().tolist() == [1, 1]
        wrapped.memory = ReplayBuffer(0, 0, 9, 3)
        wrapped.sink.add(5, 0, 0, 6, True, False)
        assert wrapped.sample()["state"].numpy().tolist() == [5, 5, 5]


@staged_or_not
def test_every_change_reaches_the_memory(use_staging):
    def changed(buffer):
        buffer.extend([0, 1], [0, 0], [1, 2], [1, 2], False, False)
        buffer.add_batch([2], [0], [3], [3], True, False)
        buffer.update(np.array([1]), reward=np.array([9.0]))
        buffer.reseed(4)
        return arrays(buffer.sample())

    wrapped = changed(Wrapper(ReplayBuffer(0, 0, 9), use_staging))
    assert_same(wrapped, changed(ReplayBuffer(0, 0, 9)))
    assert set(wrapped["reward"]) == {1, 9, 3}


def test_a_graph_refuses_a_strangers_array_of_another_dtype_than_it_declared():
    class Wrong(Fixed):
        def sample_transition_batch(self, batch_size=None, indices=None):
            batch = super().sample_transition_batch(batch_size, indices)
            batch[2] = batch[2].astype(np.int32)  # As many bytes as the float32 rewards.
            return batch

    with pytest.raises(tf.errors.OpError, match="int32"):
        tf.function(Wrapper(Wrong()).sample)()


def test_a_strangers_own_sample_is_called():
    class Own(Fixed):
        def sample(self, batch_size=2, **options):
            return {"reward": np.full(batch_size, options["gamma"])}

    assert Wrapper(Own()).sample(gamma=0.5)["reward"].numpy().tolist() == [0.5, 0.5]


def test_setting_priorities_waits_for_a_users_sampler():
    class Slow(OutOfGraphPrioritizedReplayBuffer):
        is_drawing = False

        def sample_transition_batch(self, *arguments):
            self.is_drawing = True
            time.sleep(0.05)
            self.is_drawing = False
            return super().sample_transition_batch(*arguments)

        def set_priority(self, *arguments):
            seen.append(self.is_drawing)

    seen = []
    memory = play(counter(Slow), range(9), priority=1.0)
    with WrappedPrioritizedReplayBuffer(wrapped_memory=memory, use_staging=True) as replay:
        replay.sample()
        time.sleep(0.01)  # The worker is at the next batch by now.
        replay.tf_set_priority(np.int32([1]), [1.0])
    assert seen == [False]
