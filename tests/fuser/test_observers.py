"""Whatever a model or its caller does with a pooling's tensors, it gets what it gets eagerly."""

import random
from dataclasses import dataclass, replace

import pytest
import spellings
import torch
from against_eager import fused
from drawing import quick_and_slow
from spellings import MASKINGS, POOLINGS, PROJECTIONS, SOFTMAXES, Model, Spelling
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sase_fast

INDUCTOR = "sase_fast"
TENSORS = [
    *("features", "view", "w1", "projection", "hidden", "scores", "scaled", "masked"),
    *("attention", "values", "m"),
]


def _hooked(t, seen):
    if t.requires_grad:
        t.register_hook(lambda grad: grad * 0.3)


def _retained(t, seen):
    if t.requires_grad:
        t.retain_grad()
    seen.append(t)


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        return t * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


def _finite(t):
    return t.clamp(-50, 50)


def _without_gradients(t, seen):
    with torch.no_grad():
        t.mul_(0.5)


# Each gets a tensor, and the list of what the model returns.
ACTIONS = {
    "returned": lambda t, seen: seen.append(t),
    "returned as a view": lambda t, seen: seen.append(t[None]),
    "returned as itself": lambda t, seen: seen.append(t.to(t.dtype)),
    "returned detached": lambda t, seen: seen.append(t.detach()),
    "read": lambda t, seen: seen.append(_finite(t) * 2),
    "given to a Function": lambda t, seen: seen.append(_finite(_Reversed.apply(t))),
    "hooked": _hooked,
    "retained": _retained,
    "detached": lambda t, seen: t.detach_(),
    "scaled": lambda t, seen: t.mul_(0.5),
    "shifted through a view": lambda t, seen: t[..., :1].add_(0.25),
    "scaled without gradients": _without_gradients,
    "scaled through data": lambda t, seen: t.data.mul_(0.5),
}


@dataclass(frozen=True)
class Case:
    spelling: Spelling
    actions: tuple = ()  # of (the tensor after which it is done, the one that it is done to, how)
    temperature: str = ""  # or "constant" or "learned"
    frozen: tuple = ()


def drawn(pick):
    actions = []
    for _ in range(pick([1, 1, 2, 3])):
        place = pick(range(len(TENSORS)))
        when = pick([place, place, len(TENSORS) - 1, pick(range(place, len(TENSORS)))])
        actions.append((TENSORS[when], TENSORS[place], pick(list(ACTIONS))))
    # torch itself crashes on a hook for a view whose base was changed in place.
    hooks = [TENSORS.index(when) for when, _, how in actions if how == "hooked"]
    actions = [
        (when, what, how)
        for when, what, how in actions
        if not how.startswith(("scaled", "shifted")) or TENSORS.index(when) > max(hooks, default=-1)
    ]
    frozen = pick([(), (), (), ("ws1", "gate"), ("ws1", "ws2", "gate", "input")])
    spelling = replace(spellings.drawn(pick), extra="", scale=False)
    return Case(spelling, tuple(actions), pick(["", "", "constant", "learned"]), frozen)


class Observed(Model):
    def __init__(self, case):
        super().__init__(case.spelling)
        self.case, self.learned = case, nn.Parameter(torch.tensor(0.7))
        for name in set(case.frozen) - {"input"}:
            getattr(self, name).requires_grad_(False)

    def forward(self, given, real):
        k, live, seen = self.k, {}, []

        def made(name, t):
            live[name] = t
            for when, what, how in self.case.actions:
                if when == name:
                    ACTIONS[how](live[what], seen)
            return t

        h = made("view", spellings.INPUTS[k.input][1](made("features", given * 1.5)))
        first = Layer(made("w1", (self.ws1.weight * 1).t()).t(), self.ws1.bias)
        t = self.steps["activation"](made("projection", PROJECTIONS[k.first](h, first)))
        t = made("hidden", t * PROJECTIONS[k.second](h, self.gate).sigmoid() if k.gated else t)
        s = made("scores", PROJECTIONS[k.second](t, self.ws2))
        by = {"constant": 1.5, "learned": self.learned}.get(self.case.temperature)
        s = made("scaled", s if by is None else s / by)
        s = made("masked", MASKINGS[k.masking](s, real.unsqueeze(-1)))
        a = made("attention", SOFTMAXES[k.softmax](s))
        m = made("m", POOLINGS[k.pooling](a, made("values", self.before(h) if k.values else h)))
        return m, *seen


class Layer:
    def __init__(self, weight, bias):
        self.weight, self.bias = weight, bias

    def __call__(self, x):
        return nn.functional.linear(x, self.weight, self.bias)


def outputs_and_gradients(model, call, given, real):
    """The caller retains the gradient of each output, and halves that of every other one."""
    given = given.detach().clone().requires_grad_("input" not in model.case.frozen)
    model.zero_grad()
    outputs = call(given, real)
    free = [t for t in outputs if t.requires_grad]
    for t in free:
        t.retain_grad()
    for t in free[1::2]:
        t.register_hook(lambda grad: None if grad is None else grad / 2)
    loss = sum(_finite(t).sin().sum() for t in free)
    if free:
        loss.backward()
    leaves = [*free, given, *model.parameters()]
    return *outputs, *(torch.zeros_like(t) if t.grad is None else t.grad for t in leaves)


def agrees(case, backend="sase_fast_eager", **options):
    """False if PyTorch refuses the case itself."""
    torch.manual_seed(0)
    model = Observed(case)
    args, unfused = model.example(), model
    # Under any backend, torch 2.11 runs a hook after retain_grad has taken its copy.
    if torch.__version__ < "2.12" and any(how == "hooked" for _, _, how in case.actions):
        torch.compiler.reset()
        unfused = torch.compile(model, backend="eager")
    try:
        expected = outputs_and_gradients(model, unfused, *args)
    except RuntimeError:
        return False
    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, **options)
    try:
        got = outputs_and_gradients(model, compiled, *args)
    except torch._dynamo.exc.TorchRuntimeError as error:  # before any backend gets the graph
        if "Can't detach views" in str(error):
            return False
        raise
    assert_close(
        got, expected, rtol=2e-3, atol=2e-4, equal_nan=True, msg=lambda text: f"{case}\n{text}"
    )
    return True


@pytest.mark.parametrize("seed", quick_and_slow(*range(4)))
def test_drawn_observers_and_changes(calls, seed):
    pick, valid, with_the_kernel = random.Random(seed).choice, 0, 0
    for _ in range(30):
        calls.clear()
        valid += agrees(drawn(pick))
        with_the_kernel += bool(calls)
    assert valid >= 15
    assert with_the_kernel >= 6


@pytest.mark.parametrize("how", quick_and_slow("returned", "hooked", "detached"))
@pytest.mark.parametrize("what", TENSORS)
def test_each_tensor_returned_hooked_or_detached(what, how):
    spelling = Spelling(masking="-1e9", input="time-major", bias=True, first="left", second="left")
    for when in dict.fromkeys((what, "m")):
        valid = agrees(Case(spelling, ((when, what, how),), "constant"))
        assert valid or how == "detached"  # as a view cannot be


@pytest.mark.parametrize(
    "actions",
    [
        [("m", "attention", "returned")],
        [("m", "view", "returned"), ("m", "scores", "returned")],
        [("m", "hidden", "retained")],
        [("m", "m", "returned detached")],
        [("scaled", "scaled", "returned"), ("scaled", "scaled", "scaled")],
        [("m", "attention", "hooked")],
        [("masked", "masked", "detached")],
        [("m", "attention", "returned as itself"), ("m", "m", "scaled")],
    ],
    ids=lambda actions: ", ".join(" ".join(action[1:]) for action in actions),
)
@pytest.mark.parametrize("backend", [INDUCTOR])
def test_under_inductor(backend, actions):
    spelling = Spelling(second="flat", masking="-1e9", softmax="last", input="time-major")
    spelling = replace(spelling, pooling="transposed")
    assert agrees(Case(spelling, tuple(actions)), backend, dynamic=len(actions) > 1)


@pytest.mark.parametrize("what", ["scores", "m"])
def test_a_returned_view_that_is_read_and_then_changed_without_gradients(what):
    steps = "given to a Function", "scaled without gradients", "returned"
    actions = [(what, what, how) for how in steps]
    assert agrees(Case(Spelling(second="einsum", pooling="einsum"), tuple(actions)))


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2))

    def attention(self, h):
        return self.score(h).softmax(1)


def gradient_of_attention(model, h):
    a = model.attention(h)
    m = a.mT @ h
    return m * torch.autograd.grad(m.square().sum(), a, retain_graph=True)[0].sum(1)[..., None]


def gradient_penalty(model, x):
    h = (x * 2).transpose(0, 1)
    m = model.attention(h).mT @ h + h.mean(1, keepdim=True)
    return m + torch.autograd.grad(m.square().sum(), h, create_graph=True)[0].square().sum()


def attribution_of_a_frozen_model(model, h):
    with torch.no_grad():
        a = model.attention(h)
    return torch.autograd.grad((a.requires_grad_().mT @ h).square().sum(), a)[0] * h.sum()


def detached_input(model, h):
    h = h * 1
    torch._dynamo.graph_break()
    m = model.requires_grad_(False).attention(h).mT @ h
    h.detach_()
    return m


def prior_that_is_detached_later(model, h):
    prior = h[:, :, :1].sigmoid().log()
    m = (model.score(h) + prior).softmax(1).mT @ h
    prior.detach_()
    return m


@pytest.mark.parametrize(
    ("function", "backend"),
    [
        (gradient_of_attention, INDUCTOR),
        (gradient_of_attention, "sase_fast_eager"),
        (gradient_penalty, "sase_fast_eager"),
        (attribution_of_a_frozen_model, "sase_fast_eager"),
        (detached_input, "sase_fast_eager"),
        (prior_that_is_detached_later, "sase_fast_eager"),
    ],
)
def test_autograd_inside_forward(function, backend):
    model, h = Scorer(), torch.randn(4, 4, 6, requires_grad=True)
    results = [call(model, h) for call in (torch.compile(function, backend=backend), function)]
    assert_close(
        *([t, *torch.autograd.grad(t.sin().sum(), h)] for t in results), rtol=1e-4, atol=1e-4
    )


def test_a_hook_on_attention_sees_a_second_derivative():
    def pool(model, h):
        a = model.attention(h)
        return a.mT @ h, a

    model, h, found = Scorer(), torch.randn(3, 7, 6, requires_grad=True), []
    for call in (fused(pool), pool):
        m, a = call(model, h)
        (slope,) = torch.autograd.grad(m.square().sum(), h, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [a, h]))
    assert_close(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("backend", ["sase_fast_eager", INDUCTOR])
def test_attention_that_a_checkpoint_returns(backend):
    def pool(h):
        a = model.attention(h)
        return a.mT @ h, a

    def whole(h):
        return checkpoint(pool, h, use_reentrant=False)

    model, h = Scorer(), torch.randn(3, 7, 6, requires_grad=True)
    results = [call(h) for call in (torch.compile(whole, backend=backend), whole)]
    assert_close(*(torch.autograd.grad(m.square().sum(), [a, h]) for m, a in results))


def test_the_caller_may_detach_a_result():
    def pool(model, h):
        s = model.score(h).squeeze(-1) * 1
        return (s.softmax(1).unsqueeze(-1) * h.unsqueeze(-2)).sum(1), s

    for t in fused(pool)(Scorer(), torch.randn(3, 7, 6)):
        assert not t.detach_().requires_grad


@pytest.mark.parametrize("refill", [torch.Tensor.zero_, lambda t: t.data.zero_()])
def test_what_eager_does_not_save_may_be_refilled(calls, refill):
    def pool(model, x, values):
        return model.attention(x.transpose(0, 1).contiguous()).mT @ values

    found = []
    for call in (fused(pool), pool):
        torch.manual_seed(0)
        model, x = Scorer(), torch.randn(7, 3, 6)
        m = call(model, x, torch.randn(3, 7, 4))
        with torch.no_grad():
            refill(x), refill(model.score[0].bias)
        weight = model.score[0].weight
        found.append(torch.autograd.grad(m.square().sum(), weight, create_graph=True))
    assert_close(*found)
    assert calls


@pytest.mark.parametrize("masking", ["-inf", "in place", "assigned", "minimum"])
def test_returned_attention_keeps_the_scorer_fused_and_the_padding_skipped(calls, masking):
    case = Case(Spelling(masking=masking), (("m", "attention", "returned"),), "learned")
    assert agrees(case)
    assert [call.mask is not None for call in calls] == [True]

    model = Observed(replace(case, temperature=""))
    (found,) = sase_fast.find_poolers(model, *model.example())
    assert found.fused
    assert "the scorer alone, as the scores or the attention are returned" in str(found)
    with torch.no_grad():  # with no gradient to ask for, all of it is fused
        assert sase_fast.find_poolers(model, *model.example())[0].scorer_alone is None
