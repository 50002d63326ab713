from types import SimpleNamespace

import pytest
import torch

from sase_fast._op import kernel
from sase_fast._op.library import by_name


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The inputs and options of each forward call of the kernel."""
    seen, forward = [], kernel.forward

    def recorded(ready, x, wanted):
        seen.append(SimpleNamespace(**by_name(x, ready.options)))
        return forward(ready, x, wanted)

    monkeypatch.setattr(kernel, "forward", recorded)
    torch.compiler.reset()
    return seen
