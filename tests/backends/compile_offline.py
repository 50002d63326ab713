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

from sase_fast import _ops
from sase_fast._profiler.workloads import WORKLOADS
from sase_fast._signature import Inputs, Upstream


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
        *(empty(*lead, w.d), empty(w.da, w.d), empty(w.r, w.da)),
        *(empty(w.da, present=bias), empty(w.r, present=bias)),
        *(empty(w.da, w.d, present=gated), empty(w.da, present=gated)),
        empty(*lead, 333, present=options),
        empty(*lead, present=w.ragged and not options, dtype=torch.bool),
        empty(w.batch + 1, present=options, dtype=torch.int64),
        empty(3, present=options, dtype=torch.int64),
        empty(*lead, present=options),
        *(options, 1000 * options, 1000 * options, "triton"),
    )
    launch.forward(x, _ops._outputs(x, False, False, False))
    penalty = options or "penalty" in flags
    m, maximum, total, gram, scores, hidden = outputs = _ops._outputs(x, penalty, True, True)
    launch.forward(x, outputs)
    upstream = Upstream(maximum, total, scores, hidden, m, gram, total, scores if options else None)
    launch.backward(x, upstream, _ops._gradients(x, [w.input_grad] + [True] * 7))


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
