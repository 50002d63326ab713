"""What differs on Windows: the build, open files, pipes, and a shell that expands nothing."""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
from commands import fails, succeeds
from texts import SAMPLE, tiny

from sase_fast import _files
from sase_fast.text import TextModel

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="`make test-windows` runs these")
ROOT = Path(__file__).parents[2]
COMMAND = str(Path(sys.prefix, "Scripts/sase-fast.exe"))


@pytest.fixture(autouse=True)
def _in_a_folder_with_an_awkward_name(tmp_path, monkeypatch):
    (folder := tmp_path / "Zoë 文本 (2) & co").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(_files, "_PATIENCE", 0.5)
    tiny().save("model")


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def test_an_open_output_is_refused_before_the_work():
    succeeds("embed", "model", SAMPLE, "--out", "m.npy")
    mapped = np.load("m.npy", mmap_mode="r")
    before = np.array(mapped)
    assert "another program has it open" in fails("embed", "model", SAMPLE, "--out", "m.npy")
    assert (mapped == before).all()
    assert names() == ["m.npy", "model"]


def test_a_result_is_kept_if_its_file_is_opened_meanwhile():
    (path := Path("out.json")).write_bytes(b"old")
    writing = _files.replacing(path)
    writing.__enter__().write(b"new")
    with path.open("rb"), pytest.raises(PermissionError, match="The result is in") as refusal:
        writing.__exit__(None, None, None)
    assert Path(str(refusal.value).partition("is in ")[2]).read_bytes() == b"new"
    assert path.read_bytes() == b"old"


def test_a_save_waits_for_a_reader(monkeypatch):
    monkeypatch.setattr(_files, "_PATIENCE", 60)
    model = tiny(seed=1)
    for path in Path("model").iterdir():
        threading.Timer(0.5, path.open("rb").close).start()
    model.save("model")
    assert TextModel.load("model").embed(["a b"]).equal(model.embed(["a b"]))
    assert len(names("model")) == 2


def test_a_model_goes_into_a_folder_that_is_marked_read_only():
    Path("Documents").mkdir()
    Path("Documents").chmod(0o555)
    tiny().save("Documents/model")
    assert names("Documents") == ["model"]


@pytest.mark.parametrize("name", ["run 12:30", "what?"])
def test_a_name_that_windows_forbids_is_refused_before_the_work(name):
    assert "cannot write" in fails("embed", "no model", SAMPLE, "--out", name)
    assert "cannot save to" in fails("train", "no file.csv", "--out", f"new/{name}")
    assert names() == ["model"]


def test_a_missing_drive_and_a_devices_name_are_refused():
    assert "there is no Q:" in fails("train", SAMPLE, "--out", "Q:\\m")
    if Path("aux.npy").exists():  # until Windows 11
        assert "for a device" in fails("embed", "model", SAMPLE, "--out", "aux.npy")


def test_a_trace_may_have_any_name(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    sizes = "--workload=single", "--rounds=1", "--peers=eager"
    succeeds("profile", *sizes, "--trace", "трасса.json.gz")
    assert json.loads(gzip.decompress(Path("трасса.json.gz").read_bytes()))["traceEvents"]


def test_the_null_device_is_an_output():
    succeeds("heatmap", "model", SAMPLE, "--out", "NUL")
    assert names() == ["model"]


def test_pipes_get_utf8_and_arguments_stay_as_typed():
    Path("a.csv").write_text("text,label\n" + "x,好\ny,плохо\nz,?\n" * 2, "utf-8")
    Path("m").touch()  # which ? would match
    home = os.environ | {"USERPROFILE": str(Path.cwd())}
    command = COMMAND, "train", "a.csv", "--skip-label", "?", "--epochs", "1", "--out=~\\new"
    done = subprocess.run(command, capture_output=True, encoding="utf-8", env=home)
    assert done.returncode == 0, done.stderr
    assert "'好': 2" in done.stderr
    assert sorted(TextModel.load("new").labels) == ["плохо", "好"]


def test_a_reader_that_leaves_is_no_error():
    Path("many.txt").write_text("a b\n" * 20_000)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([COMMAND, "predict", "model", "many.txt"], **pipes) as process:
        assert json.loads(process.stdout.readline())["text"] == "a b"
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.slow
@pytest.mark.skipif("WINEPREFIX" in os.environ, reason="Zig does not run under Wine")
def test_the_source_builds_with_no_compiler_installed():
    for name in ("sase_fast", "kernels", "csrc"):
        shutil.copytree(ROOT / name, f"clone/{name}", ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "pyproject.toml", "README.md", "MANIFEST.in"):
        shutil.copy(ROOT / name, "clone")
    assert not any(map(shutil.which, ("c++", "clang++", "cl", "zig")))
    pip = sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "built", "./clone"
    subprocess.run(pip, check=True)
    check = "--noconftest", ROOT / "tests/install/test_wheel.py", "-k", "not installed_package"
    where = "from sase_fast import _C; assert 'built' in _C.__file__"
    for args in (("-c", where), ("-m", "pytest", "-pno:cacheprovider", *check)):
        subprocess.run([sys.executable, *args], cwd="built", check=True)
