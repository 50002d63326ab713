"""Backward uses the tensors that forward did, whatever has been done to them since."""

import pytest
import torch
from torch.testing import assert_close

import sase_fast
from sase_fast._core import torch_private
from sase_fast._ops.linear import call


def pooling(**options):
    return sase_fast.StructuredSelfAttention(6, 5, 3, bias=True, gated=True, **options)


LAYERS = {
    "pooling": (pooling, {}),
    "pooling that recomputes": (lambda: pooling(recompute=True), {}),
    "pooling that returns A": (pooling, {"return_attention": True}),
    "LSTM": (lambda: sase_fast.LSTM(6, 5, bidirectional=True), {}),
    "GRU": (lambda: sase_fast.GRU(6, 5, bidirectional=True), {}),
    "FusedLinear": (lambda: sase_fast.FusedLinear(6, 5, activation="tanh"), {}),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "how", ["directly", "frozen", "through the op", "to differentiate again", "compiled"]
)
def test_data_assigned_before_backward(name, how, monkeypatch):
    monkeypatch.setattr(call, "MIN_WORK", (0, 0))
    if how == "through the op":
        monkeypatch.setattr(torch_private, "needs_dispatcher", lambda **_: True)
    make, flags = LAYERS[name]
    layer, x = make().requires_grad_(how != "frozen"), torch.randn(2, 7, 6, requires_grad=True)
    free = [x, *(p for p in layer.parameters() if p.requires_grad)]
    torch.compiler.reset()
    # Under AOTAutograd, torch's own linear layer reads the new weights. Its GRU does not.
    backend = "aot_eager" if isinstance(layer, torch.nn.RNNBase) else "eager"
    run = torch.compile(layer, backend=backend) if how == "compiled" else layer

    def gradients(replace):
        result = run(x, **flags)
        loss = (result if torch.is_tensor(result) else result[0]).square().sum()
        for p in layer.parameters() if replace else ():
            p.data = torch.randn_like(p)
        return torch.autograd.grad(loss, free, create_graph=how == "to differentiate again")

    assert_close(gradients(replace=False), gradients(replace=True))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("change", ["x", "weights", "x from inference mode"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_saves_copies_as_torchs_layers_do(name, change, dtype, monkeypatch):
    monkeypatch.setattr(call, "MIN_WORK", (0, 0))
    make, flags = LAYERS[name]
    layer, given = make(), torch.randn(2, 7, 6, requires_grad=change != "x from inference mode")
    free = [t for t in (given, *layer.parameters()) if t.requires_grad]

    def gradients(changes):
        with torch.inference_mode(changes and not given.requires_grad):
            x = given.clone()
        with torch.autocast("cpu", dtype):
            result = layer(x, **flags)
        loss = (result if torch.is_tensor(result) else result[0]).square().sum()
        with torch.no_grad():
            for t in {"x": [x], "weights": layer.parameters()}.get(change, ()) if changes else ():
                t.zero_()
        return torch.autograd.grad(loss, free)

    assert_close(gradients(changes=False), gradients(changes=True), rtol=0, atol=0)
