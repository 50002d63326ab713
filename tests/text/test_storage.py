"""A model's folder holds a whole model, whatever happens to a save or a run."""

import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from commands import fails, says, succeeds
from texts import SAMPLE, tiny

from sase_fast.text import TextModel, _training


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
    step, steps = _training.step, []

    def spoiled(network, *rest):
        steps.append(None)
        if len(steps) == 3:
            network.encoder.embedding.weight.data.fill_(torch.nan)
        return step(network, *rest)

    monkeypatch.setattr(_training, "step", spoiled)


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


def test_a_run_whose_place_was_taken_saves_its_best_again(monkeypatch):
    succeeds("train", SAMPLE, "--epochs", 1, "--out", "one")
    other, step = tiny(), _training.step

    def overtaken(*arguments):
        if Path("m").exists():
            other.save("m")
            raise OSError("stopped")
        return step(*arguments)

    monkeypatch.setattr(_training, "step", overtaken)
    assert f"its best model is in m{os.sep}unfinished-1\n" in fails("train", SAMPLE, "--out", "m")
    assert same(other, "m")
    assert same(TextModel.load("one"), "m/unfinished-1")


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


@pytest.mark.slow
def test_a_closed_pipe_does_not_stop_a_run():
    with training(epochs=30) as run:
        run.stderr.close()
    assert run.returncode == 0
    succeeds("train", SAMPLE, "--epochs", 30, "--out", "whole")
    assert succeeds("evaluate", "m", SAMPLE) == succeeds("evaluate", "whole", SAMPLE)
