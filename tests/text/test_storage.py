"""A model's folder holds a whole model, whatever happens to a save or a run."""

import os
import re
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch
from commands import fails, says, succeeds
from texts import SAMPLE, tiny

from sase_fast._files import replacing
from sase_fast.text import TextModel
from sase_fast.text._trainer import Trainer


def same(model, folder):
    stored = TextModel.load(folder).network.state_dict()
    return all(torch.equal(stored[name], t) for name, t in model.network.state_dict().items())


def kinds(folder):
    return sorted(path.suffix for path in Path(folder).iterdir())


@pytest.mark.parametrize("renames", [0, 1])
def test_an_interrupted_save_leaves_the_earlier_model(tmp_path, monkeypatch, renames):
    first, second, done, rename = tiny(), tiny(1, hops=3), [], Path.replace
    first.save(tmp_path)

    def interrupted(*args):
        if len(done) == renames:
            raise KeyboardInterrupt
        done.append(rename(*args))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupted)
        with pytest.raises(KeyboardInterrupt):
            second.save(tmp_path)
    assert same(first, tmp_path)
    second.save(tmp_path)
    assert same(second, tmp_path)
    assert kinds(tmp_path) == [".json", ".safetensors"]


def test_foreign_newer_and_damaged_folders(tmp_path):
    tiny().save(tmp_path)
    next(tmp_path.glob("weights*")).write_bytes(b"cut")
    assert "damaged" in fails("predict", tmp_path, SAMPLE)
    description = tmp_path / "model.json"
    description.write_text(description.read_text().replace('"format": 2', '"format": 3'))
    assert "format 3" in fails("predict", tmp_path, SAMPLE)
    description.write_text("{}")
    assert "not written by sase-fast" in fails("train", SAMPLE, "--out", tmp_path)
    assert description.read_text() == "{}"


def test_saves_and_loads_at_the_same_time():
    models = [tiny(seed) for seed in range(3)]
    models[0].save("m")

    def save_and_load(model):
        for _ in range(30):
            model.save("m")
            TextModel.load("m")

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(save_and_load, models))
    assert any(same(model, "m") for model in models)
    assert kinds("m") == [".json", ".safetensors"]


@pytest.mark.posix
def test_a_private_model_stays_private():
    tiny().save("m")
    for path in Path("m").iterdir():
        path.chmod(0o600)
    tiny(1).save("m")
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("m").iterdir()} == {0o600}


@pytest.fixture
def nan_in_epoch_3(monkeypatch):
    """The sample is one batch."""
    step, steps = Trainer.step, []

    def spoiled(trainer, *rest):
        steps.append(None)
        if len(steps) == 3:
            trainer.live.encoder.embedding.weight.data.fill_(torch.nan)
        return step(trainer, *rest)

    monkeypatch.setattr(Trainer, "step", spoiled)


@pytest.mark.parametrize("dev", [(), ("--dev", SAMPLE)])
def test_a_later_nan_leaves_the_best_model(request, dev):
    succeeds("train", SAMPLE, *dev, "--epochs", 2, "--out", "two")
    request.getfixturevalue("nan_in_epoch_3")
    message = fails("train", SAMPLE, *dev, "--out", "m")
    assert "diverged in epoch 3" in message
    assert "its best model is in m\n" in message
    assert same(TextModel.load("two"), "m")


def test_an_earlier_model_gives_way_only_to_a_finished_run(request):
    earlier = tiny()
    earlier.save("m")
    request.getfixturevalue("nan_in_epoch_3")
    assert f"its best model is in m{os.sep}unfinished-1\n" in fails("train", SAMPLE, "--out", "m")
    assert same(earlier, "m")
    unfinished = TextModel.load("m/unfinished-1")

    assert f"is kept in m{os.sep}unfinished-2" in says("train", SAMPLE, "--epochs", 1, "--out", "m")
    assert TextModel.load("m").labels == ["bad", "good"]
    assert same(unfinished, "m/unfinished-1")
    assert not Path("m/unfinished-2").exists()


def test_a_run_whose_place_was_taken_keeps_its_best(monkeypatch):
    succeeds("train", SAMPLE, "--epochs", 1, "--out", "one")
    other, step = tiny(), Trainer.step

    def overtaken(*arguments):
        if Path("m").exists():
            other.save("m")
            assert same(TextModel.load("one"), "m/unfinished-1")  # so it may be killed now
            raise OSError("stopped")
        return step(*arguments)

    monkeypatch.setattr(Trainer, "step", overtaken)
    assert f"its best model is in m{os.sep}unfinished-1\n" in fails("train", SAMPLE, "--out", "m")
    assert same(other, "m")
    assert same(TextModel.load("one"), "m/unfinished-1")


def test_a_finished_model_is_not_taken_for_a_runs_own(monkeypatch):
    """Though it has the same weights."""
    succeeds("train", SAMPLE, "--epochs", 1, "--out", "one")
    with at_step(monkeypatch, {2: lambda: TextModel.load("one").save("m"), 4: stop}):
        fails("train", SAMPLE, "--out", "m")
    assert same(TextModel.load("one"), "m")


def test_a_save_clears_what_killed_saves_have_left():
    tiny().save("m")
    Path("m/unfinished-1").mkdir()
    left = f".{'a' * 32}.tmp", f"weights-{'0' * 16}.safetensors"
    users = {"notes.tmp", ".mine.tmp", "weights-old.safetensors"}
    for path in (*left, *users, *(f"unfinished-1/{name}" for name in left)):
        Path("m", path).write_text("x")
    tiny(1).save("m")
    assert not any(Path("m", name).exists() for name in left)
    succeeds("train", SAMPLE, "--epochs", 1, "--out", "m")
    (weights,) = set(os.listdir("m")) - users - {"model.json"}
    assert users < set(os.listdir("m"))
    assert weights in Path("m/model.json").read_text()


def test_a_save_leaves_an_output_that_is_being_written():
    tiny().save("m")
    with replacing(Path("m/out.npy")) as file:
        file.write(b"new")
        tiny(1).save("m")
        with replacing(Path("m/out.npy")):
            pass
    assert Path("m/out.npy").read_bytes() == b"new"


@pytest.mark.slow
def test_an_output_clears_its_killed_drafts(python):
    writing = "w = replacing(Path('out')); w.__enter__(); os._exit(0)"
    imports = "import os; from pathlib import Path; from sase_fast._files import replacing"
    python("-c", f"{imports}; os.chdir({os.getcwd()!r}); {writing}")
    assert kinds(".") == [".tmp"]
    with replacing(Path("out")):
        pass
    assert os.listdir() == ["out"]


def stop():
    raise OSError("stopped")


@contextmanager
def at_step(monkeypatch, actions):
    step, steps = Trainer.step, count(1)

    def watched(*arguments):
        actions.get(next(steps), list)()
        return step(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", watched)
        yield


def stored(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("dev", [(), ("--dev", "opposite.csv")])
def test_a_resumed_run_ends_as_an_unbroken_one(monkeypatch, dev):
    """On the opposite labels, an early epoch is the best."""
    swapped = {"good": "bad", "bad": "good"}
    rows = re.sub(r"\b(good|bad)\b", lambda word: swapped[word[0]], SAMPLE.read_text())
    Path("opposite.csv").write_text(rows)
    command = "train", SAMPLE, *dev, "--batch-size", 8, "--learning-rate", 0.01, "--epochs", 8
    assert "kept epoch 8" not in says(*command, "--out", "whole")
    with at_step(monkeypatch, {6: stop}):
        assert "--resume goes on" in fails(*command, "--out", "m")
    with at_step(monkeypatch, {22: stop}):
        assert "after epoch 1" in fails(*command, "--out", "m", "--resume")
    printed = says(*command, "--out", "m", "--resume")
    assert re.findall(r"^epoch (\d)", printed, re.MULTILINE) == ["7", "8"]
    assert stored("m") == stored("whole")
    assert "no interrupted run" in fails(*command, "--out", "m", "--resume")


def test_only_the_same_run_is_resumed(monkeypatch):
    Path("other.csv").write_text(SAMPLE.read_text().replace("good", "fine"))
    Path("v.txt").write_text("the" + " 1" * 100)
    resume = "train", "--out", "m", "--resume"

    def meanwhile():
        assert "is of a run that is still going" in fails(*resume, SAMPLE)
        stop()

    with at_step(monkeypatch, {3: meanwhile}):
        fails("train", SAMPLE, "--out", "m")
    before = stored("m/unfinished-1")
    for change, cause in (
        (["other.csv"], "the training data differs"),
        ([SAMPLE, "--dev", SAMPLE], "the dev data differs"),
        ([SAMPLE, "--vectors", "v.txt"], "the vectors file differs"),
        ([SAMPLE, "--hops", 2], "hops was 4, and is now 2"),
        ([SAMPLE, "--seed", 1], "seed was 0, and is now 1"),
        ([SAMPLE, "--epochs", 1], "has finished 2 epochs"),
    ):
        assert cause in fails(*resume, *change)
    assert stored("m/unfinished-1") == before
    state = before["resume.pt"]
    for damaged in (state[:999], state[:100_000] + bytes(999) + state[100_999:]):
        Path("m/unfinished-1/resume.pt").write_bytes(damaged)
        assert "resume.pt is damaged" in fails(*resume, SAMPLE)

    Path("m/unfinished-1/resume.pt").write_bytes(before["resume.pt"])
    succeeds(*resume, SAMPLE, "--epochs", 7)
    succeeds("train", SAMPLE, "--epochs", 7, "--out", "whole")
    assert stored("m") == stored("whole")


def test_the_same_model_again_over_read_only_weights():
    tiny().save("m")
    next(Path("m").glob("weights*")).chmod(0o444)
    tiny().save("m")
    assert same(tiny(), "m")


def test_the_profiler_does_not_write_over_a_model():
    tiny().save("m")
    assert "part of a saved model" in fails("profile", "--json", "m/model.json")


@pytest.mark.parametrize("rate", [1e6, 1e30])
def test_a_run_that_diverges_at_once_saves_nothing(rate):
    assert "diverged" in fails("train", SAMPLE, "--learning-rate", rate, "--out", "m")
    assert not Path("m").exists()


def training(epochs):
    """A run in another process, once its first epoch is over."""
    arguments = ["train", str(SAMPLE), "--epochs", str(epochs), "--out", "m"]
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job does not
    command = [sys.executable, "-m", "sase_fast", *arguments]
    first = heed_ctrl_c if os.name == "posix" else None
    run = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=first)
    assert any(line.startswith("epoch 1/") for line in run.stderr)
    return run


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM", "SIGKILL"])
@pytest.mark.parametrize("place", ["m", "m/unfinished-1"])
@pytest.mark.posix
def test_a_stopped_run_leaves_its_best_model(stop, place):
    earlier = tiny()
    if place != "m":
        earlier.save("m")
    with training(epochs=100_000) as run:
        os.kill(run.pid, getattr(signal, stop))
        rest = run.stderr.read()
    assert run.returncode
    assert "Traceback" not in rest
    assert stop != "SIGINT" or f"its best model is in {place}\n" in rest
    assert TextModel.load(place).labels == ["bad", "good"]
    assert place == "m" or same(earlier, "m")
    epochs = 1 + torch.load("m/unfinished-1/resume.pt")["training"]["epoch"]
    succeeds("train", SAMPLE, "--epochs", epochs, "--out", "m", "--resume")
    succeeds("train", SAMPLE, "--epochs", epochs, "--out", "whole")
    assert stored("m") == stored("whole")


@pytest.mark.slow
def test_a_closed_pipe_does_not_stop_a_run():
    with training(epochs=30) as run:
        run.stderr.close()
    assert run.returncode == 0
    succeeds("train", SAMPLE, "--epochs", 30, "--out", "whole")
    assert succeeds("evaluate", "m", SAMPLE) == succeeds("evaluate", "whole", SAMPLE)
