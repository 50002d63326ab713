"""The benchmark's whole models, after `optimize`."""

import runpy
from pathlib import Path

import pytest

import sase_fast

MODELS = runpy.run_path(str(Path(__file__).parents[2] / "bench/models.py"))["MODELS"]


@pytest.mark.parametrize("make", MODELS.values(), ids=lambda make: make.__name__)
def test_training_agrees_with_eager(cuda, make, monkeypatch):
    monkeypatch.setattr("sase_fast._profiler.comparison.ROUNDS", 1)
    model = make().to(cuda)
    found = sase_fast.compare(model, *(t.to(cuda) for t in model.example(1)), train=True)
    assert found.agrees, found
