"""`make bench-check`."""

import json
import runpy
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "bench"


def benchmark(speedup, **more):
    return {"format": 1, "ratios": {"eager": speedup}, "setting": {"threads": 2}} | more


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Its exit status, for a baseline's entry and for the speed-ups of today's attempts."""
    monkeypatch.chdir(tmp_path)
    main = runpy.run_path(str(BENCH / "check.py"))["main"]

    def run(before, speedups, *options):
        entry = {"name": "a", "extra_info": before}
        Path("before.json").write_text(json.dumps({"benchmarks": [entry]}))
        monkeypatch.setitem(main.__globals__, "run", lambda *_: {"a": benchmark(speedups.pop(0))})
        return main(["before.json", *options])

    return run


@pytest.mark.parametrize(
    ("before", "speedups", "fell"),
    [
        (benchmark(2), [1.7], False),
        (benchmark(2), [1, 1, 2], False),  # two disturbed attempts
        (benchmark(2, eager_rounds=[1.5, 1.5, 2, 2, 2]), [1.5], False),  # a lucky baseline
        (benchmark(2, eager_rounds=[2] * 5), [1.6, 1.6, 1.6], True),
    ],
)
def test_only_a_lasting_fall_fails(check, capsys, before, speedups, fell):
    assert check(before, left := list(speedups)) == fell
    assert ("REGRESSION" in capsys.readouterr().out) == fell
    assert not left


@pytest.mark.parametrize(
    ("before", "options", "message"),
    [
        (benchmark(2, setting={"threads": 4}), [], "and its baseline as"),
        (benchmark(2, format=2), [], "has format 2"),
        (benchmark(2, ratios={}), [], "without the eager peer"),
        (benchmark(0), [], "cannot read"),
        (benchmark(2), ["--out", "before.json"], "would be overwritten"),
    ],
)
def test_refusals(check, before, options, message):
    with pytest.raises(SystemExit, match=message):
        check(before, [2], *options)


@pytest.mark.slow
def test_the_benchmarks_run_and_a_regression_is_measured_again(tmp_path, python):
    options = "--shrink", "--rounds=2", "-k", "ragged or gated"
    done = python("-m", "pytest", BENCH, *options, "--benchmark-json=before.json")
    assert done.returncode == 0, done.stdout
    result = json.loads((tmp_path / "before.json").read_bytes())
    for entry, factor in zip(result["benchmarks"], [1000, 0.001, 0.001, 0.001], strict=True):
        assert len(entry["extra_info"]["eager_rounds"]) == 2
        entry["extra_info"]["ratios"]["eager"] *= factor
    (tmp_path / "before.json").write_text(json.dumps(result))
    done = python(BENCH / "check.py", "before.json", *options)
    assert (done.returncode, done.stdout.count("REGRESSION")) == (1, 1)
    assert done.stdout.count("1 passed") == 2
