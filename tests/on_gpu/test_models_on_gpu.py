"""The benchmark's whole models, after `optimize`."""

import runpy
from pathlib import Path

import pytest

import sase_fast

MODELS = runpy.run_path(str(Path(__file__).parents[2] / "bench/models.py"))["MODELS"]


@pytest.mark.parametrize("make", MODELS.values(), ids=lambda make: make.__name__)
def test_training_agrees_with_eager(cuda, make, monkeypatch):
    monkeypatch.setattr("sase_fast._profiler.comparison.ROUNDS", 1)
    monkeypatch.setattr("sase_fast._optimize.plan.MIN_GPU_WORK", 1)
    model = make().to(cuda)
    found = sase_fast.compare(model, *(t.to(cuda) for t in model.example(1)), train=True)
    assert found.agrees, found
    assert found.share > 0 or make.__name__ == "TransformerPooler"  # whose pooling is under 2%


def test_a_pooling_that_repays_its_capture_only_on_a_cpu_is_left_alone(cuda):
    model = sase_fast.optimize(MODELS["Gated bag"]().to(cuda))
    with pytest.warns(RuntimeWarning, match="too small to repay"):
        model(*(t.to(cuda) for t in model.example(1)))
