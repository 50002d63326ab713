import importlib.util
import os
import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field

import interpreter
import pytest
import replay
import torch

import sase_fast
from sase_fast import _backends, _ops, _reference

GPU = torch.cuda.is_available()
TRITON = importlib.util.find_spec("triton") is not None
if TRITON and not GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    interpreter.speed_up()

BACKENDS = ["reference", "generic", "avx2", "avx512", "triton"]


def pytest_addoption(parser):
    parser.addoption("--backends", help=f"only the tests of some of {','.join(BACKENDS)}")
    parser.addoption("--shard", default="0/1", help="i/n: every nth test, from the ith on")
    parser.addoption("--replay", help="a command that stands in for the generic C++ build")


def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("--backends"):
        items[:] = [
            item
            for item in items
            if hasattr(item, "callspec")
            and {item.callspec.params.get(name) for name in ("backend", "kernel")}
            & set(chosen.split(","))
        ]
    first, step = map(int, config.getoption("--shard").split("/"))
    items[:] = items[first::step]


def pytest_ignore_collect(collection_path, config):
    """A run for some backends must not need what the other files import."""
    if config.getoption("--backends") and collection_path.name.startswith("test_"):
        return not re.search(r"\((backend|kernel)\b", collection_path.read_text("utf-8")) or None
    return None


@dataclass
class Backend:
    name: str
    device: str
    calls: Counter = field(default_factory=Counter)

    @property
    def interpreted(self):
        return self.name == "triton" and self.device == "cpu"

    def pool(self, *args, **options):
        return sase_fast.attention_pool(*args, backend=self.name, **options)

    def module(self, *args, **options):
        options |= {"backend": self.name, "device": self.device}
        return sase_fast.StructuredSelfAttention(*args, **options)

    def tensor(self, data, **options):
        return torch.tensor(data, device=self.device, **options)

    def randn(self, *shape, **options):
        return torch.randn(*shape, device=self.device, **options)


def _poisoned(allocate):
    """Fresh buffers hold NaN, so whatever a kernel fails to write shows."""

    def wrapper(*args):
        tensors = allocate(*args)
        for t in tensors:
            if type(t) is torch.Tensor:
                t.fill_(torch.nan)
        return tensors

    return wrapper


def _select(request, monkeypatch):
    choice = request.param
    name = choice if choice in ("reference", "triton") else "cpp"
    backend = Backend(name, "cuda" if name == "triton" and GPU else "cpu")
    if name == "triton" and not TRITON:
        pytest.skip("Triton is not installed")
    if name == "cpp":
        from sase_fast import _C, _cpp

        choice = _C.instruction_sets()[-1] if choice == "cpp" else choice
        if choice not in _C.instruction_sets():
            pytest.skip(f"this CPU has no {choice}")
        monkeypatch.setenv("SASE_FAST_ISA", choice)
        assert _C.instruction_set() == choice
        if command := request.config.getoption("--replay"):
            monkeypatch.setattr(_cpp, "_run", replay.runner(command))

    def count(owner, attribute):
        original = getattr(owner, attribute)

        def counted(*args):
            backend.calls[attribute] += 1
            return original(*args)

        monkeypatch.setattr(owner, attribute, counted)

    if name != "reference":
        count(_backends.launcher(name), "forward")
        count(_backends.launcher(name), "backward")
    else:
        count(_reference, "pool")
    for allocate in ("_outputs", "_gradients"):
        monkeypatch.setattr(_ops, allocate, _poisoned(getattr(_ops, allocate)))
    yield backend
    assert backend.calls, f"backend {name} never ran"


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Every backend and instruction set. A test fails if the one it was given did not run."""
    yield from _select(request, monkeypatch)


@pytest.fixture(params=["cpp", "triton"])
def kernel(request, monkeypatch):
    """The two kernels, for what does not depend on the instruction set."""
    yield from _select(request, monkeypatch)


@pytest.fixture(autouse=True)
def _fresh_torch():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def python(tmp_path):
    """Runs another Python in the test's folder."""

    def run(*args):
        # pytest-benchmark switches itself off where it sees an xdist worker's variables.
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        command = [sys.executable, *map(str, args)]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run
