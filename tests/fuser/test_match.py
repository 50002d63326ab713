"""Temperatures, hand-written softmaxes and checkpointing; and what is left of the old nodes."""

import math

import pytest
import spellings
import torch
from against_eager import agree, fused, results
from drawing import for_draws
from spellings import Model, Spelling
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

BACKENDS = "sase_fast_eager", "sase_fast"


class Pool(nn.Module):
    """`attend` takes the model, the scores [B, n, r] and the mask [B, n, 1] to the attention."""

    def __init__(self, attend):
        super().__init__()
        self.score = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2))
        self.learned, self.by_hop = nn.Parameter(torch.tensor(0.3)), nn.Parameter(torch.rand(2) + 1)
        self.register_buffer("kept", torch.tensor([0.5]))
        self.attend = attend

    def forward(self, h, mask):
        a = self.attend(self, self.score(h), mask[:, :, None])
        return a.mT @ h, a


def example(n=7, batch=3):
    return torch.randn(batch, n, 6, requires_grad=True), torch.arange(n).expand(batch, n) != 1


TEMPERATURES = {
    "learned": lambda model, s: s / model.learned,
    "its exponential": lambda model, s: model.learned.exp() * s,
    "for each hop": lambda model, s: s * model.by_hop,
    "buffer": lambda model, s: s / model.kept,
    "sqrt(n)": lambda model, s: s / math.sqrt(s.size(1)),
    "n ** -0.5": lambda model, s: s * s.shape[1] ** -0.5,
    "two": lambda model, s: s / model.kept / s.size(1),
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, BACKENDS[0]) for name in TEMPERATURES), ("sqrt(n)", BACKENDS[1])],
)
def test_a_temperature_may_change_without_a_recompilation(calls, name, backend):
    scaled = TEMPERATURES[name]
    model = Pool(lambda model, s, real: scaled(model, s).masked_fill(~real, -1e9).softmax(1))
    compiled = torch.compile(model, backend=backend, dynamic=True, fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for n in (7, 12, 31):
            agree(model, example(n), compiled)
            model.kept *= 2
            model.learned.data += 0.2
    assert sum(call.w1 is not None for call in calls) == 3


@pytest.mark.parametrize("name", TEMPERATURES)
def test_scores_may_be_used_before_their_temperature(calls, name):
    def attend(model, s, real):
        model.raw = s
        return TEMPERATURES[name](model, s).masked_fill(~real, -1e9).softmax(1)

    model = Pool(attend)
    model.register_forward_hook(lambda model, _, out: (*out, model.raw))
    agree(model, example())
    assert [call.w1 is not None for call in calls] == [True]


def test_scores_from_before_an_infinite_temperature(calls):
    def attend(model, s, real):
        model.raw = s
        return (s / model.kept).softmax(1)

    model = Pool(attend)
    model.kept.fill_(torch.inf)
    model.register_forward_hook(lambda model, _, out: (*out, model.raw))
    agree(model, example())
    assert calls


MASKS = {
    "bool": [[True, False, True], [False, False, True]],
    "0 and 1": [[1.0, 0, 1], [0, 0, 1]],
    "weights": [[0.5, 0, 2], [1e-3, 0, 0]],
    "negative": [[3, -0.1, 2], [-1, 0, 0]],
    "empty": [[1.0, 0, 1], [0, 0, 0]],
}


@pytest.mark.parametrize(
    ("mask", "floor", "backend"),
    [
        *((mask, 0, BACKENDS[0]) for mask in MASKS if mask != "empty"),
        *((mask, floor, BACKENDS[0]) for mask in MASKS for floor in (1e-8, 0.3)),
        ("negative", 0.3, BACKENDS[1]),
    ],
)
def test_exponentials_times_a_mask_over_their_sum(calls, mask, floor, backend):
    def attend(_, s, real):
        e = s.exp() * real.float()
        return e / (e.sum(1, keepdim=True) + floor)

    model = Pool(attend)
    args = example(3, 2)[0], torch.tensor(MASKS[mask])
    agree(model, args, torch.compile(model, backend=backend))
    assert calls


def test_a_floor_after_a_maximum_is_no_softmax(calls):
    def attend(_, s, real):
        e = (s - s.amax(1, keepdim=True)).exp() * real
        return e / (e.sum(1, keepdim=True) + 0.1)

    agree(Pool(attend), example())
    assert not calls


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(calls, backend, reentrant):
    model, (h, mask) = Pool(lambda _, s, real: s.softmax(1)), example()

    def whole(h):
        return checkpoint(model, h * 2, mask, use_reentrant=reentrant)[0]

    def gradients(function):
        h.grad = None
        model.zero_grad()
        function(h).square().sum().backward()
        return h.grad, model.score[0].weight.grad

    assert_close(gradients(torch.compile(whole, backend=backend)), gradients(whole))
    assert calls


def test_checkpointed_dropout_draws_the_same_in_backward():
    def dropped(h):
        return checkpoint(lambda x: nn.functional.dropout(x) * x, h, use_reentrant=False)

    h = torch.ones(100, requires_grad=True)
    out = fused(dropped)(h)
    assert_close(torch.autograd.grad(out.sum(), h)[0], 2 * out)


def test_checkpointing_may_change_buffers():
    block = nn.Sequential(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4), nn.ReLU())
    x = torch.randn(2, 3, 9, requires_grad=True)
    agree(lambda x: checkpoint(block, x, use_reentrant=False), (x,))


@pytest.mark.parametrize(
    "before",
    [torch.vmap(torch.sin), torch.func.grad(lambda h: h.sin().sum())],
    ids=["vmap", "grad"],
)
def test_transforms_beside_the_pooling(calls, before):
    model = Pool(lambda _, s, real: s.softmax(1))
    agree(lambda h, mask: model(before(h), mask), example())
    assert calls


def test_scores_that_are_read_before_their_temperature_exists():
    def attend(model, s, real):
        model.mean = s.mean()
        return (s / math.sqrt(s.size(1))).softmax(1)

    model = Pool(attend)
    agree(model, example(), fused(model, dynamic=True))


@pytest.mark.parametrize("index", [lambda pad: (pad, ...), lambda pad: (..., pad[0], slice(None))])
def test_assignment_with_an_ellipsis(calls, index):
    def attend(_, s, real):
        s[index(~real[:, :, 0])] = -1e9
        return s.softmax(1)

    agree(Pool(attend), example())
    assert calls


def test_what_eager_copies_may_be_filled_anew_before_backward(calls):
    model = Pool(lambda _, s, real: s.masked_fill(~real, -1e9).softmax(1))
    gradients = []
    for run in (lambda h, mask: model(h.clone(), mask), fused(lambda h, m: model(h.clone(), m))):
        torch.manual_seed(0)
        h, mask = example()[0].detach(), example()[1]
        m, _ = run(h, mask)
        h.zero_(), mask.zero_()
        gradients.append(torch.autograd.grad(m.square().sum(), model.score[0].weight))
    assert_close(*gradients)
    assert calls


def test_no_replaced_step_still_runs():
    def check(spelling):
        model = Model(spelling)
        compiled, args = fused(model), model.example()
        args[1][..., -1] = True  # an empty sequence takes a few small steps of its own
        compiled(*args)
        with torch.profiler.profile() as profile:
            compiled(*args)
        ran = {event.name.removeprefix("aten::") for event in profile.events()}
        assert not ran & {"_softmax", "exp", "bmm", "convolution", "sigmoid", "tanh", "relu"}

    def plain(pick):
        k = spellings.drawn(pick)
        return Spelling(k.sizes, k.first, k.second, k.masking, k.softmax, k.pooling, gated=k.gated)

    for_draws(15, plain, check)


def test_a_result_made_without_gradients_may_be_changed_with_them():
    model = Model(Spelling(sizes=(3, 7, 6, 5, 1), input="unbatched"))
    with torch.no_grad():
        (m,) = fused(model)(*model.example())
    assert m.mul_(torch.ones((), requires_grad=True)).requires_grad


@pytest.mark.parametrize("backend", BACKENDS)
def test_channels_first_input_gets_its_gradient_channels_first(backend):
    model = Model(Spelling(input="channels-first"))
    h, real = model.example()
    (m,) = torch.compile(model, backend=backend, dynamic=True)(h, real)
    (got,) = torch.autograd.grad(m.square().sum(), h)
    assert got.is_contiguous()
    assert_close(got, torch.autograd.grad(model(h, real)[0].square().sum(), h)[0])


def test_the_eager_backend_runs_the_rest_bit_for_bit():
    model = nn.Sequential(nn.Conv1d(3, 4, 2), nn.BatchNorm1d(4), nn.Dropout(), nn.GELU())
    x, found = torch.randn(2, 3, 9), []
    for each in (model, fused(model)):
        torch.manual_seed(0)
        found.append(results(each, x))
    assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize(
    "given", [{"mode": "max-autotune"}, {"options": {"epilogue_fusion": True}}]
)
def test_the_eager_backend_refuses_what_only_inductor_could_do(given):
    with pytest.raises(Exception, match='it needs backend="sase_fast"'):
        fused(torch.sin, **given)(torch.ones(2))
