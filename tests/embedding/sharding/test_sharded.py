import pytest

from dpkernels.embedding import ShardingPlan, TableBatchedEmbedding
from dpkernels.kernels.store import bundle
from tests.embedding.models import host_weights
from tests.support import assert_equal, run_ranks


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_real_ranks(device, tmp_path, ranks):
    if ranks != 2 and device.tuning != device.kind and bundle.recording() is None:
        pytest.skip("two ranks cover the borrowed tuning")
    run_ranks(ranks, "tests.embedding.sharding.ranks", tmp_path / "checkpoint")


def test_a_rank_killed_while_saving_leaves_the_last_checkpoint(tmp_path):
    assert (
        run_ranks(2, "tests.embedding.sharding.ranks", tmp_path, "killed", check=False).returncode
        != 0
    )
    assert_equal(
        host_weights(TableBatchedEmbedding.load(tmp_path)),
        host_weights(TableBatchedEmbedding([(10, 8)])),
    )


def test_the_plan_splits_only_what_it_must():
    assert sorted(ShardingPlan.balanced([(100, 8)] * 4, 2).placement) == [0, 0, 1, 1]
    plan = ShardingPlan.balanced([(10, 8), (10_000, 8), (10, 8)], 2)
    assert plan.placement == (0, "row", 1)
    assert "table 1: 10,000 x 8, row-wise" in str(plan)
    assert ShardingPlan.balanced([(100, 8)] * 2, 2, lookups=[50, 1]).placement == ("row", "row")
    with pytest.raises(ValueError, match="a rank from 0 to 1"):
        ShardingPlan([(10, 8)], 2, [2])
