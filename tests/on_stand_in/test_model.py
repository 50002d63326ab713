"""What `make gpu-model` estimates. The launches that it counts are real."""

import gpu_model
import pytest
from sase_fast.kernels import tiles


def test_no_workload_is_estimated_slower_than_eager_or_launches_more():
    for row in gpu_model.rows(gpu_model.CARDS["sm_90"]):
        ours, eager = row.estimates[row.chosen], row.estimates["eager"]
        assert 0 < ours.seconds <= eager.seconds, row
        assert 0 < ours.launches <= eager.launches, row


@pytest.mark.parametrize("family", gpu_model.CARDS)
def test_the_shipped_thresholds_are_the_models(family):
    assert gpu_model.thresholds(gpu_model.CARDS[family]) == tiles.THRESHOLDS[family]
