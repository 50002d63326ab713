"""`sase-fast profile --baseline`, on a clock that the tests set."""

import itertools
import json
from pathlib import Path

import pytest
from commands import fails, succeeds
from typer.testing import CliRunner

from sase_fast._cli import app
from sase_fast._profiler import timing
from sase_fast._profiler.peers import OURS

CASE = "profile", "--batch=2", "--length=9", "--input-dim=8", "--attention-dim=8", "--hops=2"
RELEASED = Path(__file__).parents[1] / "released/a030d87/profile.json"


@pytest.fixture
def taking(monkeypatch):
    """Sets eager's seconds, and ours round by round."""

    def set_times(eager, ours):
        ours = itertools.cycle(ours)

        def sample(timer, name):
            timer.samples[name].append(next(ours) if name == OURS else eager)

        monkeypatch.setattr(timing.InterleavedTimer, "sample", sample)

    return set_times


@pytest.mark.parametrize(
    ("before", "eager", "ours", "fell"),
    [
        ([1], 2, [1], False),
        ([1], 6, [3], False),  # a slower day
        ([1], 2, [1.15], False),
        ([1], 2, [1, 9, 1, 1, 9], False),  # some disturbed rounds
        ([1], 2, [9] * 10 + [1] * 5, False),  # two disturbed attempts
        ([1, 1, 1, 1.3, 1.3], 2, [1.3], False),  # a lucky baseline
        ([1], 2, [1.25], True),
        ([1], 1, [0.7], True),  # a faster day does not hide it
    ],
)
def test_only_a_lasting_fall_of_the_ratio_fails(taking, before, eager, ours, fell):
    taking(2, before)
    succeeds(*CASE, "--rounds=5", "--json=before.json")
    taking(eager, ours)
    flags = "--rounds=5", "--baseline=before.json", "--json=now.json", "--peers=none"
    result = CliRunner().invoke(app, [*CASE, *flags], catch_exceptions=False)
    assert (result.exit_code, "REGRESSION" in result.stdout) == (int(fell), fell)
    assert json.loads(Path("now.json").read_bytes())["runs"]


def test_a_released_profile_serves(taking, monkeypatch):
    (run,) = json.loads(RELEASED.read_bytes())["runs"]
    monkeypatch.setattr("torch.get_num_threads", lambda: run["threads"])
    taking(run["timings"]["eager"]["ratio"], [1])
    assert "ok: " in succeeds(*CASE, "--train", "--baseline", RELEASED)


@pytest.mark.parametrize(
    ("recorded", "now", "message"),
    [
        ([], ["--train"], "mode=forward, not train"),
        ([], ["--hops=3"], "r=2, not 3"),
        ([], ["--padding=0.5"], "tokens=18, not 8"),
        (["--activation=relu"], [], "activation=relu, not tanh"),
        (["--peers=none"], [], "without the eager peer"),
        ([], ["--json=before.json"], "it is an input of this command"),
    ],
)
def test_another_case_is_not_compared(taking, recorded, now, message):
    taking(2, [1])
    succeeds(*CASE, *recorded, "--json=before.json")
    assert message in fails(*CASE, *now, "--baseline=before.json")


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', '{"benchmarks": []}'])
def test_another_file_is_refused(text):
    Path("before.json").write_text(text)
    assert "no result of `profile --json`" in fails(*CASE, "--baseline=before.json")
