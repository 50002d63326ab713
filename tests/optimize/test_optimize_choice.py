"""What `optimize` chooses to speed up, and what it says when that is nothing."""

from collections import UserDict
from types import SimpleNamespace

import pytest
import torch
from eager_twin import BOTH, First, agree, twins
from small_models import Bag, ByIndex, Packed, PerChannel, ReadsInALoop, scorer
from torch import nn
from torch.testing import assert_close

import sase_fast
from sase_fast import optimize
from sase_fast._optimize import plan


@pytest.mark.parametrize(
    ("make", "kernels"),
    [
        (Bag, BOTH),
        (lambda: Bag(activation=nn.GELU), BOTH),
        (lambda: Bag(activation=lambda: nn.ReLU(inplace=True)), BOTH),
        (lambda: Bag(activation=lambda: nn.GELU("tanh")), ["pooling"]),
        (ReadsInALoop, ["linear", "scorer"]),
        (ByIndex, ["linear", "scorer"]),
        (Packed, ["recurrent", "pooling"]),
        (lambda: Packed(nn.GRU), ["recurrent", "pooling"]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_what_is_fused_in_each_mode_and_at_any_size(ran, make, kernels, capfd):
    eager, model = twins(make())
    agree(eager, model, ran, kernels)
    agree(eager, model, ran, kernels, calls=1, n=11)
    with torch.inference_mode():
        agree(eager.eval(), model.eval(), ran, kernels)
    assert capfd.readouterr().err == ""


def test_float64_after_the_capture(ran):
    eager, model = twins(Bag())
    agree(eager, model, ran, BOTH)
    agree(eager.double(), model.double(), ran, [])
    agree(eager.float(), model.float(), ran, BOTH)


def test_precision_reaches_every_kernel(monkeypatch):
    model, seen = optimize(nn.Sequential(Bag()), precision="tf32"), []
    for name in ("linear_forward", "pool_forward"):
        real = getattr(sase_fast._C, name)
        monkeypatch.setattr(
            sase_fast._C, name, lambda s, *a, f=real: (seen.append(s.tf32), f(s, *a))
        )
    for _ in range(2):
        model(torch.randn(4, 7, 6))
    assert seen == [True, True]
    layers = nn.ModuleList([nn.GRU(2, 2), sase_fast.GRU(2, 2)])
    assert [layer.precision for layer in optimize(layers, precision="tf32")] == ["tf32", "auto"]
    assert [layer.precision for layer in optimize(layers)] == ["auto", "auto"]


def test_dropout_keeps_its_rate(ran):
    model = optimize(ReadsInALoop(0.25, nn.Tanh))
    kept = []
    model.first.register_forward_hook(lambda _, x, y: kept.append((y != 0).float().mean()))
    for _ in range(2):
        model(torch.randn(4, 500, 6))
    assert ran == ["linear", "scorer"]
    assert_close(kept[1], torch.tensor(0.75), rtol=0, atol=0.02)


def test_a_model_that_is_entered_by_another_method(ran):
    eager, model = twins(nn.ModuleDict({"nets": nn.ModuleList([Bag()])}))
    agree(eager, model, ran, BOTH, call=lambda model, x: model["nets"][0].forward(x))


def test_the_layer_before_our_own_pooling(ran):
    first = Bag().first
    eager, model = twins(nn.Sequential(first, sase_fast.StructuredSelfAttention(8, 5, 2)))
    agree(eager, model, ran, BOTH)


def test_a_small_input_is_left_alone_until_a_large_one_comes(ran, monkeypatch):
    monkeypatch.setattr(plan, "MIN_WORK", 10_000 // torch.get_num_threads())
    eager, model = twins(Bag())
    with pytest.warns(RuntimeWarning, match="too small to repay") as said:
        agree(eager, model, ran, [], calls=3)
    assert (len(said), type(model.score)) == (1, nn.Sequential)
    agree(eager, model, ran, BOTH, n=100)
    agree(eager, model, ran, [], calls=1)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: nn.Sequential(nn.Linear(6, 8), nn.ReLU(), scorer()), "no attention pooling$"),
        (PerChannel, "per-channel softmax"),
        (lambda: Bag().double(), "do not take its dtype"),
    ],
)
def test_it_says_once_that_it_found_nothing(ran, make, words):
    eager, model = twins(make())
    with pytest.warns(RuntimeWarning, match=f"found nothing.*{words}") as said:  # noqa: PT031
        agree(eager, model, ran, [], calls=7)
        agree(eager.eval(), model.eval(), ran, [], calls=5)
    assert len(said) == 1


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"expected an nn\.Module"):
        optimize(torch.sin)
    with pytest.raises(ValueError, match="precision is 'fast'"):
        optimize(Bag(), precision="fast")


class ManyHops(nn.Module):
    def __init__(self, units=5, hops=70):
        super().__init__()
        self.hidden, self.hops = nn.Linear(6, units), nn.Linear(units, hops)

    def forward(self, h):
        a = self.hops(self.hidden(h).tanh()).softmax(1).mT
        return a @ h, a


def test_an_attention_that_is_returned_and_ignored_is_never_made(ran):
    agree(*twins(First(ManyHops())), ran, ["pooling"])


@pytest.mark.parametrize(
    ("units", "hops", "kernel"),
    [
        (5, 8, "pooling"),
        (5, 9, "linear"),
        (128, 11, "pooling"),
        (128, 12, "linear"),
        (5, 70, "linear"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_scorer_with_many_hops_for_its_size_has_only_its_first_layer_fused(
    ran, units, hops, kernel
):
    eager, model = twins(ManyHops(units, hops))
    agree(eager, model, ran, [kernel], call=lambda model, x: model(x)[1].square())
    with torch.no_grad():
        agree(eager.eval(), model.eval(), ran, ["pooling"], call=lambda model, x: model(x)[1])


class MaskedHops(ManyHops):
    def forward(self, h):
        s = self.hops(self.hidden(h).tanh()).mT
        a = s.masked_fill(h[:, None, :, 0] > 1, -1e9).softmax(2)
        return a @ h, a


class ByMatmul(ManyHops):
    def forward(self, h):
        a = self.hops((h @ self.hidden.weight.T + self.hidden.bias).tanh()).softmax(1).mT
        return a @ h, a


@pytest.mark.parametrize(
    ("make", "kernel"),
    [
        (lambda: MaskedHops(128, 14), "pooling"),
        (lambda: MaskedHops(128, 15), "linear"),
        (ByMatmul, "pooling"),
    ],
)
def test_padding_or_a_first_layer_that_is_no_linear_keeps_the_scorer_whole(ran, make, kernel):
    agree(*twins(make()), ran, [kernel], call=lambda model, x: model(x)[1].square())


def test_compare_credits_only_that_first_layer(ran):
    found = sase_fast.compare(ManyHops(), torch.randn(4, 7, 6), train=True)
    sped_up = {layer.kind: layer.sped_up for layer in found.layers}
    assert (sped_up["scorer's first layer"], sped_up["rest of the pooling"]) == (True, False)


class TakesAnObject(Bag):
    def forward(self, batch):
        return super().forward(batch.x if hasattr(batch, "x") else batch["x"])


@pytest.mark.filterwarnings("ignore:.*too small to repay")
@pytest.mark.parametrize("wrap", [SimpleNamespace, UserDict])
def test_an_input_that_grows_inside_an_object(ran, monkeypatch, wrap):
    monkeypatch.setattr(plan, "MIN_WORK", 10_000 // torch.get_num_threads())
    (eager, model), call = twins(TakesAnObject()), lambda model, x: model(wrap(x=x))
    agree(eager, model, ran, [], call=call)
    agree(eager, model, ran, BOTH, n=100, call=call)


@pytest.mark.filterwarnings("ignore:.*too small to repay")
def test_an_empty_first_batch(ran, monkeypatch):
    monkeypatch.setattr(plan, "MIN_WORK", 10_000 // torch.get_num_threads())
    eager, model = twins(Bag())
    model(torch.randn(0, 7, 6))
    agree(eager, model, ran, BOTH, n=100)


class Branches(Bag):
    def forward(self, x, pools):
        return super().forward(x) if pools else x * 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("start", [(False, True), (True, False)])
def test_an_early_call_that_takes_another_branch(ran, start):
    eager, model = twins(Branches())
    for pools in start:
        model(torch.randn(4, 7, 6, requires_grad=True) * 1, pools)
    agree(eager, model, ran, BOTH, call=lambda model, x: model(x, True))
