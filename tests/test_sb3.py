"""`replay.sb3` gives the batches of Stable-Baselines3's own buffers, in its own loop."""

import copy
import pickle
import re
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import replay
from replay.util import nest
from tests.helpers import DATA, ROOT

sb3 = pytest.importorskip("stable_baselines3")
import torch  # noqa: E402
from stable_baselines3.common import buffers, callbacks, env_util, vec_env  # noqa: E402

pytestmark = pytest.mark.slow

VECTOR = spaces.Box(-1, 1, (3,))
SCREEN = spaces.Box(0, 255, (8, 8, 1), np.uint8)
COLOUR = spaces.Box(0, 255, (14, 14, 3), np.uint8)
PLANES = spaces.Box(0, 255, (3, 14, 14), np.uint8)
MATRIX = spaces.Box(-1, 1, (2, 3), np.float64)
BOTH = spaces.Dict(image=SCREEN, speed=VECTOR)
COUNTS = spaces.Dict(
    one=spaces.Discrete(5), some=spaces.MultiDiscrete([3, 4]), bits=spaces.MultiBinary(3)
)
MISLEADING = (  # Their stacks' shapes suggest another axis than the right one.
    spaces.Box(0, 255, (7, 7, 3), np.uint8),
    spaces.Box(0, 255, (8, 8, 3), np.uint8),
    spaces.Box(-1, 1, (4, 6)),
    spaces.Dict(image=SCREEN, grid=spaces.Box(-1, 1, (4, 6)), speed=VECTOR),
)
BUTTONS = spaces.Discrete(3)
AT_LIMIT = {"TimeLimit.truncated": True}
TORQUES = spaces.Box(-2, 2, (2,), np.float64)


class Noise(gymnasium.Env):
    """Random observations and rewards, in episodes that end in either way, or in both."""

    def __init__(self, observation_space, action_space, limit):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = copy.deepcopy(action_space)
        self._limit = limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self._steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self._steps += 1
        ends = self.np_random.random() < 0.1, self._steps == self._limit
        return self.observation_space.sample(), self.np_random.normal(), *ends, {}


def noise(observations=VECTOR, actions=BUTTONS, n_envs=2, limit=7):
    return vec_env.DummyVecEnv([lambda: Noise(observations, actions, limit)] * n_envs)


def model_for(env, ours=None, algorithm=None, **options):
    """With our buffer if `ours` gives its settings. Unless told to, it plays without learning."""
    algorithm = algorithm or (sb3.DQN if isinstance(env.action_space, spaces.Discrete) else sb3.SAC)
    options = {"buffer_size": 60, "learning_starts": 10**6, "train_freq": 1, "seed": 0} | options
    if ours is not None:
        options |= {"replay_buffer_class": replay.sb3.ReplayBuffer, "replay_buffer_kwargs": ours}
    network = {"net_arch": [4]}
    policy = "MlpPolicy"
    if isinstance(env.observation_space, spaces.Dict):
        policy = "MultiInputPolicy"
        network["normalize_images"] = False
        network["features_extractor_class"] = Flatten
    return algorithm(policy, env, policy_kwargs=network, device="cpu", **options)


class Flatten(sb3.common.torch_layers.BaseFeaturesExtractor):
    """For images that are too small for the usual convolutions."""

    def __init__(self, space):
        super().__init__(space, spaces.flatdim(space))

    def forward(self, observations):
        return torch.cat([part.flatten(1) for part in observations.values()], 1)


def table(batch, gamma=0.9):
    """A batch's distinct transitions as sorted rows, with the discount as the target uses it."""
    discounts = (1 - batch.dones) * (gamma if batch.discounts is None else batch.discounts)
    columns = []
    for part in (batch.observations, batch.actions, batch.next_observations):
        columns += [part[key] for key in sorted(part)] if isinstance(part, dict) else [part]
    rows = torch.cat([c.flatten(1).float() for c in (*columns, batch.dones, discounts)], 1).numpy()
    rows = np.column_stack([rows, batch.rewards.numpy()])
    rows = np.stack(list({row.tobytes(): row for row in rows}.values()))
    return rows[np.lexsort(rows[:, ::-1].T)]


def assert_same_transitions(ours, theirs, env=None, draws=500):
    batches = []
    for buffer in ours, theirs:
        np.random.seed(0)
        batches.append(buffer.sample(draws, env))
    assert type(batches[0]) is type(batches[1])
    tolerance = 0 if ours.n_steps == 1 else 1e-5  # Sums are rounded in another order.
    if batches[0].discounts is not None:  # Ours are zero at a terminal, where none is used.
        batches = [
            batch._replace(discounts=batch.discounts * (1 - batch.dones)) for batch in batches
        ]
    torch.testing.assert_close(*batches, rtol=0, atol=tolerance)
    assert all(tensor.is_contiguous() for tensor in nest.flatten(batches[0]))
    assert (ours.pos, ours.full, ours.size()) == (theirs.pos, theirs.full, theirs.size())


def played(make_env, steps, ours, **options):
    """Our buffer and theirs, after the same steps."""
    mine = model_for(make_env(), ours, **options).learn(steps)
    return mine.replay_buffer, model_for(make_env(), **options).learn(steps).replay_buffer


@pytest.mark.parametrize("steps", [24, 60, 204])
@pytest.mark.parametrize(
    ("observations", "actions", "n_envs"),
    [
        (VECTOR, BUTTONS, 1),
        (MATRIX, TORQUES, 3),
        (spaces.Discrete(1000), BUTTONS, 2),
        (COUNTS, TORQUES, 2),
        (BOTH, BUTTONS, 4),
    ],
)
def test_both_buffers_hold_the_same_transitions(observations, actions, n_envs, steps):
    assert_same_transitions(*played(lambda: noise(observations, actions, n_envs), steps, {}))


@pytest.mark.parametrize(
    "observations", [VECTOR, MATRIX, SCREEN, COLOUR, PLANES, BOTH, *MISLEADING]
)
def test_stacks_come_back_exactly_and_the_steps_show_their_axis(observations):
    def make_env():
        return vec_env.VecFrameStack(noise(observations), 4)

    assert_same_transitions(*played(make_env, 200, {"stack_size": 4}))


@pytest.mark.parametrize("observations", [VECTOR, COLOUR, spaces.Box(0, 255, (6, 2), np.uint8)])
def test_gymnasiums_stacks_come_back_exactly(observations):
    def make_env():
        return gymnasium.wrappers.FrameStackObservation(Noise(observations, BUTTONS, 7), 3)

    assert_same_transitions(*played(make_env, 100, {"stack_size": 3}))


def test_only_some_parts_may_be_named_as_stacks():
    def make_env():
        return vec_env.VecFrameStack(noise(spaces.Dict(image=SCREEN, grid=MATRIX)), 2)

    assert_same_transitions(*played(make_env, 100, {"stack_size": {"image": 2}}))


def test_the_axis_is_found_however_late_the_steps_show_it():
    space = spaces.Box(0, 99, (4, 4))
    ours = replay.sb3.ReplayBuffer(24, space, BUTTONS, n_envs=2, stack_size=2, n_steps=3, gamma=0.5)
    theirs = buffers.NStepReplayBuffer(24, space, BUTTONS, n_envs=2, n_steps=3, gamma=0.5)
    random = np.random.default_rng(0)
    now = np.zeros((2, 4, 4))
    for step in range(26):
        frames = random.integers(99, size=(2, 4, 2)) * (step >= 20)  # Zeros slide along any axis.
        after = np.concatenate([now[..., 2:], frames], axis=-1)
        done = np.array([step % 5 == 4, step % 4 == 3])
        infos = [{}, AT_LIMIT if done[1] else {}]
        for buffer in ours, theirs:
            buffer.add(now, after, np.ones(2), np.array([step, -step]), done, infos)
        now = after
        if step >= 2:
            assert_same_transitions(ours, theirs, draws=100)


def test_finding_another_axis_leaves_no_files_of_the_first(tmp_path):
    options = {"stack_size": 2, "storage": "disk", "storage_dir": tmp_path}
    buffer = replay.sb3.ReplayBuffer(24, spaces.Box(0, 99, (2, 2)), BUTTONS, **options)
    first, before = buffer._history, set(tmp_path.iterdir())
    buffer.add(np.array([[[1, 2], [3, 4]]]), np.array([[[2, 5], [4, 6]]]), [0], [0], [0], [{}])
    assert buffer._history is not first and before.isdisjoint(tmp_path.iterdir())


def test_breakout_with_lost_lives_and_time_limits():
    gymnasium.register_envs(pytest.importorskip("ale_py"))

    def make_env():
        options = {"env_kwargs": {"max_episode_steps": 200}, "wrapper_kwargs": {"noop_max": 0}}
        return vec_env.VecFrameStack(
            env_util.make_atari_env("BreakoutNoFrameskip-v4", 2, seed=0, **options), 4
        )

    ours, theirs = played(make_env, 260, {"stack_size": 4}, buffer_size=160)
    assert 0 < theirs.timeouts.sum() < theirs.dones.sum()
    assert_same_transitions(ours, theirs)
    assert ours.nbytes < theirs.observations.nbytes / 4


@pytest.mark.parametrize("size", [2, 10, 60])
@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_buffer_size_counts_transitions_however_short_episodes_become(size, storage, tmp_path):
    settings = {"stack_size": 4, "storage": storage}
    if storage == "disk":
        settings["storage_dir"] = tmp_path
    models = [
        model_for(vec_env.VecFrameStack(noise(limit=50), 4), ours, buffer_size=size)
        for ours in (settings, None)
    ]
    for limit in (50, 3, 1, 50):
        for model in models:
            model.env.venv.set_attr("_limit", limit, indices=[1])
            model.set_random_seed(limit)
            model.learn(90)
        assert_same_transitions(*(model.replay_buffer for model in models))


@pytest.mark.parametrize("size", [1, 3, 12])
def test_exactly_the_newest_transitions_are_drawn_after_every_step(size):
    random = np.random.default_rng(0)
    buffer = replay.sb3.ReplayBuffer(size, spaces.Box(0, 999, (4,)), BUTTONS, stack_size=4)
    for step in range(120):
        stack = step + np.arange(4)
        buffer.add(stack, stack + 1, 0, step, random.random() < step / 100, [{}])
        np.random.seed(0)
        assert buffer.sample(200).rewards.unique().tolist() == list(range(step + 1))[-size:]


def test_draws_follow_the_seed_that_the_model_was_last_given():
    model = model_for(noise(), {}).learn(60)
    batches = []
    for seed in (1, 2, 1):
        model.set_random_seed(seed)
        batches.append(model.replay_buffer.sample(20).rewards.tolist())
    assert batches[0] == batches[2] != batches[1]


@pytest.mark.parametrize("normalized", [False, True])
def test_n_step_returns_are_theirs_also_where_rewards_are_clipped(normalized):
    def make_env():
        env = vec_env.VecFrameStack(noise(), 2)
        return vec_env.VecNormalize(env, clip_obs=1, clip_reward=0.3) if normalized else env

    settings = {"n_steps": 3, "gamma": 0.9}
    ours = model_for(make_env(), {"stack_size": 2, **settings}).learn(200)
    theirs = model_for(make_env(), **settings).learn(200)
    env = ours.get_vec_normalize_env()
    assert_same_transitions(ours.replay_buffer, theirs.replay_buffer, env)


@pytest.mark.parametrize("observations", [VECTOR, spaces.Dict(speed=VECTOR, place=VECTOR)])
def test_vec_normalize_is_applied_to_samples(observations):
    def make_env():
        return vec_env.VecNormalize(vec_env.VecFrameStack(noise(observations), 3))

    ours = model_for(make_env(), {"stack_size": 3}).learn(200)
    theirs = model_for(make_env()).learn(200)
    assert_same_transitions(ours.replay_buffer, theirs.replay_buffer, ours.get_vec_normalize_env())


def test_time_limits_can_count_as_terminals():
    settings = {"handle_timeout_termination": False}
    ours = model_for(noise(), settings).learn(100).replay_buffer
    theirs = model_for(noise(), replay_buffer_kwargs=settings).learn(100).replay_buffer
    assert_same_transitions(ours, theirs)


def test_learning_anew_ends_the_open_episodes_as_a_time_limit_would():
    ours = model_for(noise(), {}, optimize_memory_usage=True).learn(20)
    with pytest.warns(UserWarning, match="last trajectory in the replay buffer will be truncated"):
        ours.learn(20)
    theirs = model_for(noise()).learn(20).learn(20)
    assert_same_transitions(ours.replay_buffer, theirs.replay_buffer)


def test_no_window_runs_on_across_a_reset():
    buffer = replay.sb3.ReplayBuffer(10, spaces.Discrete(99), BUTTONS, n_steps=3, gamma=0.5)
    for now in (0, 1, 50):  # Values for a single environment need no axis for it.
        buffer.add(now, now + 1, 0, 1.0, False, [{}])
    expected = [[0, 0, 2, 0, 0.25, 1.5], [1, 0, 2, 0, 0.5, 1], [50, 0, 51, 0, 0.5, 1]]
    assert table(buffer.sample(100)).tolist() == expected


@pytest.mark.parametrize("stack_size", [1, 2])
def test_steps_may_come_in_no_order(stack_size):
    settings = {"n_steps": 3, "gamma": 0.5, "stack_size": stack_size}
    buffer = replay.sb3.ReplayBuffer(20, spaces.Box(0, 999, (2,)), BUTTONS, **settings)
    for n in range(0, 500, 10):
        buffer.add([n, n + 1], [n + 1, n + 2], 0, 1.0, False, [{}])
    expected = [[n, n + 1, 0, n + 1, n + 2, 0, 0.5, 1] for n in range(300, 500, 10)]
    assert table(buffer.sample(500)).tolist() == expected


@pytest.mark.parametrize("info", [{}, AT_LIMIT])
def test_a_last_observation_that_does_not_slide_comes_back_as_it_was_added(info):
    buffer = replay.sb3.ReplayBuffer(10, spaces.Box(0, 9, (4,)), BUTTONS, stack_size=4)
    buffer.add([1, 2, 3, 4], [9, 9, 9, 9], 0, 0, True, [info])
    for each in buffer, pickle.loads(pickle.dumps(buffer)):
        assert each.sample(1).next_observations.tolist() == [[9, 9, 9, 9]]


def test_observations_that_do_not_slide_are_forgotten_with_their_steps():
    buffer = replay.sb3.ReplayBuffer(10, spaces.Box(0, 999, (4,)), BUTTONS, stack_size=4)
    sizes = []
    for step in range(400):
        buffer.add([1, 2, 3, 4], [step] * 4, 0, step, True, [{}])
        sizes.append(buffer.nbytes)
    batch = buffer.sample(100)
    assert torch.equal(batch.next_observations, batch.rewards.expand(-1, 4))
    assert max(sizes[300:]) < 1.1 * max(sizes[:100])


def test_an_environment_that_moves_on_without_the_model_costs_no_step():
    def buffer_of(settings):
        env = vec_env.VecFrameStack(noise(n_envs=1, limit=50), 4)
        evaluation = callbacks.EvalCallback(env, None, None, 1, 6, verbose=0, warn=False)
        model = model_for(env, settings).learn(20, evaluation)
        model.learn(10, lambda names, _: names["self"].num_timesteps < 3)
        return model.learn(5, reset_num_timesteps=False).replay_buffer

    assert_same_transitions(buffer_of({"stack_size": 4}), buffer_of(None))


def test_stacks_that_keep_failing_to_slide_are_refused():
    buffer = replay.sb3.ReplayBuffer(10, VECTOR, BUTTONS, stack_size=3)
    stale = [1, 2, 3], [7, 8, 9], 0, 0, False, [{}]
    with pytest.raises(ValueError, match="do not slide"):
        buffer.add(*stale)
    buffer.add([1, 2, 3], [2, 3, 4], 0, 0, False, [{}])
    buffer.extend(*zip(stale, stale, strict=True))
    with pytest.raises(ValueError, match="do not slide"):
        buffer.add(*stale)
    assert buffer.size() == 3


def test_cleanrls_loop_passes_gymnasiums_dict_of_infos():
    def make_env():
        return gymnasium.wrappers.FrameStackObservation(Noise(VECTOR, BUTTONS, 7), 4)

    envs = gymnasium.vector.SyncVectorEnv([make_env] * 3, autoreset_mode="SameStep")
    settings = 90, envs.single_observation_space, BUTTONS, "cpu", 3
    ours = replay.sb3.ReplayBuffer(*settings, stack_size=4)
    theirs = buffers.ReplayBuffer(*settings, handle_timeout_termination=False)
    now, _ = envs.reset(seed=0)
    for step in range(50):
        actions = np.full(3, step % 3)
        after, rewards, terminations, truncations, infos = envs.step(actions)
        real = after.copy()  # After a terminal it stays the reset's.
        for env in np.flatnonzero(truncations):
            real[env] = infos["final_obs"][env]
        for buffer in ours, theirs:
            buffer.add(now, real, actions, rewards, terminations, infos)
        now = after
    assert theirs.dones.any()
    assert_same_transitions(ours, theirs)


@pytest.mark.parametrize("slides", [True, False])
def test_many_environments_may_end_together(slides):
    count = 1024
    buffer = replay.sb3.ReplayBuffer(count, VECTOR, BUTTONS, n_envs=count, stack_size=3)
    now = np.arange(count)[:, None] + np.arange(3.0)
    after = now + (1 if slides else 9)
    buffer.add(now, after, np.zeros(count), np.zeros(count), np.ones(count), [AT_LIMIT] * count)
    batch = buffer.sample(count)
    assert (batch.next_observations - batch.observations).unique().tolist() == [1 if slides else 9]


def test_a_buffer_saved_in_mid_episode_goes_on_as_if_it_never_was(tmp_path):
    settings = {"stack_size": 4, "n_steps": 3, "gamma": 0.9}
    batches = []
    for is_saved in (False, True):
        model = model_for(vec_env.VecFrameStack(noise(BOTH), 4), settings).learn(70)
        if is_saved:
            model.save_replay_buffer(tmp_path / "buffer")
            model.replay_buffer.reset()
            model.load_replay_buffer(tmp_path / "buffer")
        batches.append(model.learn(30, reset_num_timesteps=False).replay_buffer.sample(500))
    np.testing.assert_array_equal(*map(table, batches))


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_version_loads_and_goes_on(version):
    settings = {"stack_size": 2, "n_steps": 2, "gamma": 0.9}
    loaded, fresh = (
        model_for(vec_env.VecFrameStack(noise(), 2), settings).learn(70) for _ in range(2)
    )
    loaded.load_replay_buffer(DATA / f"sb3_buffer_{version}.pkl")  # As `fresh` is now.
    for model in (loaded, fresh):
        model.learn(10, reset_num_timesteps=False)
    assert_same_transitions(loaded.replay_buffer, fresh.replay_buffer)


def test_a_loaded_model_has_an_empty_buffer_with_the_same_settings(tmp_path):
    model = model_for(noise(), {"n_steps": 2, "gamma": 0.5}).learn(20)
    model.save(tmp_path / "model")
    loaded = sb3.DQN.load(tmp_path / "model", noise(n_envs=3))
    assert loaded.replay_buffer.size() == 0
    discounts = loaded.learn(60).replay_buffer.sample(200).discounts
    assert set(discounts.flatten().tolist()) == {0, 0.25, 0.5}


def test_reset_forgets_everything():
    ours, theirs = (model_for(noise(), settings).learn(100) for settings in ({}, None))
    ours.replay_buffer.reset()
    theirs.replay_buffer.reset()
    with pytest.raises(RuntimeError, match="is empty"):
        ours.replay_buffer.sample(1)
    for model in (ours, theirs):
        model.learn(10, reset_num_timesteps=False)
    assert_same_transitions(ours.replay_buffer, theirs.replay_buffer)


def test_batches_go_to_the_device_that_was_last_assigned():
    buffer = model_for(noise(), {}).learn(4).replay_buffer
    buffer.device = torch.device("meta")
    assert {tensor.device.type for tensor in buffer.sample(2)[:5]} == {"meta"}


@pytest.mark.parametrize("name", ["DQN", "SAC", "TD3", "QRDQN", "TQC"])
def test_each_algorithm_trains_from_the_first_step_and_as_its_seed_says(name):
    algorithm = getattr(sb3, name, None) or getattr(pytest.importorskip("sb3_contrib"), name)

    def weights_after(steps):
        env = vec_env.VecFrameStack(noise(BOTH, BUTTONS if "DQN" in name else TORQUES), 2)
        settings = {"stack_size": 2, "n_steps": 3, "gamma": 0.99}
        model = model_for(env, settings, algorithm, learning_starts=0, batch_size=8).learn(steps)
        return torch.nn.utils.parameters_to_vector(model.policy.parameters())

    trained = weights_after(12)
    assert trained.isfinite().all()
    assert torch.equal(trained, weights_after(12))
    assert not torch.equal(trained, weights_after(0))


def test_a_model_learns_the_very_weights_that_it_does_with_their_buffer():
    def weights(settings):
        env = vec_env.VecFrameStack(noise(actions=TORQUES), 2)
        model = model_for(env, settings, learning_starts=10, batch_size=8).learn(80)
        return torch.nn.utils.parameters_to_vector(model.policy.parameters())

    assert torch.equal(weights({"stack_size": 2}), weights(None))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_steps": 3}, "needs the model's gamma too"),
        ({"gamma": 2}, "gamma"),
        ({"stack_size": 0}, "stack_size"),
        ({"stack_size": 5}, "must be 5 frames"),
        ({"stack_size": 2}, "do not slide"),
        ({"stack_size": 4, "stack_axis": 1}, "stack_axis must be at most 0"),
        ({"stack_axis": 0}, "stack_axis needs a stack_size"),
        ({"stack_size": {"image": 4}}, "stack_size names {'image'}"),
        ({"storage": "tape"}, "storage must be one of"),
        ({"n_sampled_goal": 4}, "n_sampled_goal"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused_by_the_first_step(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model_for(vec_env.VecFrameStack(noise(), 4), settings).learn(1)


def test_settings_that_would_be_lost_warn():
    stacks = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    with pytest.warns(UserWarning, match="look like stacks"):
        replay.sb3.ReplayBuffer(10, stacks, BUTTONS)
    with warnings.catch_warnings(action="error"):
        replay.sb3.ReplayBuffer(10, stacks, BUTTONS, stack_size=1)
    with pytest.warns(UserWarning, match="`n_steps=3` is ignored"):  # Stable-Baselines3's own.
        model_for(noise(), {}, n_steps=3)


def test_code_that_reaches_for_the_arrays_fails_at_once():
    buffer = model_for(noise(), {}).learn(10).replay_buffer
    assert isinstance(buffer, buffers.ReplayBuffer)
    with pytest.raises(AttributeError, match="keeps no such array"):
        buffer.rewards[0] = 1
    with pytest.raises(AttributeError, match="pos"):
        buffer.pos = 0
    with pytest.raises(ValueError, match="Only the newest"):
        buffer.dones[0] = True


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_images_are_compressed_unless_told_otherwise(dtype):
    images = spaces.Box(0, 255, (3, 84, 84), dtype)
    packed = replay.sb3.ReplayBuffer(1000, images, BUTTONS)
    plain = replay.sb3.ReplayBuffer(1000, images, BUTTONS, storage="memory")
    assert packed.nbytes < plain.nbytes / 20


def test_a_step_of_another_form_is_refused():
    buffer = replay.sb3.ReplayBuffer(10, PLANES, BUTTONS)
    two = np.zeros((2, *PLANES.shape))
    with pytest.raises(ValueError, match="made for 1 environments, but the step is of 2"):
        buffer.add(two, two, [0, 0], [0, 0], [False, False], [{}, {}])
    with pytest.raises(ValueError, match="observation"):
        buffer.add(COLOUR.sample()[None], COLOUR.sample()[None], [0], [0], [False], [{}])
    assert buffer.size() == 0


class Walk(gymnasium.Env):
    """Each goal that it achieves is new. It may terminate, and its reward can need `info`."""

    action_space = TORQUES
    observation_space = spaces.Dict(
        dict.fromkeys(("observation", "achieved_goal", "desired_goal"), spaces.Box(-9, 9, (1,)))
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        self._goal = self.np_random.random(1, np.float32)
        return self._observation(), {}

    def step(self, action):
        self._steps += 1
        after = self._observation()
        info = {"cost": self._steps}
        reward = self.compute_reward(after["achieved_goal"][None], self._goal, [info]).item()
        return after, reward, self.np_random.random() < 0.2, self._steps == 4, info

    def compute_reward(self, achieved, desired, infos):
        return (achieved - desired)[:, 0] - np.float32([info.get("cost", 0) for info in infos])

    def _observation(self):
        seen, achieved = self.np_random.random((2, 1), np.float32)
        return {"observation": seen, "achieved_goal": achieved, "desired_goal": self._goal}


def her_models(make_env=None, ours=None, settings=None, **options):
    """With our class and with theirs."""
    make_env = make_env or (lambda: vec_env.DummyVecEnv([Walk] * 2))
    return [
        model_for(make_env(), replay_buffer_class=kind, replay_buffer_kwargs=given, **options)
        for kind, given in (
            (replay.sb3.HerReplayBuffer, (settings or {}) | (ours or {})),
            (sb3.HerReplayBuffer, settings),
        )
    ]


def her_batches(models, draws=20_000):
    np.random.seed(0)
    return [model.replay_buffer.sample(draws, model.get_vec_normalize_env()) for model in models]


def learned(models, steps, **options):
    for model in models:
        model.set_random_seed(0)
        model.learn(steps, **options)
    return models


@pytest.mark.parametrize("copy_info_dict", [False, True])
@pytest.mark.parametrize("strategy", ["future", "FINAL", sb3.her.GoalSelectionStrategy.EPISODE])
def test_her_gives_the_transitions_that_theirs_does_and_as_often(strategy, copy_info_dict):
    settings = {"goal_selection_strategy": strategy, "copy_info_dict": copy_info_dict}
    ours, theirs = her_batches(learned(her_models(settings=settings | {"n_sampled_goal": 3}), 38))
    np.testing.assert_array_equal(table(ours), table(theirs))
    counts = [batch.rewards.unique(return_counts=True)[1] for batch in (ours, theirs)]
    assert ((counts[0] - counts[1]).abs() < 5 * (counts[0] + counts[1]).sqrt()).all()
    assert nest.map_structure(lambda t: t.dtype, ours) == nest.map_structure(
        lambda t: t.dtype, theirs
    )


def test_her_takes_stacks_and_vec_normalize():
    def make_env():
        return vec_env.VecNormalize(vec_env.VecFrameStack(vec_env.DummyVecEnv([Walk] * 3), 2))

    ours, theirs = her_batches(learned(her_models(make_env, {"stack_size": 2}), 45))
    np.testing.assert_array_equal(table(ours), table(theirs))


def test_a_full_her_buffer_also_keeps_the_rest_of_each_oldest_episode():
    models = learned(her_models(settings={"copy_info_dict": True}), 302)
    ours, theirs = ({row.tobytes() for row in table(batch)} for batch in her_batches(models))
    assert theirs <= ours
    seen = her_batches(models)[0].observations["observation"].unique()
    assert np.isin(seen, models[1].replay_buffer.observations["observation"]).all()


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("truncate", [False, True])
def test_her_is_saved_and_loaded_as_theirs_is(truncate, tmp_path):
    models = learned(her_models(settings={"copy_info_dict": True}), 22)
    assert (models[1].replay_buffer._current_ep_start != 11).any()  # An episode is open.
    for model in models:
        model.save_replay_buffer(tmp_path / "buffer")
        model.load_replay_buffer(tmp_path / "buffer", truncate)
    learned(models, 20, reset_num_timesteps=False)
    np.testing.assert_array_equal(*map(table, her_batches(models)))
    with pytest.raises(RuntimeError, match="needs set_env"):
        pickle.loads(pickle.dumps(models[0].replay_buffer)).sample(50)


def test_a_model_with_her_trains_saves_and_loads(tmp_path):
    model = her_models(learning_starts=10, batch_size=8)[0].learn(20)
    model.save(tmp_path / "model")
    loaded = sb3.SAC.load(tmp_path / "model", Walk())
    assert isinstance(loaded.learn(20).replay_buffer, replay.sb3.HerReplayBuffer)
    loaded.replay_buffer.reset()
    with pytest.raises(RuntimeError, match="before the end of the first episode"):
        loaded.replay_buffer.sample(1)


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        (BOTH, {}, "achieved_goal and a desired_goal"),
        (Walk.observation_space, {"goal_selection_strategy": "futur"}, "Did you mean 'future'"),
        (Walk.observation_space, {"n_sampled_goal": -1}, "n_sampled_goal"),
        (Walk.observation_space, {"n_steps": 3, "gamma": 0.9}, "no n-step returns"),
    ],
)
def test_her_refuses_what_it_cannot_honour(space, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        replay.sb3.HerReplayBuffer(10, space, BUTTONS, None, **settings)


def test_the_docs_entries_for_the_zoo_name_our_buffer_where_nothing_is_imported():
    page = (ROOT / "docs" / "frameworks.md").read_text(encoding="utf-8")
    entries = re.findall(r'^(replay_buffer_\w+): "(.*)"$', page, re.MULTILINE)
    options = {name: eval(code, {}) for name, code in entries}  # As the Zoo does.
    model = model_for(vec_env.VecFrameStack(noise(), 4), **options).learn(10)
    assert type(model.replay_buffer) is replay.sb3.ReplayBuffer
