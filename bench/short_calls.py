"""What a call costs apart from its arithmetic: tiny tensors, through the function and the module.

Usage: short_calls.py [OUT.json]
"""

import itertools
import json
import sys
from pathlib import Path

import torch
from torch.nn.functional import linear

from sase_fast import StructuredSelfAttention, attention_pool
from sase_fast._core.plan_cache import PlanCache
from sase_fast._profiler import timing
from sase_fast._profiler.measure import machine

CPU = torch.device("cpu")
BATCH, N, D, DA, R = 2, 8, 16, 16, 2
IDENTITY = torch.eye(R)
BOTH = {"return_attention": True, "return_penalty": True}
CASES = {
    "M": {},
    "M, with a mask": {"mask": torch.arange(N) < torch.tensor([[N], [3]])},
    "M, with lengths": {"lengths": torch.tensor([N, 3])},
    "M and A": {"return_attention": True},
    "M and P": {"return_penalty": True},
    "M, A and P": BOTH,
}


def by_hand(ws1, ws2, h, mask=None, lengths=None, return_attention=False, return_penalty=False):
    s = ws2(ws1(h).tanh()).mT
    if lengths is not None:
        mask = torch.arange(h.shape[1]) < lengths[:, None]
    if mask is not None:
        s = s.masked_fill(~mask[:, None], -torch.inf)
    a = s.softmax(-1)
    if not return_penalty:
        return (a @ h, a) if return_attention else a @ h
    p = (a @ a.mT - IDENTITY).square().sum((1, 2))
    return (a @ h, a, p) if return_attention else (a @ h, p)


class ByHand(torch.nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.ws1, self.ws2 = pool.ws1, pool.ws2

    def forward(self, h, **options):
        return by_hand(self.ws1, self.ws2, h, **options)


def step(call, pool, inputs, train):
    if not train:
        return lambda: call(next(inputs))
    outputs = call(next(inputs))
    grad_outputs = [
        torch.ones_like(t) for t in (outputs if isinstance(outputs, tuple) else [outputs])
    ]
    weights = list(pool.parameters())

    def both_ways():
        h = next(inputs)
        return torch.autograd.grad(call(h), [h, *weights], grad_outputs)

    return both_ways


def shares_of_eager(options, train, afresh):
    """Our time divided by eager's, for the function and for the module."""
    pool = StructuredSelfAttention(D, DA, R).requires_grad_(train)
    w1, w2 = pool.ws1.weight, pool.ws2.weight
    eager = ByHand(pool)
    ws1, ws2 = (lambda t: linear(t, w1)), (lambda t: linear(t, w2))
    calls = {
        "function": lambda h: attention_pool(h, w1, w2, **options),
        "eager function": lambda h: by_hand(ws1, ws2, h, **options),
        "module": lambda h: pool(h, **options),
        "eager module": lambda h: eager(h, **options),
    }
    # Views with more strides than there is room for plans stand for as many sizes.
    count = 2 * PlanCache.MOST if afresh else 1
    rooms = (torch.randn(BATCH, N * D + i) for i in range(count))
    tokens = [room[:, : N * D].view(BATCH, N, D).requires_grad_(train) for room in rooms]
    timer = timing.InterleavedTimer(CPU)
    for name, call in calls.items():
        timer.add(name, step(call, pool, itertools.cycle(tokens), train))
    for name in [*calls] * 21:
        timer.sample(name)
    return [f"{timer.ratio(name, f'eager {name}'):.2f}" for name in ("function", "module")]


def main(out=None):
    timing.BURST, rows = 0.02, {}
    cases = {name: (options, False) for name, options in CASES.items()}
    cases["M, at a size that is new every time"] = {}, True
    for name, (options, afresh) in cases.items():
        forward, training = (shares_of_eager(options, train, afresh) for train in (False, True))
        rows[name] = forward + training
        print(f"{name:36}", *rows[name], flush=True)
    if out:
        result = {"format": 1, "machine": machine(CPU), "rows": rows}
        Path(out).write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
