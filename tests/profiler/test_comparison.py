"""sase_fast.compare sees a difference where there is one, and leaves the model as it was."""

import copy
import random
import runpy
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from drawing import quick_and_slow
from small_models import Bag, ByIndex, FailsWhenCompiled, Packed, PerChannel
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sase_fast
from sase_fast._fuser.fused_call import FusedCall
from sase_fast._optimize import plan
from sase_fast._profiler import agreement, comparison, layer_shares

WHOLE_MODELS = runpy.run_path(str(Path(__file__).parents[2] / "bench/models.py"))["MODELS"]


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch):
    monkeypatch.setattr(comparison, "ROUNDS", 1)
    monkeypatch.setattr(layer_shares, "SECONDS", 0)
    monkeypatch.setattr(plan, "MIN_WORK", 1)


@dataclass
class Output:
    logits: torch.Tensor
    more: dict


class Model(nn.Module):
    def __init__(self, returns_scores=True):
        super().__init__()
        self.returns_scores = returns_scores
        self.rnn = nn.GRU(6, 6, 2, batch_first=True, dropout=0.5)
        self.score = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Dropout(), nn.Linear(5, 1))
        self.norm, self.head = nn.BatchNorm1d(6), nn.Linear(6, 3)

    def forward(self, x, mask):
        h = self.rnn(x)[0]
        s = self.score(h).masked_fill(~mask[:, :, None], -1e9)
        m = nn.functional.dropout(self.norm((s.softmax(1) * h).sum(1)), 0.5, self.training)
        more = {"scores": [s], "name": "any"} if self.returns_scores else {}
        return Output(self.head(m + torch.randn_like(m)), more)


def example():
    return torch.randn(4, 7, 6), torch.arange(7).expand(4, 7) != 2


@pytest.mark.parametrize(
    ("train", "backend"),
    [(False, None), (True, None), (True, "sase_fast_eager"), (True, "sase_fast")],
)
def test_a_model_with_dropout_agrees_and_is_left_as_it_was(train, backend):
    model, (x, mask) = Model(), example()
    model.norm.eval()
    model.head.weight.grad = kept = torch.ones(3, 6)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    found = sase_fast.compare(model, x, mask=mask, train=train, backend=backend)

    assert found.agrees, found
    assert [pooler.fused for pooler in found.poolers] == [True]
    assert {"output.logits", "output.more['scores'][0]"} <= found.errors.keys()
    assert ("gradient of rnn.weight_ih_l0" in found.errors) == train
    assert 0 < found.share < 1 < found.most_gain
    assert all(words in str(found) for words in ("agrees with eager", "at most", "softmax(1)"))
    assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert [name for name, p in model.named_parameters() if p.grad is not None] == ["head.weight"]
    assert model.head.weight.grad is kept
    assert (kept == 1).all()
    assert (model.training, model.norm.training) == (True, False)
    assert (type(model), type(model.rnn), model.rnn.dropout) == (Model, nn.GRU, 0.5)
    assert not any("sase" in name for module in model.modules() for name in vars(module))
    assert (nn.functional.dropout(torch.ones(100)) == 0).any()


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize("train", [False, True])
def test_the_figures_on_a_clock_that_counts_operations(monkeypatch, train):
    """Eager's tanh takes 3 seconds each way, and a later sine and its cosine 1 on both sides."""
    now, costs = [0.0], {"tanh": 3, "tanh_backward": 3, "sin": 1, "cos": 1}
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    aten = torch.library.Library("aten", "IMPL")

    def taking(name):
        def timed(*args):
            now[0] += costs[name]
            out = torch.empty_like(args[0])
            into = "grad_input" if name == "tanh_backward" else "out"
            return getattr(torch.ops.aten, name)(*args, **{into: out})

        return timed

    for name in costs:
        aten.impl(name, taking(name), "CPU")
    h, w1, w2 = torch.randn(3, 7, 6, requires_grad=True), torch.randn(6, 5), torch.randn(5, 2)
    try:
        found = sase_fast.compare(
            lambda h: (((h @ w1).tanh() @ w2).softmax(1).mT @ h).sin(), h, train=train
        )
    finally:
        aten._destroy()
    figures = found.eager_seconds, found.speedup, found.share, found.most_gain
    assert figures == (8 if train else 4, 4, 0.75, 4)


def verdicts(model, **options):
    found = sase_fast.compare(model, *model.example(), **options)
    assert found.agrees, found
    assert sum(layer.share for layer in found.layers) == pytest.approx(1)
    assert all(str(layer) in str(found) for layer in found.layers)
    assert all(layer.sped_up == (layer.reason is None) for layer in found.layers)
    return {layer.kind: layer.reason for layer in found.layers}, found


class Direct(nn.LSTM):
    def forward(self, x):
        return nn.LSTM.forward(self, x)


def hooked():
    model = Bag()
    model.head.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("make", "options", "expected"),
    [
        (Bag, {}, {"input layer": None, "pooling": None}),
        (Packed, {"train": True}, {"LSTM": None, "pooling": None}),
        (lambda: sase_fast.optimize(Packed()), {}, {"LSTM": None, "pooling": None}),
        (lambda: Packed(sase_fast.GRU), {}, {"GRU": "already", "pooling": None}),
        (lambda: Packed(nn.RNN), {}, {"RNN": "stays PyTorch's", "pooling": None}),
        (lambda: Packed(Direct), {}, {"Direct": "cannot reach", "pooling": None}),
        (ByIndex, {}, {"scorer": None, "softmax and sum": "by an index"}),
        (hooked, {}, {"scorer": None, "softmax and sum": "head has a hook"}),
        (PerChannel, {}, {"pooling": "per-channel softmax, as in ECAPA"}),
        (FailsWhenCompiled, {}, {"scorer": None, "softmax and sum": "torch.compile itself fails"}),
        (Bag, {"backend": "sase_fast_eager"}, {"input layer": "optimize", "pooling": None}),
    ],
)
def test_each_layer_is_listed_with_its_reason(make, options, expected):
    reasons, _ = verdicts(make(), **options)
    for kind, words in expected.items():
        assert reasons[kind] is None if words is None else words in reasons[kind], reasons


def test_an_optimised_model_stays_optimised():
    model = sase_fast.optimize(Packed(), precision="tf32")
    before = [(type(module), dict(vars(module))) for module in model.modules()]
    verdicts(model)
    assert [(type(module), vars(module)) for module in model.modules()] == before


def test_a_failure_of_torchs_own_is_told_from_ours(monkeypatch):
    model = FailsWhenCompiled()
    assert "torch.compile itself fails" in verdicts(model)[1].poolers[0].reason
    with pytest.raises(RuntimeError, match=r"torch.compile itself fails.*IndexError"):
        verdicts(model, backend="sase_fast_eager")
    monkeypatch.setattr(FusedCall, "_results", None)
    with pytest.raises(RuntimeError, match=r"a bug in sase-fast \(TypeError"):
        verdicts(Bag(), backend="sase_fast_eager")


@pytest.mark.parametrize("backend", [None, "sase_fast_eager"])
def test_precision_is_passed_on(monkeypatch, backend):
    monkeypatch.setattr("sase_fast._ops.pool.launchers.cpp.always_int16", True)
    errors = [
        max(verdicts(Bag(), backend=backend, precision=name)[1].errors.values())
        for name in ("auto", "tf32")
    ]
    assert errors[0] < errors[1]


@pytest.mark.slow
def test_inductor_keeps_no_code_that_lacks_dropout():
    model, x = nn.Sequential(nn.Dropout()), torch.ones(100, requires_grad=True)
    assert sase_fast.compare(model, x, train=True, backend="sase_fast").agrees
    with torch._inductor.config.patch(fallback_random=True):
        assert (torch.compile(model, backend="sase_fast")(x) == 0).any()


FAULTS = {
    "M": (lambda m, a, s: (m * 1.01, a, s), "output.logits", False),
    "scores beside their fill": (lambda m, a, s: (m, a, s + 0.01), "scores", False),
    "NaN": (lambda m, a, s: (m * torch.nan, a, s), "output.logits", False),
    "a lost gradient": (lambda m, a, s: (m.detach(), a, s), "gradient of", True),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_seen(monkeypatch, fault):
    spoil, name, train = FAULTS[fault]
    # A model that returns its masked scores keeps its own sum.
    model, method = Model(name == "scores"), "_scores" if name == "scores" else "_results"
    sound = getattr(FusedCall, method)
    monkeypatch.setattr(FusedCall, method, lambda *args: spoil(*sound(*args)))
    found = sase_fast.compare(model, *example(), train=train)
    assert not found.agrees
    assert name in next(iter(found.errors))
    assert str(found).startswith("DIFFERS")


def test_a_function_and_whatever_it_uses():
    model, scale, (x, mask) = Model(), torch.ones((), requires_grad=True), example()
    source = x.clone().requires_grad_()
    given, state = source.exp(), random.getstate()

    def loss(x):
        with torch.autocast("cpu", enabled=False):
            logits = checkpoint(lambda x: model(x, mask).logits, x, use_reentrant=True)
        return (logits * scale).square().mean()

    def jittered(x):
        return loss(x) + model.head.bias.sum() + torch.compiler.disable(random.random)()

    found = sase_fast.compare(jittered, given, train=True)
    assert found.agrees, found
    assert {"gradient of input[0]", "gradient of head.weight"} <= found.errors.keys()
    assert (scale.grad, source.grad, model.head.weight.grad) == (None, None, None)
    assert (model.norm.num_batches_tracked, random.getstate()) == (0, state)
    given.sum().backward()


@pytest.mark.parametrize("name", quick_and_slow(*WHOLE_MODELS))
def test_the_whole_models_are_fused_and_agree(name):
    model = WHOLE_MODELS[name]()
    found = sase_fast.compare(model, *model.example(0.04), train=True)
    assert found.agrees, found
    poolings = [layer for layer in found.layers if layer.kind in ("pooling", "scorer")]
    assert poolings
    assert all(layer.sped_up or "too small a share" in layer.reason for layer in poolings), found


class Restless(Model):
    """It changes whatever it can reach."""

    def __init__(self):
        super().__init__()
        self.temperature, self.seen, self.count = 2.0, deque(), torch.zeros(())
        self.generator = torch.Generator()
        self.register_buffer("last", None)
        self.register_buffer("grown", torch.zeros(1))

    @torch.compiler.disable
    def take_notes(self, x):
        self.temperature *= 0.9
        self.seen.append(len(x))
        self.count += 1
        self.last = torch.rand((), generator=self.generator)
        self.grown.resize_(2).fill_(1)
        return x * self.last * self.temperature + self.count

    def forward(self, batch):
        batch["x"] = super().forward(self.take_notes(batch["x"]), batch.pop("mask")).logits
        return torch.distributions.Categorical(logits=batch["x"]), batch


def test_attributes_and_containers_are_left_as_they_were():
    model, (x, mask) = Restless(), example()
    batch = {"x": x, "mask": mask, "names": np.array(["a"]), "hash": 2**64 - 1}
    state = model.generator.get_state()
    found = sase_fast.compare(lambda net, batch: net(batch), model, batch, train=True)
    assert found.agrees, found
    assert {"output[0].logits", "gradient of head.weight"} <= found.errors.keys()
    assert (batch["x"] is x, len(batch)) == (True, 4)
    assert (model.temperature, model.seen, model.count, model.last) == (2.0, deque(), 0, None)
    assert (model.grown.tolist(), model.norm.num_batches_tracked) == ([0], 0)
    assert torch.equal(model.generator.get_state(), state)


def test_autocast_is_judged_at_its_own_precision():
    with torch.autocast("cpu", torch.bfloat16):
        assert sase_fast.compare(Model(), *example()).agrees


def test_a_model_with_nothing_to_fuse():
    found = sase_fast.compare(sase_fast.StructuredSelfAttention(6, 5, 2), example()[0], train=True)
    assert (found.agrees, found.poolers, found.share) == (True, [], 0)
    assert "nothing was sped up" in str(found)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (torch.sin, {"backend": "inductor"}, "expected one of: sase_fast_eager"),
        (torch.sin, {"train": True}, "no output of the model needs a gradient"),
        (lambda x: "text", {}, "returns no tensor"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(ValueError, match=message):
        sase_fast.compare(model, torch.ones(2), **options)


@pytest.mark.parametrize(
    ("got", "eager", "error"),
    [
        ([1.0, -torch.inf, torch.nan], [1.0, -torch.inf, torch.nan], 0),
        ([1.5, -1e9], [1.0, -1e9], 0.5),
        ([0.0, 1], [torch.nan, 1], torch.inf),
        ([1.0], [1.0, 1], torch.inf),
        ([1, 2], [1, 4], 0.5),
        ([1e-9], [0.0], torch.inf),
    ],
)
def test_errors_of_outputs(got, eager, error):
    named = [{"x": torch.tensor(numbers)} for numbers in (got, eager)]
    assert agreement.output_errors(*named) == {"x": error}
