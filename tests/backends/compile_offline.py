"""Compiles, with no GPU, what the launcher would start on one. Prints a JSON line per kernel.

Usage: compile_offline.py CAPABILITY CASE...
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from sase_fast.kernels import launch
from triton.backends.compiler import GPUTarget

from sase_fast._op import kernel as calls
from sase_fast._profiler.workloads import WORKLOADS
from sase_fast._terms.inputs import Inputs, Options
from sase_fast._terms.outputs import DIFFERENTIABLE, Arriving, Wanted


def call(name, dtype="bfloat16", *flags):
    """Forward for inference, then forward and backward for training, on tensors with no data."""
    w, options = WORKLOADS[name], "options" in flags
    if "resized" in flags:
        w = replace(w, batch=w.batch * 2 + 1, n=w.n + 13)
    if "hops" in flags:
        w = replace(w, r=64)
    torch.backends.cuda.matmul.fp32_precision = "tf32" if "tf32" in flags else "ieee"

    kind = getattr(torch, dtype)

    def empty(*shape, present=True, dtype=kind):
        return torch.empty(shape, dtype=dtype, device="meta") if present else None

    lead, bias, gated = (1 if options else w.batch, w.n), w.bias or options, w.gated or options
    x = Inputs(
        h=empty(*lead, w.d),
        w1=empty(w.da, w.d),
        w2=empty(w.r, w.da),
        b1=empty(w.da, present=bias),
        b2=empty(w.r, present=bias),
        gate_weight=empty(w.da, w.d, present=gated),
        gate_bias=empty(w.da, present=gated),
        values=empty(*lead, 333, present=options),
        mask=empty(*lead, present=w.ragged and not options, dtype=torch.bool),
        cu_seqlens=empty(w.batch + 1, present=options, dtype=torch.int64),
        seeds=empty(3, present=options, dtype=torch.int64),
        shift=empty(*lead, present=options),
    )
    chosen = Options("triton", relu=options, input_drop=1000 * options, hidden_drop=1000 * options)
    planned = calls.make_ready(x, chosen, direct=True)
    calls.forward(planned, x, Wanted())
    penalty = options or "penalty" in flags
    wanted = Wanted(statistics=True, gram=penalty, scores=True, hidden=True)
    out = calls.forward(planned, x, wanted)
    arriving = Arriving(dm=out.m, dgram=out.gram, dscores=out.scores if options else None)
    needed = [name for name in DIFFERENTIABLE if getattr(x, name) is not None]
    needed = [name for name in needed if name != "h" or w.input_grad]
    calls.backward(planned, x, out, arriving, needed)


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "hash": kernel.hash,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "matrix": "wgmma" if "wgmma.mma" in ptx else "mma" if "mma.sync" in ptx else None,
        "wide": bool(re.search(r"cp\.async\.c\w\.shared\.global.*0x10|ld\.global\S*\.v4", ptx)),
        "atomic": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def main(capability, *cases):
    target = GPUTarget("cuda", int(capability), 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    launch.hardware = lambda _: (target.arch, 132)
    for case in cases:

        def start(kernel, programs, arguments, case=case):
            compiled = kernel.warmup(grid=(programs,), **arguments)
            print(json.dumps({"case": case, "programs": programs} | describe(compiled)), flush=True)

        launch._start = start
        call(*case.split(","))


if __name__ == "__main__":
    main(*sys.argv[1:])
