"""In inference mode `enable_grad` changes nothing, as for torch's own layers."""

import pytest
import torch

import sase_fast
from sase_fast._core import copies
from sase_fast._ops.linear import call

LAYERS = {
    "pooling": (lambda: sase_fast.StructuredSelfAttention(6, 5, 3), {}),
    "with A": (lambda: sase_fast.StructuredSelfAttention(6, 5, 3), {"return_attention": True}),
    "LSTM": (lambda: sase_fast.LSTM(6, 5, batch_first=True), {}),
    "FusedLinear": (lambda: sase_fast.FusedLinear(6, 5, activation="tanh"), {}),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_enable_grad_records_nothing(name, autocast, monkeypatch):
    monkeypatch.setattr(call, "MIN_WORK", (0, 0))
    monkeypatch.setattr(copies, "_LARGE_BYTES", 1)
    make, flags = LAYERS[name]
    layer, x = make(), torch.randn(2, 7, 6, requires_grad=True)

    def run():
        with torch.autocast("cpu", enabled=autocast):
            result = layer(x, **flags)
        return result if torch.is_tensor(result) else result[0]

    assert run().requires_grad  # whose plan must not serve the next calls
    with torch.inference_mode():
        expected = run()
        with torch.enable_grad():
            found = run()
    assert torch.equal(found, expected)
    assert not found.requires_grad
