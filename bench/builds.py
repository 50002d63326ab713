"""The local build against the wheels in dist/: this machine's, and Windows' under Wine.

Each runs in a process of its own, and they take turns. `make wheels` prepares both.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from functools import lru_cache
from pathlib import Path

import torch

import sase_fast
from sase_fast import _C
from sase_fast._profiler import recurrent, workloads
from sase_fast._profiler.measure import machine
from sase_fast._profiler.operations import operation_of

CPU = torch.device("cpu")
NAMES = "paper", "slide", "single", "lstm-paper", "gru-clicks", "linear"
CASES = [
    (name, train, isa)
    for isa, names in (("avx512", NAMES), ("avx2", ("paper", "lstm-paper", "linear")))
    for name in names
    for train in (False, True)
]
TURN = 0.02  # seconds, and at least one step. Noise cancels only between turns that are close.
SCALED = "paper", "lstm-paper", "linear"  # also timed on one thread


@lru_cache(maxsize=1)
def step_of(name, train):
    if name != "linear":
        workload = (workloads.WORKLOADS | recurrent.WORKLOADS)[name]
        operation = operation_of(workload)
        return operation.fused(operation.make_problem(workload, CPU, torch.float32, train), "auto")
    layer = sase_fast.FusedLinear(768, 256, activation="gelu").requires_grad_(train)
    x, dy = torch.randn(4000, 768, requires_grad=train), torch.randn(4000, 256)
    leaves = x, *layer.parameters()
    return (lambda: torch.autograd.grad(layer(x), leaves, dy)) if train else lambda: layer(x)


def timed(function, spans):
    def wrapper(*args):
        start = time.perf_counter()
        function(*args)
        spans.append(time.perf_counter() - start)

    return wrapper


def serve():
    """Answers each case on standard input with the seconds that a step spends in the extension."""
    spans = []
    for name in dir(_C):
        if name.endswith(("_forward", "_backward")):
            setattr(_C, name, timed(getattr(_C, name), spans))
    for line in sys.stdin:
        name, train, os.environ["SASE_FAST_ISA"], threads = json.loads(line)
        torch.set_num_threads(threads)
        step, times = step_of(name, train), []
        step()  # wakes its threads, and takes back the memory that it gave up while it waited
        end = time.perf_counter() + TURN
        while time.perf_counter() < end:
            spans.clear()
            step()
            times.append(sum(spans))
        time.sleep(0.015)  # until its threads have stopped spinning
        print(statistics.median_low(times), flush=True)


def start(python, **variables):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*python, __file__, "--serve"]
    return subprocess.Popen(command, env=os.environ | variables, text=True, **pipes)


def seconds(worker, *case):
    print(json.dumps(case), file=worker.stdin, flush=True)
    return float(worker.stdout.readline() or sys.exit(worker.stderr.read()))


def ratio(these, those):
    return round(statistics.median(a / b for a, b in zip(these, those, strict=True)), 3)


def measure(workers, name, train, isa, rounds):
    counts = (2, 1) if name in SCALED and isa == CASES[0][2] else (2,)
    times = {(build, threads): [] for threads in counts for build in workers}
    for build, threads in [*times] * rounds:
        times[build, threads].append(seconds(workers[build], name, train, isa, threads))
    run = {"workload": name, "mode": "train" if train else "forward", "isa": isa}
    run["time"] = {build: ratio(times[build, 2], times["local", 2]) for build in workers}
    if 1 in counts:
        run["gain"] = {build: ratio(times[build, 1], times[build, 2]) for build in workers}
    print(run, flush=True)
    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve()

    sys.path.append(str(Path(__file__).parents[1] / "tools"))
    from systems import NATIVE, OWN_VERSION, Python

    cases = [case for case in CASES if case[2] in _C.instruction_sets()]
    with tempfile.TemporaryDirectory() as unpacked:  # so that it runs on the same torch
        zipfile.ZipFile(Python(NATIVE, OWN_VERSION).wheel).extractall(unpacked)
        workers = {
            "local": start([sys.executable]),
            "wheel": start([sys.executable], PYTHONPATH=unpacked),
            "windows": start(Python("windows", OWN_VERSION).command(), KMP_BLOCKTIME="5"),
        }
        runs = [measure(workers, *case, args.rounds) for case in cases]
        for worker in workers.values():
            worker.communicate()
    if args.json:
        result = {"format": 1, "machine": machine(CPU), "runs": runs}
        args.json.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
