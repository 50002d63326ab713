import gc
import os
import re
import subprocess
import sys

import interpreter
import pytest
import torch
import ways

from sase_fast._core.extension import AMX_DTYPES
from sase_fast._core.plan_cache import PLANS

# Each has a make target. They need a process without the interpreter, other libraries, and a wheel.
collect_ignore = ["on_stand_in", "libraries", "install"]

if ways.TRITON and not ways.GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    interpreter.speed_up()


def pytest_addoption(parser):
    names = "reference, triton, cpp or an instruction set"
    parser.addoption("--backends", help=f"only the tests of some of these, as a list: {names}")


def _backend_of(item, fixtures=("backend", "kernel")):
    if "cuda" in item.fixturenames:
        return "triton"
    params = item.callspec.params if hasattr(item, "callspec") else {}
    # Without the extension there is no instruction set, and pytest passes a placeholder for one.
    chosen = (params[name] for name in fixtures if isinstance(params.get(name), str))
    return next(chosen, "").partition("-")[0]


def pytest_itemcollected(item):
    backend = _backend_of(item)
    inductor = backend == "sase_fast"  # the compile backend that goes on to it
    if inductor or (backend in ways.SMOKE_ONLY and not item.get_closest_marker("smoke")):
        item.add_marker("slow")
    if sys.platform == "win32" and item.get_closest_marker("posix"):
        item.add_marker(pytest.mark.skip("it needs POSIX"))


def pytest_collection_modifyitems(config, items):
    gc.freeze()  # or every full collection walks through all of torch
    if names := config.getoption("--backends"):
        chosen = set(names.split(","))
        chosen |= set(ways.INSTRUCTION_SETS) if "cpp" in chosen else set()
        fixtures = "backend", "kernel", "isa"  # the last is the GEMM's
        items[:] = [item for item in items if _backend_of(item, fixtures) in chosen]


def pytest_ignore_collect(collection_path, config):
    """A run for some backends must not need what the other files import."""
    if config.getoption("--backends") and collection_path.name.startswith("test_"):
        source = collection_path.read_text("utf-8")
        return not re.search(r"def \w+\(\s*(request, )?(backend|kernel|isa|cuda)\b", source) or None
    return None


@pytest.fixture(params=ways.EVERY)
def backend(request, monkeypatch):
    """Every backend, instruction set and route."""
    with ways.selected(request.param, monkeypatch) as it:
        yield it


@pytest.fixture(params=ways.KERNELS)
def kernel(request, monkeypatch):
    """Each kernel on each of its routes, for what does not depend on the instruction set."""
    with ways.selected(request.param, monkeypatch) as it:
        yield it


@pytest.fixture(autouse=True)
def _fresh_torch():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(False)  # threads that poison memory at once can leave it on


@pytest.fixture(autouse=True)
def amx():
    """The dtypes for which routes take this CPU to have AMX: none, until a test adds one."""
    AMX_DTYPES.clear()
    yield AMX_DTYPES
    if AMX_DTYPES:
        AMX_DTYPES.clear()
        PLANS.clear()


@pytest.fixture
def python(tmp_path):
    """Runs another Python in the test's folder."""

    def run(*args):
        # pytest-benchmark switches itself off where it sees an xdist worker's variables.
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        command = [sys.executable, *map(str, args)]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


@pytest.fixture
def always_bfloat16(monkeypatch):
    """The pooling multiplies in bfloat16, by a model of the instruction if the CPU lacks it."""
    monkeypatch.setattr("sase_fast._ops.pool.launchers.cpp.always_bfloat16", True)
    PLANS.clear()  # launches hold that setting
    yield
    PLANS.clear()
