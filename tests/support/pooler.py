"""A pooler as its users would write it, and a twin of ours with the same weights."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

from sase_fast import StructuredSelfAttention


class HandWritten(nn.Module):
    def __init__(self, d=32, da=16, r=4, gated=True):
        super().__init__()
        self.ws1, self.ws2 = nn.Linear(d, da), nn.Linear(da, r)
        self.gate = nn.Linear(d, da) if gated else None

    def forward(self, h, mask=None, *, return_attention=False, return_penalty=False):
        t = self.ws1(h).tanh()
        if self.gate is not None:
            t = t * self.gate(h).sigmoid()
        s = self.ws2(t).transpose(-1, -2)
        if mask is not None:
            s = s.masked_fill(~mask.unsqueeze(-2), -torch.inf)
        a = s.softmax(-1)
        out = [a @ h, a] if return_attention else [a @ h]
        if return_penalty:
            identity = torch.eye(self.ws2.out_features, dtype=a.dtype)
            out.append((a @ a.transpose(-1, -2) - identity).square().sum((-1, -2)))
        return tuple(out) if len(out) > 1 else out[0]


class Classifier(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.pool, self.head = pool, nn.Linear(pool.ws1.in_features * pool.ws2.out_features, 3)

    def forward(self, h, mask):
        return self.head(self.pool(h, mask).flatten(1))


def poolers(*sizes, backend="auto", **options):
    """Ours, and the hand-written one."""
    theirs = HandWritten(*sizes, **options)
    layers = copy.deepcopy((theirs.ws1, theirs.ws2, theirs.gate))
    return StructuredSelfAttention.from_linears(*layers, backend=backend), theirs


def classifiers():
    ours, theirs = map(Classifier, poolers())
    ours.head.load_state_dict(theirs.head.state_dict())
    return ours, theirs


def batch(size=3, n=7, d=32):
    """The padding holds zeros, as a layer that is called sees it."""
    mask = torch.arange(n) < torch.linspace(n, 2, size)[:, None]
    return torch.randn(size, n, d) * mask[:, :, None], mask


def step(model, h, *args, **options):
    """The outputs, and the gradients of h and of every weight that trains."""
    h = h.detach().requires_grad_()
    out = model(h, *args, **options)
    out = out if isinstance(out, tuple) else (out,)
    leaves = {"h": h} | {name: p for name, p in model.named_parameters() if p.requires_grad}
    grads = torch.autograd.grad(sum(t.sin().sum() for t in out), list(leaves.values()))
    return out, dict(zip(leaves, grads, strict=True))


def assert_same_step(ours, theirs, h, *args, **options):
    assert_close(step(ours, h, *args, **options), step(theirs, h, *args, **options))
