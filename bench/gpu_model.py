"""Estimates where one route overtakes another, for cards that were not timed.

Run it as `make gpu-model`. Nothing here is measured. The real code runs on the stand-in GPU,
and each launch that it makes is priced by its bytes and FLOPs. The assumptions below favour cuBLAS
and torch's own kernels.
"""

from contextlib import ExitStack
from typing import NamedTuple
from unittest.mock import patch

import stand_in
import torch
from sase_fast.kernels import tiles
from sase_fast.kernels.launch.cached_kernel import CachedKernel
from sase_fast.kernels.schedule import rounded_up
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sase_fast._core import torch_private
from sase_fast._ops.pool import launchers, routes
from sase_fast._ops.pool.types import NO_LAYERS, Inputs
from sase_fast._profiler import peers, tuner
from sase_fast._profiler.workloads import Problem, Workload


class Card(NamedTuple):
    """From NVIDIA's data sheets: dense TFLOPS with float32 sums, and TB/s."""

    name: str
    capability: int
    half: float
    tf32: float
    float32: float
    bandwidth: float


CARDS = {
    "sm_90": Card("H100 SXM", 90, half=989, tf32=495, float32=67, bandwidth=3.35),
    "sm_80": Card("A100 SXM", 80, half=312, tf32=156, float32=19.5, bandwidth=2.04),
    "other": Card("RTX 3090", 86, half=71, tf32=35.6, float32=35.6, bandwidth=0.94),
}

# Assumed shares of the peak.
CUBLAS = 0.75
UNALIGNED = 0.5  # of that, for 16-bit rows that are no multiple of 16 bytes
OUR_MATMULS, OUR_POOL_KERNEL, OUR_FLOAT32 = 0.55, 0.45, 0.35
TORCH_BANDWIDTH, OUR_BANDWIDTH = 0.85, 0.75
TRANSPOSING = 0.5  # of that, for a copy that reads across rows
# Assumed seconds for any launch, on the GPU and on the host. What our Python costs beyond that is
# not estimated here: gpu_host.py measures it.
GAP, HOST = 2e-6, 9e-6


def _work(kernel: str, a: dict) -> tuple[float, float]:
    """A token's multiplications and bytes in one of our kernels, whole blocks counted."""
    item, gates = a["h"].itemsize, 2 if a["GATED"] else 1
    hops, units = rounded_up(a["R"], a["HOPS"]), rounded_up(a["DA"], a["UNITS"])
    hidden, scores, by_hop = a["DA_ROW"] * gates * item, 4 * a["R"], a["R_ROW"] * item

    def given(**costs: float) -> float:
        return sum(cost for name, cost in costs.items() if a.get(name) is not None)

    projection = gates * units * rounded_up(a["D"], a["DEPTH"]) * given(w1=1)
    keys = a["D"] * item * (gates if a["w1"] is None else 1)
    t = a["DA_ROW"] * item
    if kernel == "hidden":
        return projection, keys + t + given(hidden=hidden)
    if kernel == "score":
        return units * hops, t + scores
    if kernel == "pool":
        # A tile's values are still in L2 if they were its keys.
        values = 0 if a["v"] is a["h"] and a["t"] is None else a["DV"] * item
        products = (
            units * hops + given(part_m=hops * a["DV"]) + (projection if a["t"] is None else 0)
        )
        moved = given(part_m=values, scores=scores, hidden=hidden)
        return products, moved + (keys if a["t"] is None else t)
    if kernel == "attention":
        return 0, scores + given(attention=by_hop, exponentials=by_hop)
    if kernel == "score_gradient":
        return given(ds=hops * a["DV"]), scores + given(
            ds=a["DV"] * item + by_hop, attention=by_hop
        )
    if kernel == "hidden_gradient":
        return hops * units, by_hop + hidden + given(t=t, dz=hidden, dprojection=t, dgate=t)
    if kernel == "input_gradient":
        inner = given(dz=gates * a["DA_ROW"], attention=hops)
        return inner * rounded_up(a["WIDTH"], a["COLUMNS"]), given(dz=hidden, attention=by_hop)
    if kernel == "product":
        block = rounded_up(a["Y_WIDTH"], a["Y_STEP"]) * rounded_up(a["X_WIDTH"], a["X_STEP"])
        return block, (a["Y_ROW"] + a["X_ROW"]) * item
    return 0, 0


# Moved whole, whatever the padding.
_WHOLE = "w1 wg w2 dm m addend dx part_m part_product product gate_product".split()  # noqa: SIM905


class CostModel(TorchDispatchMode):
    """Prices torch's operations in place of running them, and our launches likewise."""

    def __init__(self, card: Card, real_tokens: int) -> None:
        super().__init__()
        self.card, self.real_tokens = card, real_tokens
        self.launches: list[float] = []  # each one's seconds on the GPU

    def start(self, cached: CachedKernel, programs: int, a: dict) -> None:
        kernel, card = cached.kernel.__name__.removesuffix("_kernel"), self.card
        products, moved = (self.real_tokens * cost for cost in _work(kernel, a))
        read = [a[name] for name in _WHOLE if name in cached.kernel.arg_names]
        moved += sum(t.nbytes for t in read if t is not None)
        rate = card.half * (OUR_POOL_KERNEL if kernel == "pool" and a["t"] is None else OUR_MATMULS)
        if a["h"].dtype == torch.float32:
            rate = OUR_FLOAT32 * (card.tf32 / 3 if a["PRECISION"] != "scalar" else card.float32)
        busy = min(1, programs / stand_in.CHIPS[card.capability].processors)
        # A few programs can draw more than their share of the bandwidth.
        bandwidth = OUR_BANDWIDTH * card.bandwidth * min(1, 3 * busy)
        seconds = max(2 * products / (rate * busy), moved / bandwidth) / 1e12
        self.launches.append(seconds)

    def _torch_launch(self, tensors: list, flops: float = 0, share: float = 1) -> None:
        moved = sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)
        rate = CUBLAS * (self.card.half if tensors[0].itemsize == 2 else self.card.float32)
        rows = [max(t.stride()[-2:]) for t in tensors if t.dim() > 1 and min(t.shape[-2:]) > 1]
        if tensors[0].itemsize == 2 and any(row % 8 for row in rows):
            rate *= UNALIGNED
        bandwidth = TORCH_BANDWIDTH * self.card.bandwidth * share
        self.launches.append(max(flops / rate, moved / bandwidth) / 1e12)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if (
            func.is_view
            or "empty" in name
            or name in ("_unsafe_view", "scalar_tensor", "promote_types")
        ):
            return func(*args, **kwargs)
        with self:  # below autograd, `linear` arrives whole and not as its product
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        inputs = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        meta_args, meta_kwargs = tree_map_only(
            torch.Tensor, lambda t: _like(t, "meta"), (args, kwargs)
        )
        meta_kwargs |= {"device": "meta"} if "device" in kwargs else {}
        result = tree_map_only(
            torch.Tensor, lambda t: _like(t, "cpu"), func(*meta_args, **meta_kwargs)
        )
        if "softmax" in name and not inputs[0].is_contiguous():  # it copies its input first
            self._torch_launch([inputs[0]] * 2, share=TRANSPOSING)
        flops = 2 * result.numel() * inputs[-1].shape[-2] if name in ("mm", "bmm", "addmm") else 0
        self._torch_launch([*inputs, *tree_leaves(result)], flops)
        return args[0] if name.endswith("_") else result


def _like(t: torch.Tensor, device: str) -> torch.Tensor:
    return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device)


class Estimate(NamedTuple):
    launches: int
    seconds: float


def problem(w: Workload, dtype: torch.dtype, train: bool) -> Problem:
    """Its tensors are never touched, and so take no memory."""
    shapes = {"w1": (w.da, w.d), "w2": (w.r, w.da)} | ({"b1": w.da, "b2": w.r} if w.bias else {})
    shapes |= {"gate_weight": shapes["w1"]} if w.gated else {}
    shapes |= {"gate_bias": w.da} if w.gated and w.bias else {}
    weights = {name: torch.empty(shape, dtype=dtype) for name, shape in shapes.items()}
    mask = None if w.lengths() is None else torch.arange(w.n) < w.lengths()[:, None]
    with patch("torch.randn", lambda *shape, generator: torch.empty(shape, dtype=dtype)):
        return Problem(w, torch.empty(w.batch, w.n, w.d, dtype=dtype), mask, weights, train)


def estimate(card: Card, p: Problem, route: str) -> Estimate:
    """For a route, or "eager". Calls follow one another, so the slower of host and GPU counts."""
    stand_in.install(card.capability)
    costs = CostModel(card, p.tokens)
    backend = "reference" if route == routes.PLAIN else "triton"
    step = peers.PEERS["eager"](p) if route == "eager" else peers.fused(p, backend)
    with ExitStack() as stack:
        stack.enter_context(
            patch.object(CachedKernel, "__call__", lambda *args: costs.start(*args))
        )
        stack.enter_context(patch.object(torch_private, "needs_dispatcher", lambda: False))
        stack.enter_context(routes.force(None if route == "eager" else route))
        stack.enter_context(costs)
        step()
    count = len(costs.launches)
    host, device = HOST * count, GAP * count + sum(costs.launches)
    return Estimate(count, max(host, device))


def chosen_route(card: Card, p: Problem) -> str:
    stand_in.install(card.capability)
    with patch.dict(launchers.KERNEL_OF_DEVICE, cpu="triton"):
        return routes.choose("auto", Inputs(h=p.h, mask=p.mask, **p.weights), NO_LAYERS).name


def thresholds(card: Card) -> tiles.Thresholds:
    def gain(w: Workload, dtype: torch.dtype, train: bool, first: str, second: str) -> float:
        p = problem(w, dtype, train)
        return estimate(card, p, first).seconds / estimate(card, p, second).seconds

    return tuner.thresholds(gain, log=lambda _: None)


if __name__ == "__main__":
    print("Estimated thresholds for kernels/tiles.py:")
    for family, each in CARDS.items():
        print(f'    "{family}": {thresholds(each)},  # {each.name}')
