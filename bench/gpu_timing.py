"""The timed part of gpu_check.py. It needs neither typer nor rich.

Usage: gpu_timing.py forward|train|warm ROUNDS OUT WORKLOAD... [--rehearse]
"""

import json
import sys
import traceback
from dataclasses import replace
from pathlib import Path

import torch

from sase_fast._profiler import measure, peers
from sase_fast._profiler.workloads import WORKLOADS, make_problem


def main(mode: str, rounds: str, out: str, *names: str) -> int:
    rehearse, runs, failed = "--rehearse" in names, [], False
    device = torch.device("cpu" if rehearse else "cuda:0")
    for name in names[:-1] if rehearse else names:
        w = replace(WORKLOADS[name], batch=2, n=20, da=20) if rehearse else WORKLOADS[name]
        try:
            for train in (False, True) if mode == "warm" else (mode == "train",):
                p = make_problem(w, device, torch.bfloat16, train)
                if mode == "warm":
                    peers.fused(p, "triton")(), peers.PEERS["compile"](p)()
                else:
                    runs.append(measure.measure(p, peers.ON_GPU, int(rounds), "triton"))
                    Path(out).write_text(
                        json.dumps({"machine": measure.machine(device), "runs": runs})
                    )
        except Exception:
            traceback.print_exc()
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
