from types import SimpleNamespace

import pytest
import torch

from sase_fast._core.records import by_name
from sase_fast._ops.pool import kernel


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The inputs and options of each forward call of the kernel."""
    seen, forward = [], kernel.forward

    def recorded(prepared, x, *rest, **options):
        seen.append(SimpleNamespace(**by_name(x, prepared.options)))
        return forward(prepared, x, *rest, **options)

    monkeypatch.setattr(kernel, "forward", recorded)
    torch.compiler.reset()
    return seen
