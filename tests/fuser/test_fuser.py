"""The torch.compile backend changes no result, and fuses what it should and nothing else."""

import copy
import linecache
from types import SimpleNamespace

import pytest
import spellings
import torch
from drawing import for_draws
from spellings import Model, Spelling
from torch import nn
from torch.testing import assert_close

import sase_fast
from sase_fast._fuser.backend import fuse
from sase_fast._fuser.recurrent import resumes_after_recurrent_layers
from sase_fast._op import kernel
from sase_fast._op.library import by_name


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The inputs and options of each forward call of the kernel."""
    seen, forward = [], kernel.forward

    def recorded(ready, x, wanted):
        seen.append(SimpleNamespace(**by_name(x, ready.options)))
        return forward(ready, x, wanted)

    monkeypatch.setattr(kernel, "forward", recorded)
    torch.compiler.reset()
    return seen


def without_inductor(module, _inputs):
    fuse(module)
    return module.forward


def results(model, *args):
    outputs = model(*args)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    weights = model.parameters() if isinstance(model, nn.Module) else ()
    free = [t for t in (*args, *weights) if t.requires_grad]
    loss = sum((t.float().sin() * (i + 1)).sum() for i, t in enumerate(outputs))
    return *outputs, *torch.autograd.grad(loss, free, materialize_grads=True)


def agree(model, args, compiled=None, tolerance=2e-5):
    if compiled is None:
        torch.compiler.reset()
        compiled = torch.compile(model, backend=without_inductor)
    assert_close(results(compiled, *args), results(model, *args), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("dynamic", "count"), [(False, 50), (True, 10)])
def test_drawn_spellings_are_fused(calls, dynamic, count):
    def check(spelling):
        torch.compiler.reset(), torch.manual_seed(0), calls.clear()
        model = Model(spelling)
        agree(
            model,
            model.example(),
            torch.compile(model, backend=without_inductor, dynamic=dynamic, fullgraph=True),
        )
        assert calls, sase_fast.find_poolers(model, *model.example())
        assert (calls[0].values is not None) == spelling.values

    for_draws(count, spellings.drawn, check)


def test_drawn_look_alikes_are_left_alone(calls):
    def check(spelling):
        torch.manual_seed(0)
        model = Model(spelling)
        torch.compiler.reset()
        args, compiled = model.example(), torch.compile(model, backend=without_inductor)
        assert_close(results(compiled, *args), results(model, *args), equal_nan=True)
        assert not calls

    for_draws(40, lambda pick: spellings.drawn(pick, look_alike=True), check)


def agree_without_gradients(spelling):
    """On copies, as an edit may write to the model or to its input."""
    torch.compiler.reset(), torch.manual_seed(0)
    model = Model(spelling)
    args = model.example()
    other, other_args = copy.deepcopy((model, args))
    with torch.no_grad():
        got = torch.compile(other, backend=without_inductor)(*other_args)
        assert_close(got, model(*args), rtol=1e-4, atol=1e-4, equal_nan=True)
    assert_close((other.state_dict(), other_args), (model.state_dict(), args))


def test_drawn_edits_change_no_result(calls):
    for_draws(120, spellings.with_edits, agree_without_gradients)
    assert len(calls) > 20


@pytest.mark.parametrize("temperature", spellings.TEMPERATURES)
def test_a_constant_is_what_its_dtype_holds(calls, temperature):
    model = Model(Spelling(temperature=temperature))
    agree(model, model.example())
    assert bool(calls) == (temperature not in ("true", "wrapped round", "learned"))


@pytest.mark.parametrize("place", ["start", "scores", "end"])
@pytest.mark.parametrize("how", spellings.EDITS)
def test_a_constant_is_what_it_held_when_it_was_read(calls, place, how):
    agree_without_gradients(Spelling(temperature="tensor", edits=((place, "temperature", how),)))
    assert calls or place == "start"


@pytest.mark.parametrize("masking", ["-1e9", "subtracted"])
def test_through_inductor_with_dynamic_shapes(calls, masking):
    model = Model(Spelling(first="flat", softmax="flat", masking=masking, bias=True, extra="a"))
    compiled = torch.compile(model, backend="sase_fast", dynamic=True, fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for sizes in [(3, 9), (5, 31)]:
            agree(model, model.example(*sizes), compiled)
    assert len(calls) == 2


class Tagger(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.lstm, self.norm = nn.LSTM(6, 3, bidirectional=True), nn.BatchNorm1d(6)
        self.score = nn.Sequential(
            nn.Linear(6, 50), nn.ReLU(True), nn.Dropout(dropout), nn.Linear(50, 1)
        )

    def forward(self, x):
        self.lstm.flatten_parameters()
        start = x.new_zeros(
            self.lstm.num_layers * (2 if self.lstm.bidirectional else 1),
            x.size(1),
            self.lstm.hidden_size,
        )
        h = self.lstm(x, (start, start))[0].transpose(0, 1)
        a = self.score(h).squeeze(-1).softmax(1)
        return self.norm((a.unsqueeze(2) * h).sum(1))


def test_inference_after_a_graph_break(calls):
    model, x = Tagger(0.5).eval(), torch.randn(9, 4, 6)
    with torch.no_grad():
        assert_close(torch.compile(model, backend="sase_fast")(x), model(x))
    assert [call.hidden_drop for call in calls] == [0]


QUESTIONS = {
    "is there": lambda rnn: rnn is not None,
    "kind": lambda rnn: isinstance(rnn, nn.LSTM),
    "class": lambda rnn: rnn.__class__.__name__ == "GRU",
    "size": lambda rnn: rnn is not None and rnn.hidden_size == 2,
    "absent weight": lambda rnn: rnn is not None and rnn.extra is None,
}


@pytest.mark.parametrize("question", QUESTIONS)
def test_models_of_one_class_keep_their_own_recurrent_layers(question):
    class Either(nn.Module):
        def __init__(self, rnn, extra=None):
            super().__init__()
            self.rnn = rnn
            if rnn is not None:
                rnn.register_parameter("extra", extra)

        def forward(self, x):
            return x * 2 if QUESTIONS[question](self.rnn) else x * 3

    x, backend = torch.randn(3), resumes_after_recurrent_layers(lambda module, _: module.forward)
    models = [Either(nn.LSTM(4, 4), nn.Parameter(x)), Either(None)]
    for model in [*models, Either(nn.LSTM(4, 2)), Either(nn.GRU(4, 4))]:
        assert_close(torch.compile(model, backend=backend)(x), model(x))


@pytest.mark.parametrize(("p1", "p2", "p3", "each"), [(0.25, 0.25, 0, 0.25), (0, 0, 0.75, 0.5)])
def test_dropout_keeps_its_distribution(calls, p1, p2, p3, each):
    def pool(h, w1, w2, drop=nn.functional.dropout):
        t = drop(drop((h @ w1).tanh(), p1) * drop((h @ -w1).sigmoid(), p2), p3)
        s = t @ w2
        return s.softmax(0) @ h, s

    h = torch.randn(9, 6)
    m, s = torch.compile(pool, backend=without_inductor)(h, torch.randn(6, 5), torch.randn(5))
    assert [call.hidden_drop / 2**24 for call in calls] == [each]
    assert_close(m, s.softmax(0) @ h)  # one draw serves both


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("constant", [-1e4, -1e9])
def test_additive_masks_that_are_empty_or_not_0_and_1(calls, dtype, constant):
    def pool(h, w1, w2, mask):
        return ((h @ w1).tanh() @ w2 + (1 - mask[:, :, None]) * constant).softmax(1).mT @ h

    mask = torch.tensor(
        [[1, 1, 0, 0], [0, 0, 0, 0], [1, 0.9999, 0.5, 0], [0.5, 0.5, 0, 0], [2, 1, 1, 0]]
    )
    args = [torch.randn(shape).to(dtype).requires_grad_() for shape in ((5, 4, 6), (6, 5), (5, 2))]
    # Beside 1e4, float32 keeps scores to 1e-3, and a last bit may round either way.
    agree(pool, (*args, mask.to(dtype)), tolerance=2e-3 if dtype == torch.float32 else 0.15)
    assert calls


def test_float_attributes_under_dynamic_shapes(calls):
    model = Model(Spelling())
    model.temperature = 2.0
    model.steps["masking"] = lambda s, real: (s / model.temperature).masked_fill(~real, -1e9)
    compiled = torch.compile(model, backend=without_inductor, dynamic=True)
    for model.temperature in (2.0, 0.5):
        agree(model, model.example(), compiled)
    assert len(calls) == 2


def test_autocast(calls):
    model = Model(Spelling(masking="added", bias=True, extra="a"))
    with torch.autocast("cpu", torch.bfloat16):
        agree(model, model.example(), tolerance=0.1)
    assert calls[0].h.dtype == torch.bfloat16


def _scores(h, w1, w2):
    return (h @ w1).tanh() @ w2


def changed_input(h, w1, w2):
    h = h * 1
    a = _scores(h.detach(), w1.detach(), w2).softmax(1)
    h[:, 0] = 0
    return a.mT @ h


def changed_scores(h, w1, w2):
    s = _scores(h, w1, w2)
    s[:, 0] = -3
    return s.softmax(1).mT @ h


def changed_result(h, w1, w2):
    return (_scores(h, w1, w2).softmax(1).mT @ h).relu_().view(-1)


def frozen_scorer(h, w1, w2):
    with torch.no_grad():
        t = (h @ w1).tanh()
    return (t @ w2).softmax(1).mT @ h


def hidden_reused(h, w1, w2):
    t = (h @ w1).tanh()
    return (t @ w2).softmax(1).mT @ h, t


def pools_hidden(h, w1, w2):
    t = (h @ w1).tanh()
    return (t @ w2).softmax(1).mT @ t


def penalised(h, w1, w2):
    a = _scores(h, w1, w2).softmax(1).mT
    return a @ a.mT, a @ h, a @ h.square()


def stacked(h, w1, w2):
    m = _scores(h, w1, w2).softmax(1).mT @ h
    return _scores(m, w1, w2).softmax(1).mT @ m


def values_from_attention(h, w1, w2):
    a = _scores(h, w1, w2).softmax(1)
    return a.mT @ (h * a[:, :, :1])


def swapped_batch(h, w1, w2):
    return _scores(h, w1, w2).softmax(1).mT @ h.transpose(0, 1)


@pytest.mark.parametrize(
    ("function", "fused"),
    [
        *[(f, 0) for f in (changed_scores, frozen_scorer, hidden_reused, pools_hidden)],
        *[(f, 0) for f in (changed_input, values_from_attention)],
        *[(f, 1) for f in (changed_result, penalised, swapped_batch)],
        (stacked, 2),
    ],
)
def test_the_rest_of_the_graph_sees_no_change(calls, function, fused):
    agree(
        function, [torch.randn(shape, requires_grad=True) for shape in ((4, 4, 4), (4, 4), (4, 4))]
    )
    assert len(calls) == fused


def test_find_poolers_names_the_line_and_leaves_no_trace():
    model, x = Tagger(0.5), torch.randn(9, 4, 6)
    state = torch.get_rng_state()
    (found,) = sase_fast.find_poolers(model, x)
    assert (found.fused, found.file) == (True, __file__)
    assert ".softmax(1)" in linecache.getline(__file__, found.line)
    assert found.sizes == {"B": 4, "n": 9, "d": 6, "da": 50, "r": 1, "dv": 6}
    assert "softmax(1)" in str(found)
    assert torch.equal(state, torch.get_rng_state())
    assert model.norm.num_batches_tracked == 0


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("over hops", "over hops"), ("weak fill", "-20 does not mask"), ("per channel", "channel")],
)
def test_find_poolers_explains_a_near_miss(fault, reason):
    model = Model(Spelling(sizes=(4, 4, 4, 4, 4), look_alike=fault))
    (found,) = sase_fast.find_poolers(model, *model.example())
    assert not found.fused
    assert reason in found.reason
