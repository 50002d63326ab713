"""Compiles drawn sizes and options on the stand-in GPU, and reads every binary for faults.

Run it as `make gpu-scan`. A binary that does not compile or fit is a failure too.
"""

import argparse
import random
import sys
from dataclasses import replace
from types import SimpleNamespace

import machine_code
import oracle
import stand_in
import torch
import triton
from oracle import Case
from sase_fast.kernels.launch.cached_kernel import CachedKernel

from sase_fast._ops.pool import routes

TRITON = SimpleNamespace(name="triton", device="cpu")
LONG = 17_000  # tokens that take the "long" tiles on every stand-in
RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))


def of_workload(w, dtype=torch.bfloat16, **changes):
    case = Case(1, LONG if w.batch * w.n > LONG and w.n > 64 else 70, w.d, w.da, w.r, dtype=dtype)
    options = {"gated": w.gated, "bias": w.bias, "padding": "mask" if w.ragged else "none"}
    frozen = () if w.input_grad else ("h",)
    return replace(case, **options | {"outputs": "M", "frozen": frozen} | changes)


def call(case):
    """Inference and then a training step, on tensors that hold nothing."""
    packed, (batch, n) = case.padding == "packed", (case.batch, case.n)
    lead = (batch * n,) if packed else (batch, n)
    sizes = {"h": (*lead, case.d), "w1": (case.da, case.d), "w2": (case.r, case.da)}
    sizes |= {"b1": (case.da,), "b2": (case.r,)} if case.bias else {}
    sizes |= {"wg": sizes["w1"]} if case.gated else {}
    sizes |= {"bg": (case.da,)} if case.gated and case.bias else {}
    sizes |= {"values": (*lead, case.dv)} if case.dv else {}
    x = {
        name: torch.zeros(shape, dtype=case.dtype, requires_grad=name not in case.frozen)
        for name, shape in sizes.items()
    }
    mask = torch.ones(batch, n, dtype=torch.bool)
    with torch.no_grad():
        oracle.product(case, x, mask, TRITON)
    if not any(t.requires_grad for t in x.values()):
        return
    results = oracle.product(case, x, mask, TRITON)
    results = results if isinstance(results, tuple) else (results,)
    torch.autograd.backward(results, [torch.zeros_like(t) for t in results])


def new_binaries(case, route=None, tf32=False):
    """What the case compiles that this process had not, each with its number of programs."""
    found, start = [], CachedKernel.__call__

    def watched(self, programs, arguments):
        before = len(self._binaries)
        start(self, programs, arguments)
        if len(self._binaries) > before:
            binary = list(self._binaries.values())[-1]
            found.append(machine_code.describe(binary) | {"programs": programs})

    CachedKernel.__call__ = watched
    torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"
    try:
        with routes.force(route):
            call(case)
    finally:
        CachedKernel.__call__ = start
        torch.backends.cuda.matmul.fp32_precision = "ieee"
    return found


def drawn(seed):
    """Widths are mostly small, since loops of one or two steps are where ptxas has gone wrong."""
    pick = random.Random(seed).choice

    def width():
        usual = [16, 32, 48, 64, 96, 128, 256, 512, 768, 1024]
        return pick(pick([usual, usual, range(1, 140), range(140, 700)]))

    case = Case(
        batch=1,
        n=pick([20, 50, 70, LONG, LONG]),
        d=width(),
        da=width(),
        r=pick(pick([range(1, 5), range(5, 65), range(5, 65), range(65, 300)])),
        dv=pick([0, 0, width()]),
        dtype=pick([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32]),
        padding=pick(["none", "mask", "lengths", "packed"]),
        bias=pick([False, True]),
        gated=pick([False, True]),
        relu=pick([False, False, True]),
        input_dropout=pick([0, 0, 0.1]),
        hidden_dropout=pick([0, 0, 0.1]),
        recompute=pick([False, False, False, True]),
        outputs=pick(["M", "M", "MA", "MP", "MS", "MAPS"]),
        gelu=pick([False, False, True]),
    )
    route, tf32 = pick([None, routes.FUSED, routes.FUSED, routes.SPLIT]), pick([False, True])
    batch = pick([1, 400, 4000]) if case.n < 64 else 1
    return replace(case, batch=batch, precision=pick(["auto", "tf32"])), route, tf32


def scan(capability, seeds):
    """Prints each fault and a summary, and returns the number of cases with faults."""
    stand_in.install(capability)
    binaries = failures = 0
    for seed in seeds:
        try:
            found = new_binaries(*drawn(seed))
            faults = [f"{b['kernel']}: {fault}" for b in found for fault in b["faults"]]
        except Exception as error:
            found, faults = [], [repr(error)]
        binaries, failures = binaries + len(found), failures + bool(faults)
        if faults:
            print(f"seed {seed}: {drawn(seed)}", *faults, sep="\n    ", flush=True)
    summary = f"{len(seeds)} cases, {binaries} binaries, {failures} cases with faults"
    print(f"Triton {triton.__version__}, sm_{capability}: {summary}", flush=True)
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="of cases for each capability")
    parser.add_argument("--first", type=int, default=0, help="the first case's seed")
    supported = [capability for capability in stand_in.CHIPS if capability >= 80]
    parser.add_argument(
        "--capability", type=int, nargs="+", default=[90, 100, 120], choices=supported
    )
    args = parser.parse_args()
    seeds = range(args.first, args.first + args.count)
    return int(sum(scan(capability, seeds) for capability in args.capability) > 0)


if __name__ == "__main__":
    sys.exit(main())
