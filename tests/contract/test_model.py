"""Every mix of options gives what the list-based model gives."""

import pickle
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replay import StagingArea
from replay.restore import restore_buffer
from tests.contract.games import STORAGES, Rows, Transitions, games
from tests.helpers import assert_same, stored_as

each_kind = pytest.mark.parametrize("kind", [Transitions, Rows])


@each_kind
@pytest.mark.parametrize("examples", [60, pytest.param(250, marks=pytest.mark.slow)])
def test_a_buffer_holds_what_the_model_holds_also_once_restored(kind, examples):
    @settings(max_examples=examples)
    @given(st.data())
    def check(data):
        play_and_compare(kind, data)

    check()


def play_and_compare(kind, data):
    game, moves = data.draw(games(kind))
    storages = data.draw(st.tuples(STORAGES, STORAGES))
    with tempfile.TemporaryDirectory() as directory:

        def loaded(buffer):
            buffer.save(directory, 0)
            (new := game.build(storages[1], directory, seed=1)).load(directory, 0, strict=True)
            return new

        def restored(buffer):
            buffer.save(directory, 0)
            return restore_buffer(directory, 0, **stored_as(storages[1], directory))

        ways = [loaded, restored, lambda buffer: pickle.loads(pickle.dumps(buffer))]
        ways = data.draw(st.permutations(ways))[:2]
        game.buffers = [game.build(storages[0], directory)]
        for name, bits in moves:
            if name != "mark":
                game.move(name, bits)
                continue
            game.check(game.buffers[0])
            if ways:
                game.buffers = [ways.pop()(game.buffers[0])]
        game.check(game.buffers[0])


READS = [
    lambda source: source.sample(),
    lambda source: source.sample_sequences(3, 4),
    lambda source: source.sample(2, newest=6, gamma=0.25, count=2),
    lambda source: source.sample_trajectories(3, 4),
    lambda source: source.sample_transition_batch(),
]


@each_kind
@settings(max_examples=60)
@given(data=st.data(), storage=STORAGES, depth=st.integers(1, 3), stop=st.integers(5, 40))
@pytest.mark.slow
def test_stopping_and_resuming_with_staging_equals_never_stopping(kind, data, storage, depth, stop):
    game, moves = data.draw(games(kind))
    reads = READS if kind is Rows else READS[:-1]
    with tempfile.TemporaryDirectory() as directory:
        game.buffers = [game.build(each, directory) for each in ("memory", storage, "memory")]
        unbroken, resumed = (StagingArea(buffer, depth) for buffer in game.buffers[:2])
        for number, (name, bits) in enumerate(moves):
            game.move(name, bits)
            if number == stop % len(moves):
                game.buffers[1].save(directory, 7)
                resumed.close()
                game.buffers[1] = game.build(storage, directory, seed=1)
                resumed = StagingArea(game.buffers[1], depth)
                game.buffers[1].load(directory, 7)
            if bits % 2:
                continue
            read = reads[bits // 2 % len(reads)]
            try:
                batch = read(unbroken)
            except (RuntimeError, ValueError):  # That is right only where it fails unstaged too.
                for source in resumed, game.buffers[2]:
                    with pytest.raises((RuntimeError, ValueError), match=r"Cannot sample|Max samp"):
                        read(source)
                continue
            assert_same(batch, read(resumed))
            if game.options.alpha is not None and isinstance(batch, dict):
                for buffer in game.buffers:
                    buffer.update_priorities(batch["keys"], batch["tag"] / 7)
        unbroken.close()
        resumed.close()


@each_kind
@settings(max_examples=40)
@given(data=st.data(), size=st.sampled_from([8, 9, 16, 50]), storage=STORAGES)
@pytest.mark.filterwarnings("ignore:.*are dropped")
def test_another_capacity_keeps_the_newest_rows_and_their_keys(kind, data, size, storage):
    game, moves = data.draw(games(kind))
    with tempfile.TemporaryDirectory() as directory:
        game.buffers = [saved := game.build("memory", None)]
        for move in moves:
            game.move(*move)
        saved.save(directory, 0)
        game.options.capacity = size * game.options.streams
        game.buffers = [loaded := game.build(storage, directory)]
        loaded.load(directory, 0)
        keys = np.arange(game.options.streams * 2000)
        keys = keys[loaded.engine.ring.slots_of(keys)[0] >= 0]
        rings = saved.engine.ring, loaded.engine.ring
        assert_same(*(ring.columns["tag"].rows[ring.slots_of(keys)[0]] for ring in rings))

        model = game.model
        if size > model.size:
            model.streams = [rows[-model.size :] for rows in model.streams]
        model.size = size
        game.check(loaded, reading=False)
        for move in moves[:10]:
            game.move(*move)
        game.check(loaded, reading=False)
