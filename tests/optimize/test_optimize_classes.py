"""An optimised model's classes, under copies, pickles and other tools."""

import copy
import inspect
import io
import pickle
import re

import pytest
import torch
from eager_twin import BOTH, Doubled, First, agree, results, twins
from small_models import Bag, ByIndex, Packed
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

from sase_fast import optimize


def test_its_parameters_and_its_face_stay():
    model = Packed()
    before = [*model.parameters()], [*model.state_dict()], repr(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    eager = copy.deepcopy(model)
    assert optimize(model) is model
    for net, steps in [(eager, torch.optim.SGD(eager.parameters(), lr=1)), (model, optimizer)]:
        for _ in range(3):
            results(net, torch.ones(4, 7, 6))
            steps.step()
    assert all(a is b for a, b in zip(model.parameters(), before[0], strict=True))
    assert ([*model.state_dict()], repr(model)) == before[1:]
    assert isinstance(model, Packed)
    assert [*inspect.signature(model.forward).parameters] == ["x"]
    assert_close(model.state_dict(), eager.state_dict())
    Packed().load_state_dict(model.state_dict())


def _saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        _saved_and_loaded,
        lambda model: pickle.loads(pickle.dumps(model, protocol=0)),
        optimize,
        lambda model: model.double().float(),
    ],
)
@pytest.mark.parametrize(
    ("make", "kernels"), [(ByIndex, ["linear", "scorer"]), (Packed, ["recurrent", "pooling"])]
)
def test_a_copy_is_optimised_and_uses_its_own_weights(ran, change, make, kernels):
    eager, model = twins(make())
    agree(eager, model, ran, kernels)
    other = change(model)
    for net in (eager, other):
        for weight in net.parameters():
            weight.data *= 2
    agree(eager, other, ran, kernels)


def test_a_shallow_copy_runs_its_own_layers(ran):
    eager, model = twins(Bag())
    agree(eager, model, ran, BOTH)
    replica = model._replicate_for_data_parallel()
    eager.head = replica.head = nn.Linear(8, 2)
    x = torch.randn(4, 7, 6)
    assert_close(replica(x), eager(x))


class OwnLstm(nn.LSTM):
    def forward(self, x):
        return super().forward(x.flip(1))[0] * 3


def test_a_recurrent_subclass_keeps_its_forward_and_gets_the_kernel(ran):
    eager, model = twins(OwnLstm(6, 3))
    for net in (model, _saved_and_loaded(model)):
        assert isinstance(net, OwnLstm)
        agree(eager, net, ran, ["recurrent"])


@pytest.mark.parametrize("late", [False, True])
def test_parametrised_layers_can_be_put_back(ran, late):
    eager, model = First(nn.GRU(6, 3)), First(nn.GRU(6, 3))
    model.load_state_dict(eager.state_dict())
    for net in (eager, optimize(model) if late else model):
        parametrizations.weight_norm(net.layer, "weight_hh_l0")
    agree(eager, optimize(model), ran, ["recurrent"])
    for net in (eager, model):
        parametrize.remove_parametrizations(net.layer, "weight_hh_l0")
    agree(eager, model, ran, ["recurrent"])


TOOLS = {
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    "export": lambda model, x: torch.export.export(
        model, (x,), dynamic_shapes=({1: torch.export.Dim("n")},)
    ).module(),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "script": lambda model, x: torch.jit.script(model),
    "trace": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "vmap": lambda model, x: lambda x: torch.vmap(model)(x[None])[0],
}


@pytest.mark.parametrize("tool", TOOLS)
def test_other_tools_see_the_model_as_it_was(ran, tool):
    if tool in ("script", "trace") and not hasattr(torch.jit, tool):
        pytest.skip("this torch has no TorchScript")
    (eager, model), x = twins(Bag()), torch.randn(4, 7, 6)
    agree(eager, model, ran, BOTH)
    ran.clear()
    assert_close(TOOLS[tool](model, x)(x), eager(x))
    assert not ran
    agree(eager, model, ran, BOTH, calls=1)


def test_a_part_that_is_compiled_already_stays_compiled():
    graphs = []
    tail = torch.compile(First(Doubled(3, 3)), backend=lambda g, _: graphs.append(g) or g)
    model = optimize(nn.Sequential(Bag(), tail))
    for _ in range(2):
        model(torch.randn(4, 7, 6))
    assert graphs


def test_distributed_data_parallel(ran, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/ranks", rank=0, world_size=1)
    try:
        eager, wrap = Bag(), nn.parallel.DistributedDataParallel
        for model in (wrap(optimize(copy.deepcopy(eager))), optimize(wrap(copy.deepcopy(eager)))):
            agree(eager, model, ran, BOTH, calls=3)
    finally:
        torch.distributed.destroy_process_group()


def test_the_names_that_pickles_store():
    stored = pickle.dumps(optimize(First(OwnLstm(6, 3))), protocol=2)
    assert set(re.findall(rb"csase_fast(.*)\n(\w+)", stored)) == {
        (b"._optimize.subclass", b"rebuilt"),
        (b"._optimize.watch", b"watched"),
        (b"._optimize.watch", b"Watch"),
        (b"._optimize.recurrent", b"over_our_layer"),
    }


class OldSuper(Bag):
    def forward(self, x):
        return super(type(self), self).forward(x)


class OldSuperLstm(nn.LSTM):
    def forward(self, x):
        return super(self.__class__, self).forward(x)[0]


@pytest.mark.parametrize(
    "make", [OldSuper, lambda: OldSuperLstm(6, 3), lambda: torch.fx.symbolic_trace(Bag())]
)
def test_a_class_that_a_subclass_would_break_is_kept(ran, make):
    eager, model = twins(make())
    getattr(model, "recompile", list)()
    agree(eager, model, ran, [])


def test_a_registry_of_subclasses_and_the_names_of_arguments_stay():
    registry = []

    class Registered(Bag):
        def __init_subclass__(cls):
            registry.append(cls)

    model = optimize(Registered())
    assert type(model) is not Registered
    assert (registry, inspect.getfullargspec(model.forward).args) == ([], ["self", "x"])
