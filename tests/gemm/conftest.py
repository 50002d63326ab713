import pytest
import ways


@pytest.fixture(params=ways.INSTRUCTION_SETS)
def isa(request, monkeypatch):
    monkeypatch.setenv("SASE_FAST_ISA", request.param)
    return request.param
