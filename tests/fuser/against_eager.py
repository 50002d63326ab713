"""A compiled model against the same one run eagerly."""

import torch
from torch import nn
from torch.testing import assert_close


def fused(model, **options):
    torch.compiler.reset()
    return torch.compile(model, backend="sase_fast_eager", **options)


def results(model, *args):
    outputs = model(*args)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    weights = model.parameters() if isinstance(model, nn.Module) else ()
    free = [t for t in (*args, *weights) if t.requires_grad]
    loss = sum((t.float().sin() * (i + 1)).sum() for i, t in enumerate(outputs))
    return *outputs, *torch.autograd.grad(loss, free, materialize_grads=True)


def agree(model, args, compiled=None, tolerance=2e-5):
    got = results(fused(model) if compiled is None else compiled, *args)
    assert_close(got, results(model, *args), rtol=tolerance, atol=tolerance)
