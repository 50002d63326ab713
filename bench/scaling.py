"""How the C++ kernel scales: with threads, length, dtype, peaked scores, padding and chunks.

Usage: scaling.py OUT.json
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import torch

from sase_fast import StreamingPool, StructuredSelfAttention
from sase_fast._profiler import memory, peers
from sase_fast._profiler.measure import machine
from sase_fast._profiler.timing import InterleavedTimer, peak_step
from sase_fast._profiler.workloads import WORKLOADS, Workload, make_problem

CPU, LONG = torch.device("cpu"), WORKLOADS["long"]


def problem(workload, train=False, dtype=torch.float32):
    return make_problem(workload, CPU, dtype, train)


def timed(rounds=3, **steps):
    timer = InterleavedTimer(CPU)
    for name, step in steps.items():
        timer.add(name, step)
    for name in [*steps] * rounds:
        timer.sample(name)
    return timer.ratio


def threads():
    count = torch.get_num_threads()

    def alone(step):
        return lambda: (torch.set_num_threads(1), step(), torch.set_num_threads(count))

    ours, peak = peers.fused(problem(WORKLOADS["slide"])), peak_step(CPU, torch.float32)[0]
    ratio = timed(5, ours=ours, one=alone(ours), peak=peak, peak_one=alone(peak))
    yield f"`slide`: gain from {count} threads", f"{ratio('one', 'ours'):.2f}×"
    yield f"FMA loop: gain from {count} threads", f"{count * ratio('peak_one', 'peak'):.2f}×"


def length():
    longer = replace(LONG, n=10 * LONG.n)
    ratio = timed(short=peers.fused(problem(LONG)), long=(step := peers.fused(problem(longer))))
    yield "`long` at ten times the length: time", f"{ratio('long', 'short'):.1f}×"
    p = problem(longer, train=True)
    steps = {
        "inference": step,
        "training": peers.fused(p),
        "`recompute`": peers.fused(p, recompute=True),
    }
    for name, step in steps.items():
        yield f"The same: extra memory, {name}", f"{memory.extra_bytes(step, CPU) / 2**20:.0f} MiB"


def many_threads():
    p, count, extra = (
        problem(Workload("codes", 2, 900, 768, 512, 6000), True),
        torch.get_num_threads(),
        {},
    )
    for used in (2, 64):
        torch.set_num_threads(used)
        peers.fused(p)()
        extra[used] = memory.extra_bytes(peers.fused(p), CPU) / 2**20
    torch.set_num_threads(count)
    name = (
        "Training at B, n, d, da, r = 2, 900, 768, 512, 6,000: extra memory with 2 and 64 threads"
    )
    yield name, f"{extra[2]:.0f} MiB, {extra[64]:.0f} MiB"


def hard_inputs():
    small = replace(LONG, batch=1)
    flat, peaked = problem(small, True), problem(small, True)
    flat.weights["w2"].data *= 0.01
    peaked.weights["w2"].data *= 15
    padded = problem(replace(small, n=8 * small.n, padding=7 / 8, input_grad=True), True)
    ratio = timed(7, flat=peers.fused(flat), peaked=peers.fused(peaked), padded=peers.fused(padded))
    yield "Training time, peaked scores ÷ flat", f"{ratio('peaked', 'flat'):.2f}×"
    yield "Training time, the same tokens in 7/8 padding ÷ none", f"{ratio('padded', 'flat'):.2f}×"


def sixteen_bits():
    for dtype in (torch.bfloat16, torch.float16):
        ratios = []
        for workload in (replace(WORKLOADS["speech"], batch=4), WORKLOADS["single"]):
            p = problem(workload, dtype=dtype)
            ratios.append(
                timed(ours=peers.fused(p), eager=peers.PEERS["eager"](p))("eager", "ours")
            )
        name = str(dtype).removeprefix("torch.")
        yield (
            f"{name} forward against eager: `speech` at B = 4, `single`",
            "{:.1f}×, {:.1f}×".format(*ratios),
        )


def autocast():
    """From float32 input and weights to bfloat16. Each call has its own autocast context."""
    casting, ratios = torch.autocast("cpu"), []
    for workload in (LONG, WORKLOADS["single"]):
        p, narrow = problem(workload), problem(workload, dtype=torch.bfloat16)
        ours, eager = casting(peers.fused(p)), casting(peers.PEERS["eager"](p))
        ratio = timed(5, ours=ours, eager=eager, narrow=peers.fused(narrow))
        ratios.append((ratio("eager", "ours"), ratio("ours", "narrow")))
    gains, costs = zip(*ratios, strict=True)
    yield "Autocast forward against eager: `long`, `single`", "{:.1f}×, {:.1f}×".format(*gains)
    yield "The same: time ÷ that with bfloat16 tensors", "{:.2f}×, {:.2f}×".format(*costs)


@torch.no_grad()
def streaming():
    torch.manual_seed(0)
    pool, h = StructuredSelfAttention(128, 128, 4), torch.empty(10_000_000, 128).normal_(0.5)
    pool.ws2.weight *= 5

    def in_chunks(module=pool):
        stream = StreamingPool(module)
        for chunk in h.split(5000):
            stream.update(chunk.to(module.ws1.weight.dtype))
        return stream.result()

    ratio = timed(whole=lambda: pool(h), chunks=in_chunks)
    yield (
        "10⁷ tokens (d = da = 128, r = 4) in 2,000 chunks: speed ÷ one call's",
        f"{ratio('whole', 'chunks'):.0%}",
    )
    got, truth = in_chunks(), in_chunks(pool.double())
    yield "The same: error ÷ largest value", f"{(got - truth).abs().max() / truth.abs().max():.0e}"


if __name__ == "__main__":
    rows = {}
    for part in (threads, length, many_threads, hard_inputs, sixteen_bits, autocast, streaming):
        for name, value in part():
            print(f"{name}: {value}", flush=True)
            rows[name] = value
    result = {"format": 1, "machine": machine(CPU), "rows": rows}
    Path(sys.argv[1]).write_text(json.dumps(result, indent=1) + "\n")
