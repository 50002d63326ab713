"""One way to run the layer: a backend, an instruction set and a route."""

import importlib.util
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
import torch

import sase_fast
from sase_fast._ops.pool import kernel, reference, routes
from sase_fast._ops.pool.launchers import cpp

GPU = torch.cuda.is_available()
TRITON = importlib.util.find_spec("triton") is not None
INSTRUCTION_SETS = [] if cpp.obstacle(torch.device("cpu")) else cpp.extension.instruction_sets()


def on_both_routes(*names):
    return [choice for name in names for choice in (name, f"{name}-split")]


CPP = on_both_routes(*INSTRUCTION_SETS)
EVERY = ["reference", *CPP, *on_both_routes("triton")]
KERNELS = on_both_routes("cpp", "triton")
# On these, `make test` runs the tests that are marked "smoke", and `make test-slow` the others.
SMOKE_ONLY = {*INSTRUCTION_SETS[:-1], *([] if GPU else ["triton"])}


@dataclass
class Backend:
    name: str
    device: str
    route: str
    ran: set = field(default_factory=set)  # the routes that calls took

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


def poisoned(function):
    """All memory that it allocates starts as NaN, so whatever a kernel fails to write shows."""

    def wrapper(*args, **options):
        before = torch.are_deterministic_algorithms_enabled()
        torch.use_deterministic_algorithms(True, warn_only=True)  # which makes empty() fill
        try:
            return function(*args, **options)
        finally:
            torch.use_deterministic_algorithms(before)

    return wrapper


def recorded_passes(module, monkeypatch):
    """A list that gets the names of a kernel's passes as they run, poisoned."""
    ran = []

    def recorded(name):
        run = poisoned(getattr(module, name))
        return lambda *args, **options: (ran.append(name), run(*args, **options))[1]

    for name in ("forward", "backward"):
        monkeypatch.setattr(module, name, recorded(name))
    return ran


def _use_instruction_set(name, monkeypatch):
    if not INSTRUCTION_SETS:
        pytest.skip("the extension is not built")
    name = INSTRUCTION_SETS[-1] if name == "cpp" else name
    monkeypatch.setenv("SASE_FAST_ISA", name)
    assert cpp.extension.instruction_set() == name


def _record_routes(backend, monkeypatch):
    forward, pool = kernel.forward, reference.pool

    def kernel_forward(prepared, x, *args, **options):
        assert prepared.options.backend == backend.name
        backend.ran.add(routes.SPLIT if x.w1 is None else routes.FUSED)
        return forward(prepared, x, *args, **options)

    def reference_pool(*args):
        backend.ran.add(routes.PLAIN)
        return pool(*args)

    monkeypatch.setattr(kernel, "forward", poisoned(kernel_forward))
    monkeypatch.setattr(kernel, "backward", poisoned(kernel.backward))
    if backend.name == "reference":
        monkeypatch.setattr(reference, "pool", reference_pool)


@contextmanager
def selected(choice, monkeypatch):
    """`choice` is from EVERY or KERNELS. It is an error if no call then takes its route."""
    base, _, route = choice.partition("-")
    name = base if base in ("reference", "triton") else "cpp"
    route = routes.PLAIN if name == "reference" else route or routes.FUSED
    if name == "triton" and not TRITON:
        pytest.skip("Triton is not installed")
    if name == "cpp":
        _use_instruction_set(base, monkeypatch)

    backend = Backend(name, "cuda" if name == "triton" and GPU else "cpu", route)
    _record_routes(backend, monkeypatch)
    with routes.force(route):
        yield backend
    assert route in backend.ran, f"the {route} route of {name} never ran"
