"""Mini-batches, against worked values and against a model that follows lists."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replay.offline import Episode, Transition, TransitionMiniBatch, batch
from tests.offline.samples import FIELDS, everything, example, numbered


def by_hand(episode):
    """Copies of an episode's transitions that no store holds."""
    names = "observation", "action", "reward", "next_observation", "next_action", "next_reward"
    copies = []
    for t in episode:
        values = (getattr(t, name) for name in names)
        copies.append(Transition(t.observation_shape, t.action_size, *values, t.terminal))
        if len(copies) > 1:
            copies[-2].next_transition, copies[-1].prev_transition = copies[-1], copies[-2]
    return copies


def modelled(episode, t, n_frames, n_steps, gamma, padding):
    def stack(row):
        frames = episode.observations
        if frames.ndim != 4:
            return frames[row]
        before = frames[0] * (padding == "repeat")
        rows = range(row - n_frames + 1, row + 1)
        return np.concatenate([frames[i] if i >= 0 else before for i in rows])

    k = min(n_steps, len(episode) - t)
    total = sum(gamma**j * episode.rewards[t + 1 + j] for j in range(k))
    terminal = episode.terminal and t + k == len(episode)
    first = stack(t), episode.actions[t], [episode.rewards[t]]
    return *first, stack(t + k), episode.actions[t + k], [total], [terminal], [k]


def test_the_worked_example_of_two_steps():
    found = TransitionMiniBatch(example().transitions, n_steps=2, gamma=0.5)
    assert {name: getattr(found, name).reshape(3).tolist() for name in FIELDS} == {
        "observations": [1, 2, 3],
        "actions": [0, 1, 0],
        "rewards": [10, 20, 30],
        "next_observations": [3, 4, 4],
        "next_actions": [0, 1, 1],
        "next_rewards": [35, 50, 40],
        "terminals": [0, 1, 1],
        "n_steps": [2, 2, 1],
    }
    for name in "rewards", "next_rewards", "terminals", "n_steps":
        assert (getattr(found, name).shape, getattr(found, name).dtype) == ((3, 1), np.float32)
    assert (found.actions.shape, found.actions.dtype, found.masks) == ((3,), np.int32, None)


@pytest.mark.parametrize(("padding", "pad"), [("repeat", 1), ("zero", 0)])
def test_frames_are_joined_oldest_first(padding, pad):
    found = everything(numbered((4,), (True,), (1, 2, 2)), n_frames=3, padding=padding)
    assert (found.observations.shape, found.observations.dtype) == ((3, 3, 2, 2), np.uint8)
    assert found.observations[:, :, 0, 0].tolist() == [[pad, pad, 1], [pad, 1, 2], [1, 2, 3]]
    assert found.next_observations[:, :, 0, 0].tolist() == [[pad, 1, 2], [1, 2, 3], [2, 3, 4]]


def test_vectors_are_stacked_only_on_request():
    assert TransitionMiniBatch(example(), 2).observations.shape == (3, 1)
    stacked = TransitionMiniBatch(example(), 2, stack_vectors=True).observations
    assert stacked.tolist() == [[[1], [1]], [[1], [2]], [[2], [3]]]


@settings(max_examples=120)
@given(
    episodes=st.lists(st.tuples(st.integers(1, 6), st.booleans()), max_size=3),
    shape=st.sampled_from([(2,), (2, 3), (1, 2, 2), (3, 1, 2)]),
    continuous=st.booleans(),
    view=st.tuples(st.integers(1, 7), st.integers(1, 7), st.sampled_from([0, 0.5, 1])),
    padding=st.sampled_from(["repeat", "zero"]),
    loose=st.sampled_from([0, 0.5, 1]),
    random=st.randoms(use_true_random=False),
)
def test_batches_match_the_model(episodes, shape, continuous, view, padding, loose, random):
    episodes.insert(random.randint(0, len(episodes)), (random.randint(2, 4), random.random() < 0.5))
    pairs = []
    for episode in numbered(*zip(*episodes, strict=True), shape, continuous):
        transitions = by_hand(episode) if random.random() < loose else episode.transitions
        pairs += [
            (each, modelled(episode, t, *view, padding)) for t, each in enumerate(transitions)
        ]
    random.shuffle(pairs)
    found = TransitionMiniBatch([each for each, _ in pairs], *view, padding=padding)
    for place, name in enumerate(FIELDS):
        expected = np.array([row[place] for _, row in pairs])
        assert getattr(found, name).shape == expected.shape
        np.testing.assert_array_equal(getattr(found, name), expected, name)


def test_transitions_built_by_hand_may_have_unrelated_observations():
    first = Transition((1,), 2, [1], 0, 0, [7], 1, 10, False)
    first.next_transition = Transition((1,), 2, [2], 0, 0, [9], 0, 100, True, None, first)
    assert TransitionMiniBatch([first]).next_observations.tolist() == [[7]]
    found = TransitionMiniBatch([first, first.next_transition], n_steps=5, gamma=0.5)
    assert found.observations.tolist() == [[1], [2]]
    assert found.next_observations.tolist() == [[9], [9]]
    assert found.next_rewards.tolist() == [[60], [100]]


def test_a_batch_follows_what_was_assigned_and_other_episodes_stay_views(monkeypatch):
    dataset = numbered()
    dataset[0][1].next_reward = 100.0
    dataset[0][1].next_transition = None
    found = everything(dataset, n_steps=3, gamma=1)
    assert found.next_rewards[:4, 0].tolist() == [102, 100, 4, 13]
    monkeypatch.delattr(batch, "lay_out")
    assert TransitionMiniBatch(dataset[1]).next_rewards.tolist() == [[6], [7]]


def test_arrays_that_are_not_contiguous_give_the_right_values():
    wide = np.arange(24, dtype=np.float32).reshape(4, 6)
    episode = Episode((3,), 2, wide[:, ::2], wide[::-1, :2], wide[:, 5])
    found = TransitionMiniBatch(episode)
    np.testing.assert_array_equal(found.next_observations, wide[1:, ::2])
    np.testing.assert_array_equal(found.actions, wide[:0:-1, :2])
    np.testing.assert_array_equal(found.next_rewards, wide[1:, 5:])


def test_a_batch_that_is_held_never_changes():
    episode = example()
    held = TransitionMiniBatch(episode[:1]).observations
    for _ in range(40):
        TransitionMiniBatch(episode[2:])
    assert held.tolist() == [[1]]


def test_a_batch_is_a_list_of_the_very_objects_and_keeps_additional_data():
    chosen = example()[::-1]
    found = TransitionMiniBatch(chosen)
    assert list(found) == chosen and found[0] is chosen[0] and len(found) == found.size() == 3
    found.add_additional_data("weights", weights := np.ones(3))
    assert found.get_additional_data("weights") is weights
    for value in 0.25, [1, 2], None:
        found.add_additional_data("note", value)
        assert found.get_additional_data("note") is value
    with pytest.raises(KeyError, match="weights"):
        found.get_additional_data("short")


@pytest.mark.parametrize(
    "options", [{"n_frames": 0}, {"n_steps": 1.5}, {"gamma": 2}, {"padding": "edge"}], ids=str
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        TransitionMiniBatch(example(), **options)


def test_what_cannot_be_a_batch_is_refused():
    with pytest.raises(ValueError, match="at least one"):
        TransitionMiniBatch([])
    with pytest.raises(TypeError, match="got Episode"):
        TransitionMiniBatch([example()])
    with pytest.raises(ValueError, match="differ in shape"):
        TransitionMiniBatch([example()[0], numbered()[0][0]])
    looped = by_hand(example(terminal=False))
    looped[-1].next_transition = looped[0]
    with pytest.raises(ValueError, match="loop"):
        TransitionMiniBatch(looped, n_steps=5)
