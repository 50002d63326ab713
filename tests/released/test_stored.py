"""What users stored with a release opens whole, and gives the answers that it gave then."""

import copy
import json
import pickle
import runpy
from pathlib import Path

import pytest
import torch
import uses
from commands import succeeds
from safetensors.torch import load_file
from torch.testing import assert_close

from sase_fast import LSTM, StructuredSelfAttention
from sase_fast._profiler.baseline import Baseline
from sase_fast.text import Settings, TextModel

HERE = Path(__file__).parent
BENCH = HERE.parents[1] / "bench"
RELEASES = [path.parent for path in sorted(HERE.glob("*/answers.pt"))]


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def answers(release):
    return torch.load(release / "answers.pt", weights_only=True)


def unpickled(release, name):
    return pickle.loads((release / f"{name}.pickle").read_bytes())


def test_a_state_dict(release, answers):
    pool = StructuredSelfAttention(6, 5, 4, bias=True, gated=True, activation="relu")
    pool.load_state_dict(torch.load(release / "state_dict.pt", weights_only=True))
    assert_close(uses.module(pool), answers["module"])


@pytest.mark.parametrize("name", uses.PICKLES)
def test_a_pickle_gives_its_answers_and_can_be_stored_again(release, answers, name):
    if name not in answers:
        pytest.skip("this release could not store one")
    stored = unpickled(release, name)
    for value in (pickle.loads(pickle.dumps(stored)), copy.deepcopy(stored), stored):
        assert repr(value)
        assert_close(uses.PICKLES[name](value), answers[name])


def test_a_pickled_module_keeps_its_options(release):
    pool = unpickled(release, "module")
    assert pool.extra_repr() == "activation='relu', hidden_dropout=0.25, recompute=True"
    assert not torch.equal(pool(uses.tokens()), pool(uses.tokens()))  # it was training


def test_pickled_records(release):
    settings = unpickled(release, "settings")
    assert (type(settings), settings.head, settings.hops) == (Settings, "pruned", 2)
    assert "funny" in str(unpickled(release, "heatmap"))
    assert str(unpickled(release, "pooler")).startswith("model.py:")


@pytest.mark.parametrize("kind", ["mask", "lengths", "cu_seqlens"])
def test_an_exported_program_and_its_gradients(release, answers, kind):
    program = torch.export.load(release / f"{kind}.pt2")
    assert "sase_fast.pool" in str(program.graph)
    assert_close(uses.program(program.module(), kind), answers[kind])
    compiled = torch.compile(program.module(), backend="aot_eager")
    assert_close(uses.program(compiled, kind), answers[kind])


def test_the_first_op_with_dropout_and_values():
    arguments, expected = torch.load(HERE / "a030d87/answers.pt", weights_only=True)["forward"]
    assert_close(list(torch.ops.sase_fast.pool(*arguments)[: len(expected)]), expected)


@pytest.mark.parametrize("cache", sorted(HERE.glob("*/cache")), ids=lambda path: path.parent.name)
def test_a_gpus_tuning_is_found_and_read_whole(cache, monkeypatch):
    tuning = pytest.importorskip("sase_fast.kernels.launch.tuning")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    (file,) = cache.glob("*/*.json")
    stored, (tiles, thresholds) = json.loads(file.read_bytes()), tuning.load(uses.CARD)
    assert {kind: row._asdict() for kind, row in tiles.items()} == stored["tiles"]
    assert thresholds._asdict() == stored["thresholds"]


def test_a_text_model(release, answers):
    assert_close(uses.text_model(TextModel.load(release / "text-model")), answers["text-model"])


def test_an_encoder_takes_the_state_dict_of_its_two_former_lstms(release, answers):
    (file,) = release.glob("text-model/*.safetensors")
    stored, model = load_file(file), TextModel.load(release / "text-model")
    for parameter in model.network.parameters():
        parameter.data.zero_()
    torch.nn.Sequential(model.network).load_state_dict({f"0.{k}": t for k, t in stored.items()})
    assert_close(uses.text_model(model), answers["text-model"])


def test_a_pickled_encoder_gets_todays_layer(release):
    encoder = unpickled(release, "encoder")
    assert [name for name, _ in encoder.named_children()] == [
        "embedding",
        "dropout",
        "lstm",
        "pool",
    ]
    assert type(encoder.lstm) is LSTM
    assert_close(
        uses.network(encoder.double()),
        uses.network(encoder.float()),
        check_dtype=False,
        rtol=1e-4,
        atol=1e-5,
    )


def test_a_text_model_splits_and_folds_words_as_it_did():
    expected = json.loads((HERE / "text-1.json").read_bytes())
    got = TextModel.load(HERE / "text-1").probabilities(expected["texts"])
    assert_close(got, torch.tensor(expected["probabilities"]))


def layout(value, path=""):
    """Every path through a JSON value, with the type at its end."""
    if isinstance(value, dict):
        return {entry for key, inner in value.items() for entry in layout(inner, f"{path}/{key}")}
    if isinstance(value, list):
        return {entry for inner in value for entry in layout(inner, f"{path}[]")}
    return {(path, type(value).__name__)}


def test_a_profile_still_reads_and_todays_has_all_its_fields(release, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCH)  # tables.py imports its neighbours
    stored = json.loads((release / "profile.json").read_bytes())
    (run,) = stored["runs"]
    threshold = Baseline(release / "profile.json").threshold(run)
    assert threshold.baseline == run["timings"]["eager"]["ratio"]
    assert "| training |" in runpy.run_path(str(BENCH / "tables.py"))["timings"](stored["runs"])

    sizes = "--batch=2", "--length=9", "--input-dim=8", "--attention-dim=8", "--hops=2"
    succeeds("profile", *sizes, "--train", "--rounds=1", "--json", tmp_path / "today.json")
    today = json.loads((tmp_path / "today.json").read_bytes())
    assert today["format"] == stored["format"]
    assert layout(stored["runs"]) <= layout(today["runs"])


@pytest.mark.slow
def test_a_benchmark_baseline_is_compared_with_a_run_of_today(release, tmp_path, python):
    baseline = json.loads((release / "baseline.json").read_bytes())
    # The check refuses a baseline from other hardware, so this one is moved to the machine at hand.
    isa = f"({succeeds('info').split('instruction set')[1].split()[0]})"
    for benchmark in baseline["benchmarks"]:
        setting = benchmark["extra_info"]["setting"]
        setting["backend"] = f"{setting['backend'].split()[0]} {isa}"
        setting["threads"] = torch.get_num_threads()
        benchmark["extra_info"]["ratios"]["eager"] /= 1000
    (tmp_path / "before.json").write_text(json.dumps(baseline))
    done = python(BENCH / "check.py", "before.json", "--shrink", "--rounds=1", "-k=gated and train")
    assert (done.returncode, done.stdout.count("ok: ")) == (0, 1), done.stderr
