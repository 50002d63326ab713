"""What `make gpu-model` estimates. The launches that it counts are real."""

import gpu_model
import pytest
import torch
from sase_fast.kernels import tiles

from sase_fast._profiler.workloads import WORKLOADS


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("train", [False, True])
def test_no_workload_launches_more_kernels_than_eager(dtype, train):
    card = gpu_model.CARDS["sm_90"]
    for w in WORKLOADS.values():
        p = gpu_model.problem(w, dtype, train)
        ours = gpu_model.estimate(card, p, gpu_model.chosen_route(card, p))
        assert 0 < ours.launches <= gpu_model.estimate(card, p, "eager").launches, w.name


@pytest.mark.parametrize("family", gpu_model.CARDS)
def test_the_shipped_thresholds_are_the_models(family):
    assert gpu_model.thresholds(gpu_model.CARDS[family]) == tiles.THRESHOLDS[family]
