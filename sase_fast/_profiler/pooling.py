"""A pooling problem's route, error and size."""

from typing import Any

import torch
from torch import Tensor

from .._ops.pool import call, routes
from .._ops.pool.function import attention_pool
from .._ops.pool.types import NO_LAYERS, Inputs, Request
from .timing import Step
from .workloads import Problem, Workload


def route_of(p: Problem, backend: str, precision: str) -> routes.Route:
    given = Inputs(h=p.h, mask=p.mask, **p.weights)
    return call.route_of(given, Request(backend, precision=precision), NO_LAYERS)


def errors(p: Problem, step: Step) -> dict[str, float]:
    """max|got − truth| / max|truth|, against the float64 reference, a few sequences at a time."""
    result = step()
    got = {"M": result[0] if p.train else result}
    if p.train:
        got |= dict(zip([*(f"d{name}" for name in p.weights), "dh"], result[1:], strict=False))
    weights: dict[str, Any] = {
        name: t.detach().double().requires_grad_(p.train) for name, t in p.weights.items()
    }
    gaps: dict[str, list[Tensor]] = {name: [] for name in got}

    def compare(name: str, mine: Tensor, truth: Tensor) -> None:
        gaps[name].append(torch.stack([(mine - truth).abs().max(), truth.abs().max()]))

    size = max(1, 4096 // p.workload.n)
    for rows in (slice(i, i + size) for i in range(0, len(p.h), size)):
        h = p.h[rows].detach().double().requires_grad_("dh" in got)
        mask = None if p.mask is None else p.mask[rows]
        m = attention_pool(
            h, mask=mask, backend="reference", activation=p.workload.activation, **weights
        )
        compare("M", got["M"][rows], m.detach())
        if p.train:
            m.backward(p.dm[rows].double())
        if h.grad is not None:
            compare("dh", got["dh"][rows], h.grad)
    for name in weights.keys() - {"b2"} if p.train else ():  # b2's true gradient is zero
        compare(f"d{name}", got[f"d{name}"], weights[name].grad)
    worst = {name: torch.stack(found).amax(0) for name, found in gaps.items() if found}
    return {name: float(gap / scale.clamp(min=1e-30)) for name, (gap, scale) in worst.items()}


def estimated_bytes(w: Workload, itemsize: int, train: bool, peers: bool) -> int:
    """Roughly the most that profiling holds at once, in bytes."""
    tokens, units = w.batch * w.n, w.da * (2 if w.gated else 1)
    copies = 2 if train and w.input_grad else 1
    held = itemsize * tokens * w.d * copies + 16 * w.r * (w.batch * w.d + w.da) + 16 * units * w.d
    ours = 4 * tokens * (units + w.r) if train else 0
    eager = itemsize * tokens * ((3 if train else 2) * (units + w.r) + (copies - 1) * w.d)
    truth = 8 * w.n * (2 if train else 1) * (2 * w.d + 2 * units + 3 * w.r)  # one sequence
    return held + max(ours, truth, eager if peers else 0)
