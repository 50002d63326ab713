"""The manual's code, the examples and the benchmark scripts run, and its tables are current."""

import json
import re
import runpy
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from sase_fast import StructuredSelfAttention

ROOT = Path(__file__).parents[2]


def code_of(page):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / f"{page}.md").read_text("utf-8"))
    assert blocks
    return "\n".join(blocks)


@pytest.mark.parametrize(
    "page",
    ["README"]
    + [
        f"docs/{n}"
        for n in ("migration", "large-sequences", "compile-backend", "precision", "text")
    ],
)
def test_code_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text(code_of(page), "utf-8")
    runpy.run_path("page.py")


@pytest.mark.slow
def test_the_benchmark_of_a_users_model(tmp_path, python):
    """With another bar for its speed, which no test here may depend on."""
    code = code_of("docs/performance").replace("speedup > 1", "speedup > 0")
    (tmp_path / "test_mine.py").write_text(code, "utf-8")
    done = python("-m", "pytest", "test_mine.py", "--benchmark-json=mine.json")
    assert done.returncode == 0, done.stdout
    assert "speedup" in (tmp_path / "mine.json").read_text()


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


def test_the_performance_tables_match_the_recorded_results():
    tables = runpy.run_path(str(ROOT / "bench/tables.py"))
    assert tables["pages"]() == {page: page.read_text("utf-8") for page in tables["PAGES"]}


@pytest.mark.parametrize(
    ("rehearsal", "job", "status", "published"),
    [
        (False, "test_a.py::test_b", "passed", True),
        (False, "timing paper", "cut off", True),
        (False, "test_a.py::test_b", "failed", False),
        (False, "test_a.py::test_b", "crashed", False),
        (True, "test_a.py::test_b", "passed", False),
    ],
)
def test_gpu_timings_are_published_only_from_a_sound_run(rehearsal, job, status, published):
    gpu = {"runs": [{}], "rehearsal": rehearsal, "jobs": [{"job": job, "status": status}]}
    assert runpy.run_path(str(ROOT / "bench/tables.py"))["may_be_published"](gpu) == published


def test_the_gpu_check_accounts_for_every_job_at_its_deadline(tmp_path):
    lanes, events = runpy.run_path(str(ROOT / "bench/gpu_lanes.py")), []
    lane = lanes["Lane"]("late", ["rehearse hang", "rehearse error"], tmp_path, events.append)
    lanes["run"]([lane], limit=60, deadline=time.monotonic() + 0.3)
    assert [event["status"] for event in events] == ["cut off", "not reached"]


def test_the_swap_example(capsys):
    runpy.run_path(str(ROOT / "examples/swap_bilstm.py"))["main"](ROOT / "examples/reviews.csv")
    gaps = re.findall(r"difference in \w+: (.*)", capsys.readouterr().out)
    assert len(gaps) == 4
    assert max(map(float, gaps)) < 1e-4


def test_the_streaming_example(tmp_path, python):
    h = torch.randn(1000, 8).half()
    np.save(tmp_path / "h.npy", h.numpy())
    done = python(ROOT / "examples/stream_file.py", "h.npy", "--chunk", 300, "--out", "m.npy")
    assert done.returncode == 0, done.stderr
    torch.manual_seed(0)
    expected = StructuredSelfAttention(8, 128, 4)(h.float())
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "m.npy")), expected)


def test_the_drawn_sizes_run(python):
    done = python(ROOT / "bench/drawn.py", "--seed=5", "--count=2", "--rounds=1")
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"(?m)^ +[56] (forward|train) ", done.stdout)) == 4


@pytest.mark.slow
def test_the_benchmarks_run_and_the_check_sees_a_regression(tmp_path, python):
    options = "--shrink", "--rounds=1", "-k", "ragged or gated", "--benchmark-json=now.json"
    done = python("-m", "pytest", ROOT / "bench", *options)
    assert done.returncode == 0, done.stdout
    check = ROOT / "bench/check.py"
    assert python(check, "now.json", "now.json").returncode == 0
    result = json.loads((tmp_path / "now.json").read_bytes())
    result["benchmarks"][0]["extra_info"]["ratios"]["eager"] *= 1.3
    (tmp_path / "before.json").write_text(json.dumps(result))
    done = python(check, "before.json", "now.json")
    assert (done.returncode, done.stdout.count("REGRESSION")) == (1, 1)
