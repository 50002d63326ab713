import pytest
import torch

from sase_fast._ops.linear import call
from sase_fast._ops.linear import kernel as linear
from sase_fast._ops.pool import kernel as pool
from sase_fast._ops.recurrent import kernel as recurrent
from sase_fast._optimize import capture, plan


@pytest.fixture(autouse=True)
def ran(monkeypatch):
    """Which kernels ran forward: "recurrent", "linear", "pooling" and "scorer". Any size does."""
    names = []

    def record(module, name_of):
        forward = module.forward

        def recorded(prepared, x, *args, **options):
            names.append(name_of(x))
            return forward(prepared, x, *args, **options)

        monkeypatch.setattr(module, "forward", recorded)

    record(recurrent, lambda x: "recurrent")
    record(linear, lambda x: "linear")
    record(pool, lambda x: "pooling" if any(x.pooled.stride()) else "scorer")
    monkeypatch.setattr(plan, "MIN_WORK", 1)
    monkeypatch.setattr(call, "MIN_WORK", (0, 0))
    torch.compiler.reset()
    capture.compiled.cache_clear()
    return names
