"""The host's time for a call on the stand-in GPU, over eager's. Run it as `make gpu-host`.

The tensors are tiny, so both sides are bound by Python and the dispatcher. Neither pays a driver.
"""

import stand_in
import torch

from sase_fast._ops.pool import launchers
from sase_fast._ops.pool.launchers import self_check
from sase_fast._profiler import peers
from sase_fast._profiler.timing import InterleavedTimer
from sase_fast._profiler.workloads import Workload, make_problem

CPU = torch.device("cpu")
CASES = [
    Workload("one tile", 2, 8, 16, 16, 2),
    Workload("merged", 1, 70, 8, 8, 2),
    Workload("masked", 2, 8, 16, 16, 2, ragged=True),
]

if __name__ == "__main__":
    stand_in.install()
    launchers.KERNEL_OF_DEVICE["cpu"] = "triton"  # the default backend, as users call it
    self_check._fault = lambda *_: None  # nothing runs here, so nothing could pass its first use
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # its set-up would slow eager's tiny 16-bit products
    for w in CASES:
        for dtype in (torch.bfloat16, torch.float32):
            cells = []
            for train in (False, True):
                problem, timer = make_problem(w, CPU, dtype, train), InterleavedTimer(CPU)
                for name, step in (
                    ("ours", peers.fused(problem)),
                    ("eager", peers.PEERS["eager"](problem)),
                ):
                    step()
                    timer.add(name, step)
                for name in ("ours", "eager") * 15:
                    timer.sample(name)
                micro = 1e6 * min(timer.samples["ours"])
                ratio = timer.ratio("ours", "eager")
                cells.append(f"{'training' if train else 'forward'} {ratio:.2f}× ({micro:.0f} µs)")
            print(f"{w.name:9}{dtype!s:16}", *cells, sep="  ", flush=True)
