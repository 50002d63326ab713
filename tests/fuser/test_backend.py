"""The torch.compile backends change no result, and fuse what they should and nothing else."""

import copy
from dataclasses import replace

import pytest
import spellings
import torch
from against_eager import agree, fused, results
from drawing import for_draws, quick_and_slow
from spellings import Model, Spelling, Tagger
from torch import nn
from torch.testing import assert_close

import sase_fast
from sase_fast._fuser import replacement


@pytest.mark.parametrize("scale", quick_and_slow(1, 5))
@pytest.mark.parametrize(("dynamic", "count"), [(False, 10), (True, 2)])
def test_drawn_spellings_are_fused(calls, dynamic, count, scale):
    def check(spelling):
        torch.manual_seed(0), calls.clear()
        model = Model(spelling)
        agree(
            model,
            model.example(),
            fused(model, dynamic=dynamic, fullgraph=True),
        )
        assert calls, sase_fast.find_poolers(model, *model.example())
        whole = calls[0].values is None or calls[0].values.shape[2] == spelling.sizes[2]
        if whole or spelling.extra not in ("unscaled", "raw", "masked"):
            assert (calls[0].values is not None) == (spelling.values or spelling.extra == "t")

    for_draws(count * scale, spellings.drawn, check)


@pytest.mark.parametrize("extra", ["masked", "raw", "a"])
@pytest.mark.parametrize("masking", ["none", "-inf"])
@pytest.mark.parametrize("softmax", [name for name in spellings.SOFTMAXES if "by hand" in name])
def test_the_scores_of_a_hand_written_softmax_may_be_used_elsewhere(calls, softmax, masking, extra):
    model = Model(Spelling(softmax=softmax, masking=masking, extra=extra))
    agree(model, model.example())
    assert calls


@pytest.mark.parametrize("count", quick_and_slow(8, 40))
def test_drawn_look_alikes_are_left_alone(calls, count):
    def check(spelling):
        torch.manual_seed(0)
        model = Model(spelling)
        args, compiled = model.example(), fused(model)
        assert_close(results(compiled, *args), results(model, *args), equal_nan=True)
        assert not calls

    for_draws(count, lambda pick: spellings.drawn(pick, look_alike=True), check)


def agree_without_gradients(spelling):
    """On copies, as an edit may write to the model or to its input."""
    torch.manual_seed(0)
    model = Model(spelling)
    args = model.example()
    other, other_args = copy.deepcopy((model, args))
    with torch.no_grad():
        got = fused(other)(*other_args)
        assert_close(got, model(*args), rtol=1e-4, atol=1e-4, equal_nan=True)
    assert_close((other.state_dict(), other_args), (model.state_dict(), args))


@pytest.mark.parametrize("count", quick_and_slow(18, 120))
def test_drawn_edits_change_no_result(calls, count):
    for_draws(count, spellings.with_edits, agree_without_gradients)
    assert len(calls) > count // 6


@pytest.mark.parametrize("temperature", spellings.TEMPERATURES)
def test_a_constant_is_what_its_dtype_holds(calls, temperature):
    model = Model(Spelling(temperature=temperature))
    agree(model, model.example())
    assert calls


@pytest.mark.parametrize("place", ["start", "scores", "end"])
@pytest.mark.parametrize("how", spellings.EDITS)
def test_a_constant_is_what_it_held_when_it_was_read(calls, place, how):
    agree_without_gradients(Spelling(temperature="tensor", edits=((place, "temperature", how),)))
    assert calls or place == "start"


@pytest.mark.parametrize("masking", ["-1e9", "subtracted"])
@pytest.mark.slow
def test_through_inductor_with_dynamic_shapes(calls, masking):
    model = Model(Spelling(first="flat", softmax="flat", masking=masking, bias=True, extra="a"))
    compiled = torch.compile(model, backend="sase_fast", dynamic=True, fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for sizes in [(3, 9), (5, 31)]:
            agree(model, model.example(*sizes), compiled)
    assert sum(call.w1 is not None for call in calls) == 2


@pytest.mark.slow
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

    x = torch.randn(3)
    models = [Either(nn.LSTM(4, 4), nn.Parameter(x)), Either(None)]
    for model in [*models, Either(nn.LSTM(4, 2)), Either(nn.GRU(4, 4))]:
        assert_close(torch.compile(model, backend="sase_fast_eager")(x), model(x))


@pytest.mark.parametrize(("p1", "p2", "p3", "each"), [(0.25, 0.25, 0, 0.25), (0, 0, 0.75, 0.5)])
def test_dropout_keeps_its_distribution(calls, p1, p2, p3, each):
    def pool(h, w1, w2, drop=nn.functional.dropout):
        t = drop(drop((h @ w1).tanh(), p1) * drop((h @ -w1).sigmoid(), p2), p3)
        s = t @ w2
        return s.softmax(0) @ h, s

    h = torch.randn(9, 6)
    m, s = fused(pool)(h, torch.randn(6, 5), torch.randn(5))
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
    compiled = fused(model, dynamic=True)
    for model.temperature in (2.0, 0.5):
        agree(model, model.example(), compiled)
    assert sum(call.w1 is not None for call in calls) == 2


def test_autocast(calls):
    model = Model(Spelling(masking="added", bias=True, extra="a"))
    with torch.autocast("cpu", torch.bfloat16):
        agree(model, model.example(), tolerance=0.1)
    assert calls[0].h.dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_kernel_makes_the_casts_of_autocast_in_inference(calls, dtype, monkeypatch):
    def check(spelling):
        torch.manual_seed(0), calls.clear()
        model = Model(spelling)
        args = model.example()
        with torch.autocast("cpu", dtype), torch.no_grad():
            got = fused(model)(*args)
            read.update(call.h.dtype for call in calls)
            with monkeypatch.context() as patch:
                patch.setattr(replacement, "_leaves_casts_to_the_call", lambda *_: False)
                assert_close(got, fused(model)(*args), rtol=0, atol=0, equal_nan=True)

    def drawn(pick):
        in_range = ["none", "-inf", "in place", "assigned", "minimum", "added"]  # of float16
        maskings = in_range if dtype == torch.float16 else list(spellings.MASKINGS)
        return replace(spellings.drawn(pick), masking=pick(maskings))

    read = set()
    check(Spelling())
    assert read == {torch.float32}
    for_draws(8, drawn, check)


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
    return (t @ w2).softmax(1).mT @ h, t.square()


def pools_hidden(h, w1, w2):
    t = (h @ w1).tanh()
    return (t @ w2).softmax(1).mT @ t


def scores_reused(h, w1, w2):
    s = _scores(h, w1, w2)
    return (s / 3).softmax(1).mT @ h, s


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
    ("function", "count"),
    [
        *[(f, 0) for f in (changed_scores, frozen_scorer)],
        *[(f, 0) for f in (changed_input, values_from_attention)],
        *[(f, 1) for f in (changed_result, penalised, swapped_batch)],
        *[(f, 1) for f in (hidden_reused, pools_hidden, scores_reused)],
        (stacked, 2),
    ],
)
def test_the_rest_of_the_graph_sees_no_change(calls, function, count):
    agree(
        function, [torch.randn(shape, requires_grad=True) for shape in ((4, 4, 4), (4, 4), (4, 4))]
    )
    assert len(calls) == count
