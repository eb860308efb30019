from tests.helpers import run_python


def test_batches_validity_and_checkpoints_agree_with_dopamine():
    compared = run_python("from tests.compat import differential; differential.main()")
    assert int(compared) > 5000
