"""precision="tf32" against our own float32, on each instruction set that gains. Usage: OUT.json"""

import json
import os
import sys
from pathlib import Path

import drawn
import torch

from sase_fast._ops.pool.launchers import cpp
from sase_fast._profiler import peers, timing
from sase_fast._profiler.measure import machine
from sase_fast._profiler.pooling import errors
from sase_fast._profiler.workloads import WORKLOADS, make_problem

CPU = torch.device("cpu")
NAMES = "paper", "long", "slide", "gated"
DRAWS, ROUNDS = 200, 9


def gain(steps):
    timer = timing.InterleavedTimer(CPU)
    for precision, step in steps.items():
        timer.add(precision, step)
    for precision in [*steps] * ROUNDS:
        timer.sample(precision)
    return round(timer.ratio("auto", "tf32"), 3)


def on_workloads(mode):
    for name in NAMES:
        p = make_problem(WORKLOADS[name], CPU, torch.float32, mode == "train")
        steps = {precision: peers.fused(p, precision=precision) for precision in ("auto", "tf32")}
        error = max(errors(p, steps["tf32"]).values())
        yield {"workload": name, "ratio": gain(steps), "error": error}


def on_drawn_sizes(mode):
    """Those at which integers run. The others are the same code in both precisions."""
    for case in map(drawn.draw, range(DRAWS)):
        given, mask = drawn.tensors(case, torch.float32)
        steps = {p: drawn.implementations(case, given, mask, p)["ours"] for p in ("auto", "tf32")}
        cpp.extension.take_int16_counts()
        steps["tf32"]()
        if not any(cpp.extension.take_int16_counts()):
            continue
        if mode == "train":
            leaves = [t.requires_grad_() for t in given.values()]
            steps = {name: drawn.with_backward(step, leaves) for name, step in steps.items()}
        yield {"case": str(case), "ratio": gain(steps)}


def main(path):
    timing.BURST, runs = 0.03, []
    for isa in reversed(cpp.extension.instruction_sets()):
        os.environ["SASE_FAST_ISA"] = isa
        if (products := cpp.extension.tf32_arithmetic()) == "float32":
            continue
        for mode in ("forward", "train"):
            run = {"isa": isa, "products": products, "mode": mode}
            run |= {"workloads": [*on_workloads(mode)], "drawn": [*on_drawn_sizes(mode)]}
            losses = [case for case in run["drawn"] if case["ratio"] < 1]
            print(isa, mode, *run["workloads"], *losses, sep="\n  ", flush=True)
            runs.append(run)
    if not runs:
        print(f"this CPU gains nothing from integers, so {path} is left as it is")
        return
    setting = {"threads": torch.get_num_threads(), "draws": DRAWS}
    result = {"format": 1, "machine": machine(CPU), "setting": setting, "runs": runs}
    path.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
