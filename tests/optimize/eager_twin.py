"""An optimised model against its eager twin."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

from sase_fast import optimize

BOTH = ["linear", "pooling"]


def results(model, *inputs, call=lambda model, *inputs: model(*inputs)):
    torch.manual_seed(1)
    inputs = [t.clone().requires_grad_(torch.is_grad_enabled()) for t in inputs]
    output = call(model, *(t.clone() for t in inputs))
    if not output.requires_grad:
        return output
    model.zero_grad()
    output.sin().sum().backward()
    return output, inputs[0].grad, [p.grad for p in model.parameters()]


def twins(model):
    return copy.deepcopy(model), optimize(model)


def agree(eager, model, ran, kernels, calls=2, n=7, **options):
    """On the call that traces and on the next ones, of which the last runs these kernels."""
    for _ in range(calls):
        inputs = (torch.randn(4, n, 6).to(next(eager.parameters())),)
        expected = results(eager, *inputs, **options)
        ran.clear()
        assert_close(results(model, *inputs, **options), expected, rtol=1e-4, atol=1e-5)
    assert ran == kernels


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class First(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]
