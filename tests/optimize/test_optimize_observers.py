"""Hooks, adapters and autograd see in an optimised model what they would in eager."""

import warnings

import pytest
import torch
from eager_twin import BOTH, Doubled, agree, twins
from small_models import Bag
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

HOOKS = {
    "forward": lambda m, seen: m.register_forward_hook(lambda _, x, y: seen.append(y) or y * 2),
    "pre": lambda m, seen: m.register_forward_pre_hook(lambda _, x: seen.append(x[0]) or x[0] + 1),
    "backward": lambda m, seen: m.register_full_backward_hook(lambda _, dx, dy: seen.append(dy[0])),
    "global": lambda m, seen: nn.modules.module.register_module_forward_hook(
        lambda layer, x, y: seen.append(y) if layer is m else None
    ),
}


@pytest.mark.parametrize("kind", HOOKS)
@pytest.mark.parametrize("late", [False, True])
def test_a_hook_sees_what_it_did_and_stops_only_what_it_must(ran, kind, late):
    (eager, model), seen = twins(Bag()), ([], [])
    if late:
        agree(eager, model, ran, BOTH)
    with HOOKS[kind](eager.score[1], seen[0]), HOOKS[kind](model.score[1], seen[1]):
        agree(eager, model, ran, [] if kind == "global" else ["linear"])
    assert len(seen[1]) == 2
    assert_close(*seen)
    agree(eager, model, ran, BOTH)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.low_rank = base, nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 5))

    def forward(self, x):
        return self.base(x) + self.low_rank(x)


@pytest.mark.parametrize("late", [False, True])
def test_a_layer_that_does_more_keeps_doing_it(ran, late):
    eager, model = twins(Bag())
    if late:
        agree(eager, model, ran, BOTH)
    for net in (eager, model):
        torch.manual_seed(2)
        net.first[0], net.score[0] = Doubled(6, 8), Adapted(net.score[0])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        agree(eager, model, ran, [])


class Attributed(Bag):
    """It keeps h and A, as Grad-CAM does."""

    def forward(self, x):
        self.z = self.first[0](x)
        self.h = self.first[1](self.z)
        self.a = self.score(self.h).softmax(1)
        return self.head((self.a * self.h).sum(1))


def test_a_tensor_that_others_see_keeps_its_gradient(ran):
    def gradients(model, x):
        output = model(x).square().sum()
        return sum(g.sum(2) for g in torch.autograd.grad(output, [model.z, model.h, model.a]))

    agree(*twins(Attributed()), ran, ["pooling"], call=gradients)


class EditsInPlace(Bag):
    def forward(self, x):
        h = self.first(x.mul_(2)).mul_(3)
        return self.head((self.score(h).softmax(1) * h).sum(1))


@pytest.mark.parametrize("entry", [nn.Module.__call__, lambda model, x: model.forward(x)])
def test_changes_in_place_to_the_input_and_to_an_input_layers_output(ran, entry):
    agree(*twins(EditsInPlace(activation=nn.GELU)), ran, ["linear", "scorer"], call=entry)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_what_it_computed(ran, reentrant):
    def call(model, x):
        return checkpoint(model, x, use_reentrant=reentrant)

    eager, model = twins(Bag(dropout=0.5))
    model(torch.randn(4, 7, 6))
    agree(eager, model, ran, [], call=call)


def test_second_derivatives(ran):
    def penalty(model, x):
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0]

    agree(*twins(Bag(activation=nn.GELU)), ran, BOTH, call=penalty)
