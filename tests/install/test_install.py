"""Installing into a fresh environment that has no compiler. `make wheel` builds the wheel first."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
WHEEL = f"dist/*-cp3{sys.version_info.minor}-manylinux*{platform.machine()}.whl"
CHECK = """
import warnings, torch, sase_fast
pool, h = sase_fast.StructuredSelfAttention(6, 5, 3), torch.randn(2, 7, 6)
with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    m, _ = pool(h), pool(h[0]).sum().backward()
torch.testing.assert_close(m, pool.ws2(pool.ws1(h).tanh()).softmax(1).mT @ h)
print(f"{len(seen)} warnings", *(warning.message for warning in seen))
if not seen:
    pool.backend = "cpp"
    assert torch.equal(pool(h), m)
    found = sase_fast.compare(lambda h: pool.ws2(pool.ws1(h).tanh()).softmax(1).mT @ h, h)
    assert found.agrees and found.poolers[0].fused, found
"""


class Slim:
    """Nothing is on its PATH but its own programs."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {name: value for name, value in os.environ.items() if name != "CXX"}
        self.env |= {"PATH": str(folder / "bin"), "COLUMNS": "1000"}

    def run(self, *command, fails=False, cwd=None, **variables):
        env = self.env | variables
        done = subprocess.run(
            command, cwd=cwd or self.folder, env=env, capture_output=True, text=True
        )
        assert (done.returncode != 0) == fails, done.stdout + done.stderr
        return done.stdout + done.stderr

    def install(self, what, **options):
        self.run("pip", "uninstall", "-y", "sase-fast")
        return self.run("pip", "install", "-c", ROOT / "constraints.txt", what, **options)


@pytest.fixture(scope="module")
def slim(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slim")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    yield Slim(folder)
    shutil.rmtree(folder)  # it holds a whole torch


@pytest.fixture
def source(tmp_path):
    """A copy, as pip builds in the folder that it is given."""
    for name in ("sase_fast", "kernels", "csrc"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "pyproject.toml", "README.md", "MANIFEST.in"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def test_the_wheel_runs_the_kernel(slim):
    (wheel,) = ROOT.glob(WHEEL)
    slim.install(wheel)
    assert "0 warnings" in slim.run("python", "-c", CHECK)
    assert "available on cpu" in slim.run("sase-fast", "info")
    assert slim.run("sase-fast", "--version").startswith(f"sase-fast {wheel.name.split('-')[1]}\n")
    profile = "sase-fast", "profile", "--workload=single", "--rounds=1"
    slim.run(*profile, "--json=before.json")
    other = slim.run(*profile, "--train", "--baseline=before.json", fails=True)
    assert "mode=forward, not train" in other


def test_python_started_in_the_clone_runs_the_installed_kernel(slim, source):
    (wheel,) = ROOT.glob(WHEEL)
    slim.install(wheel)
    where = "import sase_fast.kernels; print(sase_fast.__file__, sase_fast.kernels.__file__)"
    said = slim.run("python", "-c", CHECK + where, cwd=source)
    assert "0 warnings" in said
    assert f"{source}/sase_fast/__init__.py {slim.folder}/" in said


def test_the_source_installs_and_names_the_missing_compiler(slim, source):
    slim.install(source)
    first_use = slim.run("python", "-c", CHECK)
    assert "1 warnings" in first_use
    for said in (first_use, slim.run("sase-fast", "info")):
        assert "no C++ compiler" in said
        assert "install g++ or Clang" in said


def test_a_compiler_that_fails_is_an_error(slim, source):
    assert "non-zero exit status" in slim.install(source, fails=True, CXX=shutil.which("false"))
