"""Running jobs in worker processes, so that one that crashes or hangs costs only itself."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

Report = Callable[[dict], None]


class Worker:
    """Jobs in a row. Its process reports each in a file of events, and is replaced if it dies."""

    def __init__(self, name: str, jobs: list[str], folder: Path, report: Report) -> None:
        self.name, self.jobs, self.folder, self.report = name, list(jobs), folder, report
        self.log, self.events = folder / f"{name}.log", folder / f"{name}.events"
        self.log.write_bytes(b"")
        self.process: subprocess.Popen | None = None

    def _start(self) -> None:
        self.events.write_bytes(b"")
        self.seen, self.since, self.limit = 0, time.monotonic(), None
        self.log_start = self.log.stat().st_size
        script = Path(__file__).with_name("gpu_jobs.py")
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", script, self.events, *self.jobs],
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=self.folder,  # the checkout's source folder has no kernels package in it
                start_new_session=True,
            )

    def stop(self) -> None:
        if self.process is not None and self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.process = None

    def finish(self, job: str, result: dict) -> None:
        self.jobs.remove(job)
        self.report({"job": job, "log": self.log.name} | result)

    def read_events(self) -> None:
        whole_lines = self.events.read_bytes().split(b"\n")[:-1]
        for event in map(json.loads, whole_lines[self.seen :]):
            self.since, self.limit = time.monotonic(), event.get("limit")
            if "status" in event:
                self.finish(event["job"], event)
        self.seen = len(whole_lines)

    def poll(self, limit: float) -> None:
        """`limit` is the seconds for one job, unless it asks for fewer."""
        if self.process is None:
            self._start()
        code = self.process.poll()
        self.read_events()
        late = time.monotonic() - self.since > (self.limit or limit)
        if code is None and not late:
            return
        self.stop()
        # A worker leaves by itself, with 0, after a failure that may have spoilt its process.
        if self.jobs and (code != 0 or self.seen == 0):
            self.fail_current_job("timed out" if code is None else "crashed")

    def fail_current_job(self, status: str) -> None:
        """The job that the worker was in when it stopped."""
        tail = self.log.read_bytes()[self.log_start :].decode(errors="replace").splitlines()[-15:]
        seconds = round(time.monotonic() - self.since)
        self.finish(self.jobs[0], {"status": status, "seconds": seconds, "detail": "\n".join(tail)})


def run(workers: list[Worker], limit: float, deadline: float) -> None:
    try:
        while time.monotonic() < deadline and any(worker.jobs for worker in workers):
            for worker in workers:
                if worker.jobs:
                    worker.poll(limit)
            time.sleep(0.1)
    finally:
        for worker in workers:
            if worker.process is not None:
                worker.stop()
                worker.read_events()
                if worker.jobs:
                    worker.fail_current_job("cut off")
            for job in list(worker.jobs):
                worker.finish(job, {"status": "not reached"})
