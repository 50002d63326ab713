"""Checks and times the Triton kernels on a CUDA machine. Run it as `make gpu-check`.

What matters most comes first, and the result is rewritten after every job, so a run that is cut
short still tells all that it found.
"""

import argparse
import json
import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import gpu_workers
import torch

from sase_fast._files import replacing
from sase_fast._profiler.workloads import HEADLINE, WORKLOADS

ROOT = Path(__file__).resolve().parent.parent
JOB_SECONDS = 60
# Compiling takes most of the time, so it runs in parallel. A timing has the GPU to itself.
PROCESSES = max(1, min(14, (os.cpu_count() or 1) - 2))
FAULTS = ("failed", "crashed", "timed out")
REHEARSED = {"rehearse crash": "crashed", "rehearse hang": "timed out", "rehearse error": "failed"}


def _size(run: dict) -> tuple[str, str, str]:
    return run["workload"]["name"], run["dtype"], run["mode"]


class Check:
    def __init__(self, out: Path, seconds: float, rehearsal: bool) -> None:
        self.out, self.seconds, self.start = out, seconds, time.monotonic()
        self.logs = out.with_name(f"{out.stem}-logs")
        self.logs.mkdir(parents=True, exist_ok=True)
        self.result = {"format": 1, "rehearsal": rehearsal, "machine": None, "runs": [], "jobs": []}
        self.tests: list[str] = []

    def report(self, event: dict) -> None:
        self.tests = event.pop("tests", self.tests)
        self.result["machine"] = event.pop("machine", self.result["machine"])
        if run := event.pop("run", None):
            self._discard(_size(run))
            self.result["runs"].append(run)
            ratios = (f"{name} {t['ratio']:.2f}x" for name, t in run["timings"].items())
            print(*_size(run), *ratios, run["skipped"] or "", flush=True)
        if event["status"] in (*FAULTS, "cut off"):
            last_lines = event["detail"].splitlines()[-3:]
            print(f"{event['job']}: {event['status']}", *last_lines, sep="\n    ", flush=True)
        if event["status"] == "failed" and event["job"].startswith("timing"):
            self._discard(tuple(event["job"].split()[1:4]))
        self.result["jobs"].append(event)
        with replacing(self.out) as file:
            file.write(json.dumps(self.result, indent=1).encode() + b"\n")

    def _discard(self, size: tuple[str, ...]) -> None:
        self.result["runs"] = [run for run in self.result["runs"] if _size(run) != size]

    def stage(self, name: str, jobs: list[str], processes: int, until: float) -> None:
        """`until` is the share of the whole time by which it has to end."""
        workers = [
            gpu_workers.Worker(f"{name}-{i}", jobs[i::processes], self.logs, self.report)
            for i in range(min(processes, len(jobs)))
        ]
        before = len(self.result["jobs"])
        gpu_workers.run(workers, JOB_SECONDS, self.start + until * self.seconds)
        counts = Counter(job["status"] for job in self.result["jobs"][before:])
        print(f"{name}, at {time.monotonic() - self.start:.0f} s: {dict(counts)}", flush=True)

    def faults(self) -> dict[str, str]:
        return {job["job"]: job["status"] for job in self.result["jobs"] if job["status"] in FAULTS}


def _sizes(names: list[str]) -> list[str]:
    dtypes, modes = ("bfloat16", "float32"), ("forward", "train")
    return [f"{name} {dtype} {mode}" for dtype in dtypes for mode in modes for name in names]


def whole(check: Check) -> bool:
    headline, every = _sizes(list(HEADLINE)), _sizes(list(WORKLOADS))
    check.stage("check", ["collect", *(f"check {size}" for size in headline)], PROCESSES, 0.2)
    check.stage("first-timing", [f"timing {size} eager" for size in headline], 1, 0.35)
    check.stage("suite", check.tests, PROCESSES, 0.6)
    complete = all(job["status"] in ("passed", "skipped") for job in check.result["jobs"])
    # These two take what time is left, so a job that they do not reach is no failure.
    check.stage("warm", [f"warm {size}" for size in every], PROCESSES, 0.72)
    check.stage("timing", [f"timing {size} peers" for size in every], 1, 1.0)
    return complete and not check.faults()


def tests_again(check: Check) -> bool:
    """Replaces every test's result in the file, and keeps its timings."""
    check.result = json.loads(check.out.read_bytes())
    jobs = check.result["jobs"]
    jobs[:] = [job for job in jobs if "::" not in job["job"] and job["job"] != "collect"]
    before = len(jobs)
    check.stage("collect", ["collect"], 1, 1.0)
    check.stage("suite", check.tests, PROCESSES, 1.0)
    return all(job["status"] in ("passed", "skipped") for job in jobs[before:])


def resume(check: Check) -> bool:
    """Adds the timings for which the file's run had no time left."""
    check.result = json.loads(check.out.read_bytes())
    jobs, unfinished = check.result["jobs"], ("cut off", "not reached")
    left = [j["job"] for j in jobs if j["job"].endswith(" peers") and j["status"] in unfinished]
    jobs[:] = [job for job in jobs if job["job"] not in left]
    check.stage("resumed", left, 1, 1.0)
    return all(job["status"] == "passed" for job in jobs if job["job"] in left)


def rehearsal(check: Check) -> bool:
    """It passes if each planted fault is reported as what it is, and costs no other job."""
    sizes = _sizes(["recsys"])[::3]
    jobs = ["collect", *REHEARSED, *(f"timing {size} eager" for size in sizes)]
    check.stage("first-timing", jobs, 1, 0.7)
    tests = [test for test in check.tests if "softmax_axis" in test or "test_gpu" in test]
    check.stage("suite", tests, 1, 1.0)
    statuses = {job["job"]: job["status"] for job in check.result["jobs"]}
    timed = [" ".join(_size(run)) for run in check.result["runs"]]
    suite = {statuses[test] for test in tests}
    return check.faults() == REHEARSED and timed == sizes and suite == {"passed", "skipped"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="by default bench/results/gpu.json")
    parser.add_argument("--seconds", type=float, default=520, help="for the whole check")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with planted faults")
    parser.add_argument("--tests-again", action="store_true", help="keeps the file's timings")
    parser.add_argument("--resume", action="store_true", help="adds the timings that it lacks")
    args = parser.parse_args()
    if args.rehearse:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    elif not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device; `make gpu-check ARGS=--rehearse` needs none")
    elif "TRITON_INTERPRET" in os.environ:
        sys.exit("TRITON_INTERPRET is set, so nothing would run on the GPU")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the workers are stopped too

    route = ROOT / ("build/gpu-rehearsal.json" if args.rehearse else "bench/results/gpu.json")
    check = Check((args.out or route).resolve(), args.seconds, args.rehearse)
    run = resume if args.resume else tests_again if args.tests_again else whole
    passed = (rehearsal if args.rehearse else run)(check)
    print(f"{'passed' if passed else 'FAILED or incomplete'}; see {check.out} and {check.logs}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
