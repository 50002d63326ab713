"""The manual's code, the examples and the benchmark scripts run, and its tables are current."""

import importlib
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from sase_fast import StructuredSelfAttention

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = [page for page in PAGES if page.stem not in ("architecture", "development")]


def code_of(page):
    return "\n".join(re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8")))


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text("utf-8")))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def tables(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module("tables")


@pytest.mark.parametrize("page", [*filter(code_of, MANUAL)], ids=lambda page: page.stem)
def test_code_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text(code_of(page), "utf-8")
    runpy.run_path("page.py")


@pytest.mark.slow
def test_the_benchmark_of_a_users_model(tmp_path, python):
    """With another bar for its speed, which no test here may depend on."""
    code = code_of(ROOT / "docs/profiling.md").replace("speedup > 1", "speedup > 0")
    (tmp_path / "test_mine.py").write_text(code, "utf-8")
    done = python("-m", "pytest", "test_mine.py", "--benchmark-json=mine.json")
    assert done.returncode == 0, done.stdout
    assert "speedup" in (tmp_path / "mine.json").read_text()


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors_of(target), (page.name, path, anchor)


def test_every_environment_variable_of_ours_is_listed():
    sources = [
        path for folder in ("sase_fast", "kernels") for path in ROOT.glob(f"{folder}/**/*.py")
    ]
    sources += [*ROOT.glob("csrc/**/*.cpp"), *ROOT.glob("csrc/**/*.h")]
    code = "".join(path.read_text("utf-8") for path in sources)
    listed = re.findall(r"(?m)^\| `(SASE_FAST_\w+)`", (ROOT / "docs/install.md").read_text("utf-8"))
    assert set(listed) == set(re.findall(r'"(SASE_FAST_\w+)"', code))


def test_the_figures_match_the_recorded_results(tables):
    texts = {page: page.read_text("utf-8") for page in tables.PAGES}
    assert tables.pages() == texts
    assert all(f"<!-- {name} -->" in "".join(texts.values()) for name in tables.blocks())


def test_the_chart_is_of_the_recorded_result(tables):
    with Image.open(tables.chart.PATH) as picture:
        assert picture.info["Source"] == tables.chart.checksum(tables.read("cpu-models"))


def test_a_new_result_does_not_inherit_the_old_ones_cpu(tables, tmp_path, monkeypatch):
    recorded, other = importlib.import_module("recorded"), tables.read("cpu-short")["cpu"]
    monkeypatch.setattr(recorded, "RESULTS", shutil.copytree(recorded.RESULTS, tmp_path / "new"))
    monkeypatch.setattr(recorded, "CPUS", shutil.copy(recorded.CPUS, tmp_path / "cpus.json"))
    (recorded.RESULTS / "cpu-models.json").write_text('{"runs": []}')
    with pytest.raises(SystemExit, match="--cpu"):
        recorded.read("cpu-models")
    recorded.name_new_results("Haswell")
    assert [recorded.read(name)["cpu"] for name in ("cpu-models", "cpu-short")] == [
        "Haswell",
        other,
    ]


@pytest.mark.parametrize(
    ("rehearsal", "job", "status", "published"),
    [
        (False, "test_a.py::test_b", "passed", True),
        (False, "timing paper", "cut off", True),
        (False, "test_a.py::test_b", "failed", False),
        (False, "test_a.py::test_b", "crashed", False),
        (False, "test_a.py::test_b", "not reached", False),
        (True, "test_a.py::test_b", "passed", False),
    ],
)
def test_gpu_timings_are_published_only_from_a_sound_run(tables, rehearsal, job, status, published):
    jobs = [{"job": "test_a.py::test_a", "status": "passed"}, {"job": job, "status": status}]
    gpu = {"runs": [{}], "rehearsal": rehearsal, "jobs": jobs}
    assert tables.may_be_published(gpu) == published


def test_gpu_timings_name_their_card(tables):
    blocks = tables.gpu_blocks()
    assert blocks["gpu-setting"].startswith(tables.load("gpu")["machine"]["gpu"])
    assert "| paper | inference |" in blocks["gpu-float32"]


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
