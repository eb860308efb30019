import pytest
import tensorflow as tf

from replay.graph.wrapper import Wrapper
from tests.graph.helpers import numbered, staged_or_not
from tests.helpers import assert_same, run_python


@staged_or_not
def test_a_dataset_is_endless_and_gives_the_memorys_batches_in_order(use_staging):
    twin = numbered()
    with Wrapper(numbered(), use_staging) as wrapper:
        dataset = wrapper.as_dataset()
        assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
        assert_same(list(dataset.take(3))[2], [twin.sample() for _ in range(3)][2])


@pytest.mark.parametrize(
    "start",
    [
        "next(iterator := iter(wrapper.as_dataset().prefetch(9999)))",
        "next(iterator := iter((epoch := tf.function(wrapper.epoch))(1).repeat().prefetch(9999)))",
        "tf.compat.v1.disable_eager_execution(); session = tf.compat.v1.Session();"
        "iterator = tf.compat.v1.data.make_one_shot_iterator(wrapper.as_dataset().prefetch(9999));"
        "session.run(iterator.get_next())",
    ],
    ids=["eager", "epoch", "session"],
)
@pytest.mark.slow  # It imports TensorFlow anew.
def test_python_exits_while_an_iterator_is_reading_ahead(start):
    code = f"""
        import tensorflow as tf, replay
        from tests.graph.helpers import numbered
        wrapper = replay.WrappedReplayBuffer(wrapped_memory=numbered(), use_staging=True)
        {start}
        print("the end")
    """
    assert run_python(code, timeout=120) == "the end\n"
