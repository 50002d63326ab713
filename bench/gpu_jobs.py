"""The worker of gpu_check.py. Of the package's dependencies it needs only torch.

Usage: gpu_jobs.py EVENTS JOB...    A job is a function's name and its arguments, or a test's id.
"""

import json
import os
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

if os.environ.get("TRITON_INTERPRET") == "1":  # the rehearsal fails if it imports one of these
    sys.modules |= dict.fromkeys(("platformdirs", "psutil", "rich", "typer", "sase_fast._C"))

import pytest
import torch

from sase_fast._profiler import measure, peers, pooling
from sase_fast._profiler.workloads import WORKLOADS, Problem, make_problem

ROOT = Path(__file__).resolve().parent.parent
REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if REHEARSAL else "cuda:0")
PYTEST = ["-q", "--tb=short", "-p", "no:cacheprovider", "--backends", "triton"]


def emit(**event: object) -> None:
    with open(sys.argv[1], "a", encoding="utf-8") as file:
        file.write(json.dumps(event) + "\n")


def _problem(name: str, dtype: str, mode: str) -> Problem:
    w = replace(WORKLOADS[name], batch=1, n=9, d=8, da=8) if REHEARSAL else WORKLOADS[name]
    return make_problem(w, DEVICE, getattr(torch, dtype), train=mode == "train")


def _require_accuracy(p: Problem) -> None:
    """The accuracy rule for the call that is timed, with max|truth| as every scale."""
    floor = 1e-5 if p.h.dtype == torch.float32 else torch.finfo(p.h.dtype).eps
    plain = pooling.errors(p, peers.PEERS["eager"](p))
    for name, error in pooling.errors(p, peers.fused(p, "triton")).items():
        if not error <= 2 * plain[name] + floor:
            raise AssertionError(f"{name} is off by {error:.2g}, and eager's by {plain[name]:.2g}")


def check(name: str, dtype: str, mode: str) -> dict:
    _require_accuracy(_problem(name, dtype, mode))
    return {}


def warm(name: str, dtype: str, mode: str) -> dict:
    p = _problem(name, dtype, mode)
    peers.fused(p, "triton")(), peers.PEERS["compile"](p)()
    return {}


def timing(name: str, dtype: str, mode: str, against: str) -> dict:
    p = _problem(name, dtype, mode)
    names = peers.ON_GPU if against == "peers" else ["eager"]
    run = measure.measure(p, names, 1 if REHEARSAL else 3, "triton")
    # The timed calls were replayed from a recording. New values show up a stale result.
    p.h.detach().neg_()
    _require_accuracy(p)
    return {"run": run, "machine": measure.machine(DEVICE)}


def collect() -> dict:
    class Collector:
        def pytest_collection_finish(self, session: pytest.Session) -> None:
            self.tests = [item.nodeid for item in session.items]

    collector = Collector()
    code = pytest.main([str(ROOT / "tests"), "--collect-only", *PYTEST], [collector])
    assert code == 0, "the tests cannot be collected"
    return {"tests": collector.tests}


def rehearse(fault: str) -> dict:
    if fault == "crash":
        os.abort()
    if fault == "hang":
        emit(limit=1)
        time.sleep(3600)
    right = peers.attention_pool
    with patch.object(peers, "attention_pool", lambda *a, **k: 1.001 * right(*a, **k)):
        return timing("slide", "float32", "forward", "eager")


class Reporter:
    """Reports each test as it ends, and leaves once the CUDA context is spoilt."""

    def pytest_runtest_logstart(self) -> None:
        self.status, self.detail = "passed", ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed and self.status != "failed":
            self.status, self.detail = report.outcome, report.longreprtext[-3000:]
            self.detail = self.detail.replace(f"{ROOT}/", "")  # the results get committed

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        emit(job=nodeid, status=self.status, detail=self.detail)
        if self.status == "failed":
            print(nodeid, self.detail, sep="\n")
            try:
                torch.zeros(1, device=DEVICE).item()
            except RuntimeError:
                os._exit(0)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        by_id = {item.nodeid: item for item in items}
        items[:] = [by_id[job] for job in sys.argv[2:]]  # a crash is blamed on the next one


def main(jobs: list[str]) -> None:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the tests need none of the machine's
    if "::" in jobs[0]:
        files = dict.fromkeys(str(ROOT / job.partition("::")[0]) for job in jobs)
        pytest.main([*files, *PYTEST], [Reporter()])
        return
    for job in jobs:
        name, *arguments = job.split()
        try:
            emit(job=job, status="passed", **JOBS[name](*arguments))
        except Exception:
            traceback.print_exc()
            emit(job=job, status="failed", detail=traceback.format_exc()[-3000:])
            os._exit(0)  # a CUDA error would stick to every later job


JOBS = {job.__name__: job for job in (check, warm, timing, collect, rehearse)}

if __name__ == "__main__":
    main(sys.argv[2:])
