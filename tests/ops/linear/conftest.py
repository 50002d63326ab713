import pytest
import ways

from sase_fast._ops.linear import call, kernel


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernel's passes, as they run on any size. What they leave out holds NaN."""
    monkeypatch.setattr(call, "MIN_WORK", (0, 0))
    return ways.recorded_passes(kernel, monkeypatch)


@pytest.fixture(params=ways.INSTRUCTION_SETS)
def isa(request, monkeypatch, launches):
    """Each instruction set. It is an error if the kernel then never runs."""
    monkeypatch.setenv("SASE_FAST_ISA", request.param)
    yield request.param
    assert launches


@pytest.fixture
def override(monkeypatch):
    return lambda **choices: monkeypatch.setattr(kernel, "overrides", kernel.Overrides(**choices))
