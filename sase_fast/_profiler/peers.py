"""The fused pooling and its peers, each as a function of no arguments that does one whole step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, scaled_dot_product_attention

from .._core.activations import ACTIVATIONS
from .._ops.pool.function import attention_pool
from . import runtimes
from .timing import Step
from .workloads import Problem

OURS = "sase-fast"
ON_GPU = ("eager", "padded", "compile", "sdpa")
Weights = dict[str, Tensor]


def _hidden(h: Tensor, w: Weights, activation: str) -> Tensor:
    t = ACTIVATIONS[activation](linear(h, w["w1"], w.get("b1")))
    if "gate_weight" in w:
        t = t * linear(h, w["gate_weight"], w.get("gate_bias")).sigmoid()
    return t


def eager(h: Tensor, mask: Tensor | None, w: Weights, activation: str = "tanh") -> Tensor:
    s = linear(_hidden(h, w, activation), w["w2"], w.get("b2")).mT
    if mask is not None:
        s = s.masked_fill(~mask[:, None], -torch.inf)
    return s.softmax(-1) @ h


def _sdpa(h: Tensor, mask: Tensor | None, w: Weights, activation: str) -> Tensor:
    queries = w["w2"].expand(len(h), 1, -1, -1)  # b2 cancels in the softmax
    allowed = None if mask is None else mask[:, None, None]
    keys = _hidden(h, w, activation)[:, None]
    return scaled_dot_product_attention(queries, keys, h[:, None], allowed, scale=1.0)[:, 0]


def _step(p: Problem, forward: Callable[[], Tensor], leaves: list[Tensor] | None = None) -> Step:
    if not p.train:
        return forward  # nothing requires a gradient
    free = leaves or p.leaves

    def train() -> tuple[Tensor | None, ...]:
        m = forward()
        return m.detach(), *torch.autograd.grad(m, free, p.dm, allow_unused=True)

    return train


def fused(p: Problem, backend: str = "auto", **options: Any) -> Step:
    """`options` are attention_pool's."""
    options |= {
        "mask": p.mask,
        "backend": backend,
        "activation": p.workload.activation,
        **p.weights,
    }
    return _step(p, lambda: attention_pool(p.h, **options))


def _direct(function: Callable[..., Tensor], p: Problem) -> Step:
    return _step(p, lambda: function(p.h, p.mask, p.weights, p.workload.activation))


def _compiled(p: Problem) -> Step:
    torch.compiler.reset()  # past eight shapes Dynamo would quietly run eagerly
    return _direct(torch.compile(eager, dynamic=False, fullgraph=True), p)


def _loop(p: Problem) -> Step:
    rows: list[Any] = [slice(None)] * len(p.h)
    for i, real in enumerate([] if p.mask is None else p.mask):
        count = int(real.sum())
        rows[i] = slice(count) if real[:count].all() else real.nonzero()[:, 0]

    def forward() -> Tensor:
        # Iterating unbinds h, whose backward is one stack rather than a full tensor per sequence.
        pairs = zip(p.h, rows, strict=True)
        return torch.stack([eager(h[i], None, p.weights, p.workload.activation) for h, i in pairs])

    return _step(p, forward)


def _padded(p: Problem) -> Step:
    """Eager with da rounded up to a multiple of 16 beforehand, which suits tensor cores."""
    extra = -p.workload.da % 16
    widths = {"w2": (0, extra), "b2": (0, 0), "b1": (0, extra), "gate_bias": (0, extra)}
    weights = {
        name: pad(t.detach(), widths.get(name, (0, 0, 0, extra))).requires_grad_(p.train)
        for name, t in p.weights.items()
    }
    leaves = [*weights.values(), *p.leaves[len(weights) :]]
    return _step(p, lambda: eager(p.h, p.mask, weights, p.workload.activation), leaves)


def _as_model(p: Problem) -> tuple[torch.nn.Module, list[Tensor]]:
    weights = {name: t.float() for name, t in p.weights.items()}

    class Model(torch.nn.Module):
        def forward(self, h: Tensor, mask: Tensor | None = None) -> Tensor:
            return eager(h, mask, weights, p.workload.activation)

    return Model(), [p.h] if p.mask is None else [p.h, p.mask]


PEERS: dict[str, Callable[[Problem], Step]] = {
    "eager": lambda p: _direct(eager, p),
    "compile": _compiled,
    "loop": _loop,
    "sdpa": lambda p: _direct(_sdpa, p),
    "padded": _padded,
    "onnx": lambda p: runtimes.onnx(*_as_model(p)),
    "openvino": lambda p: runtimes.openvino(*_as_model(p)),
}


def applicable(p: Problem) -> list[str]:
    """The peers that someone with this problem might really use."""
    if p.h.is_cuda:
        return list(ON_GPU)
    return ["eager", "compile", "loop", "sdpa", *(() if p.train else runtimes.NAMES)]
