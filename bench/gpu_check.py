"""Tests and times the Triton kernels on a CUDA machine. Run it as `make gpu-check`.

Each part is a process with a deadline of its own, so one that fails or hangs hides no other.
"""

import argparse
import atexit
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORKLOADS = "xlong slide recsys long ragged paper speech single gated labels".split()  # noqa: SIM905


class Part:
    def __init__(self, name: str, arguments: list[str], scratch: Path) -> None:
        self.name, self.log, self.start = name, scratch / f"{name}.log", time.monotonic()
        with self.log.open("w") as log:
            # Started outside the checkout, whose source folder has no kernels package in it.
            self.process = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=scratch,
                start_new_session=True,
            )
        atexit.register(self.stop)

    def stop(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def finish(self, deadline: float) -> dict:
        try:
            code = self.process.wait(max(0, deadline - time.monotonic()))
            status = "passed" if code in (0, 5) else "failed"  # 5: a shard with no tests
        except subprocess.TimeoutExpired:
            self.stop()
            status = "timed out"
        lines = self.log.read_text(errors="replace").splitlines()
        shown = lines[-1:] if status == "passed" else lines[-40:]
        print(f"{self.name}: {status}", *shown, sep="\n    ", flush=True)
        return {"part": self.name, "status": status, "summary": lines[-1:] * (status == "passed")}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "bench/results/gpu.json")
    parser.add_argument("--seconds", type=float, default=460, help="for the whole check")
    parser.add_argument("--rehearse", action="store_true", help="a little of each part, on the CPU")
    args = parser.parse_args()
    start, rehearse = time.monotonic(), args.rehearse
    if rehearse:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    else:
        import torch

        if not torch.cuda.is_available():
            sys.exit("torch sees no CUDA device; `make gpu-check ARGS=--rehearse` needs none")

    parts, result = [], {"format": 1, "rehearsal": rehearse, "machine": None, "runs": []}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)

        def wait_for(started: list[Part], share: float) -> None:
            parts.extend(part.finish(start + share * args.seconds) for part in started)

        def timing(name: str, workloads: list[str], mode: str, rounds: int) -> Part:
            command = ["gpu_timing", mode, str(rounds), f"{name}.json", *workloads]
            return Part(name, command + ["--rehearse"] * rehearse, scratch)

        # Compilation takes most of the time, so the suite is dealt out to many processes.
        shards = 1 if rehearse else max(1, min(12, (os.cpu_count() or 1) - 2))
        suite = ["pytest", str(ROOT / "tests"), "-q", "--tb=short", "-p", "no:cacheprovider"]
        suite += ["--backends", "triton", *(["-k", "gpu or softmax_axis"] if rehearse else [])]
        wait_for(
            [Part(f"suite-{i}", [*suite, f"--shard={i}/{shards}"], scratch) for i in range(shards)],
            0.45,
        )

        # Fills the compilers' caches side by side; the timed parts then have the GPU to themselves.
        os.environ["PYTHONPATH"] = (
            os.environ.get("PYTHONPATH", "") + os.pathsep + str(ROOT / "bench")
        )
        workloads = WORKLOADS[2:3] if rehearse else WORKLOADS
        if not rehearse:
            wait_for([timing(f"compile-{name}", [name], "warm", 0) for name in workloads], 0.6)
        for mode, share in (("forward", 0.8), ("train", 1.0)):
            wait_for([timing(mode, workloads, mode, 1 if rehearse else 5)], share)
            if (file := scratch / f"{mode}.json").exists():
                measured = json.loads(file.read_text())
                result["machine"] = measured["machine"]
                result["runs"] += measured["runs"]

    for run in result["runs"]:
        ratios = ", ".join(f"{name} {t['ratio']:.2f}x" for name, t in run["timings"].items())
        print(f"{run['workload']['name']:8}{run['mode']:8}{ratios}", run["skipped"] or "")
    default = args.out == parser.get_default("out")
    out = ROOT / "build/gpu-rehearsal.json" if rehearse and default else args.out
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(result | {"parts": parts}, indent=1) + "\n")
    print(f"wrote {out} after {time.monotonic() - start:.0f} s")
    return int(any(part["status"] != "passed" for part in parts))


if __name__ == "__main__":
    sys.exit(main())
