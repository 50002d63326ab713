"""The scripts of bench/ run."""

import re
import runpy
import time
from pathlib import Path

import pytest

from sase_fast._profiler import timing

BENCH = Path(__file__).parents[2] / "bench"
RECORDERS = re.findall(r"/python bench/(\w+\.py)", (BENCH.parent / "Makefile").read_text("utf-8"))


def test_the_gpu_check_accounts_for_every_job_at_its_deadline(tmp_path):
    workers, events = runpy.run_path(str(BENCH / "gpu_workers.py")), []
    worker = workers["Worker"]("late", ["rehearse hang", "rehearse error"], tmp_path, events.append)
    workers["run"]([worker], limit=60, deadline=time.monotonic() + 0.3)
    assert [event["status"] for event in events] == ["cut off", "not reached"]


@pytest.mark.parametrize("script", sorted(set(RECORDERS)))
def test_the_scripts_that_record_figures_can_be_imported(script, monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    assert any(map(callable, runpy.run_path(str(BENCH / script)).values()))


def test_the_random_shapes_run(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["drawn.py", "--seed=5", "--count=2", "--rounds=1"])
    monkeypatch.setattr(timing, "BURST", timing.BURST)  # the script sets it
    runpy.run_path(str(BENCH / "drawn.py"), run_name="__main__")
    assert len(re.findall(r"(?m)^ +[56] (forward|train) ", capsys.readouterr().out)) == 4
