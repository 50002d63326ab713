import pytest

from sase_fast._profiler import timing


@pytest.fixture(autouse=True)
def _quickly(monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "BURST", 1e-4)
    monkeypatch.chdir(tmp_path)
