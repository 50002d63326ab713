"""What `optimize` speeds up, and that nothing else about the model changes."""

import copy
import inspect
import io
import pickle
import re
import warnings
from collections import OrderedDict, UserDict, deque
from types import SimpleNamespace
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from small_models import Bag, ByIndex, FailsWhenCompiled, Packed, PerChannel, ReadsInALoop, scorer
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sase_fast
from sase_fast import optimize
from sase_fast._fuser import input_layer
from sase_fast._optimize import plan

BOTH = ["linear", "pooling"]


def results(model, *inputs, call=lambda model, *inputs: model(*inputs)):
    torch.manual_seed(1)
    inputs = [t.clone().requires_grad_(torch.is_grad_enabled()) for t in inputs]
    output = call(model, *(t.clone() for t in inputs))
    if not output.requires_grad:
        return output
    model.zero_grad()
    output.sin().sum().backward()
    return output, inputs[0].grad, [p.grad for p in model.parameters()]


def twins(model):
    return copy.deepcopy(model), optimize(model)


def agree(eager, model, ran, kernels, calls=2, n=7, **options):
    """On the call that traces and on the next ones, of which the last runs these kernels."""
    for _ in range(calls):
        inputs = (torch.randn(4, n, 6).to(next(eager.parameters())),)
        expected = results(eager, *inputs, **options)
        ran.clear()
        assert_close(results(model, *inputs, **options), expected, rtol=1e-4, atol=1e-5)
    assert ran == kernels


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


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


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


class OwnLstm(nn.LSTM):
    def forward(self, x):
        return super().forward(x.flip(1))[0] * 3


class First(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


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

    agree(*twins(Attributed()), ran, ["scorer"], call=gradients)


class EditsInPlace(Bag):
    def forward(self, x):
        h = self.first(x.mul_(2)).mul_(3)
        return self.head((self.score(h).softmax(1) * h).sum(1))


@pytest.mark.parametrize("entry", [nn.Module.__call__, lambda model, x: model.forward(x)])
def test_changes_in_place_to_the_input_and_to_an_input_layers_output(ran, entry):
    agree(*twins(EditsInPlace(activation=nn.GELU)), ran, ["linear", "scorer"], call=entry)


def test_dropout_keeps_its_rate(ran):
    model = optimize(ReadsInALoop(0.25, nn.Tanh))
    kept = []
    model.first.register_forward_hook(lambda _, x, y: kept.append((y != 0).float().mean()))
    for _ in range(2):
        model(torch.randn(4, 500, 6))
    assert ran == ["linear", "scorer"]
    assert_close(kept[1], torch.tensor(0.75), rtol=0, atol=0.02)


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


def test_a_model_that_is_entered_by_another_method(ran):
    eager, model = twins(nn.ModuleDict({"nets": nn.ModuleList([Bag()])}))
    agree(eager, model, ran, BOTH, call=lambda model, x: model["nets"][0].forward(x))


def test_the_layer_before_our_own_pooling(ran):
    first = Bag().first
    eager, model = twins(nn.Sequential(first, sase_fast.StructuredSelfAttention(8, 5, 2)))
    agree(eager, model, ran, BOTH)


def test_where_torch_compile_fails_the_rest_is_had_and_nothing_happens_twice(ran):
    eager, model = twins(FailsWhenCompiled())
    agree(eager, model, ran, ["linear", "scorer"], calls=3)
    assert model.calls == eager.calls
    assert_close(model.state_dict(), eager.state_dict())


def test_a_failure_at_a_later_size_counts_its_batch_once(ran):
    eager, model = twins(FailsWhenCompiled(from_batch=5))
    agree(eager, model, ran, BOTH)
    x = torch.randn(5, 7, 6)
    assert_close(results(model, x), results(eager, x), rtol=1e-4, atol=1e-5)
    assert model.calls == eager.calls
    assert_close(model.state_dict(), eager.state_dict())


def test_a_fault_of_our_own_is_named_and_stops_nothing(ran, monkeypatch):
    monkeypatch.setattr(input_layer, "replace", lambda graph, *_: graph.erase_node(None))
    with pytest.warns(RuntimeWarning, match="a bug in sase-fast"):
        agree(*twins(Bag()), ran, ["scorer"])


def test_the_callers_own_error_is_raised_and_costs_nothing(ran):
    eager, model = twins(Bag())
    for calls in (1, 2):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            model(torch.randn(4, 7, 9))
        agree(eager, model, ran, BOTH if calls == 2 else [], calls=1)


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
    def __init__(self):
        super().__init__()
        self.hidden, self.hops = nn.Linear(6, 5), nn.Linear(5, 70)

    def forward(self, h):
        a = self.hops(self.hidden(h).tanh()).softmax(1).mT
        return a @ h, a


def test_an_attention_that_is_returned_and_ignored_is_never_made(ran):
    agree(*twins(First(ManyHops())), ran, ["pooling"])


def test_the_names_that_pickles_store():
    stored = pickle.dumps(optimize(First(OwnLstm(6, 3))), protocol=2)
    assert set(re.findall(rb"csase_fast(.*)\n(\w+)", stored)) == {
        (b"._optimize.subclass", b"rebuilt"),
        (b"._optimize.watch", b"watched"),
        (b"._optimize.watch", b"Watch"),
        (b"._optimize.recurrent", b"over_our_layer"),
    }


class Remembers(Bag):
    def __init__(self, memory, remember):
        super().__init__()
        self.kept, self.remember = SimpleNamespace(memory=memory), remember

    def forward(self, x):
        self.remember(self.kept.memory)
        return super().forward(x) * len(self.kept.memory) * next(iter(self.kept.memory))


@pytest.mark.parametrize(
    ("memory", "remember"),
    [
        (deque(maxlen=2), lambda memory: memory.append(2)),
        (OrderedDict.fromkeys([1, 2, 3]), lambda memory: memory.move_to_end(next(iter(memory)))),
        ([], lambda memory: memory.append(2)),
    ],
)
def test_a_forward_that_changes_a_container_keeps_its_results(ran, memory, remember):
    """Whether the whole pooling or its scorer is fused depends on the torch."""
    agree(*twins(Remembers(copy.copy(memory), remember)), ran, ["linear", ANY], calls=5)


def test_numpy_scalars_stay_scalars():
    class Model(Bag):
        def forward(self, x):
            return super().forward(x), np.sqrt(x.shape[1])

    model = optimize(Model())
    assert {type(model(torch.randn(4, 7, 6))[1]) for _ in range(3)} == {np.float64}


class Checks(Bag):
    def __init__(self, take):
        super().__init__()
        self.take = take

    def forward(self, batch):
        y = super().forward(x := self.take(batch))
        if x.amax() > 1:
            raise ValueError("out of range")
        return y


def _rescaled(batch):
    batch["x"] = batch["x"] / 4
    return batch["x"]


@pytest.mark.parametrize("good_calls", [1, 3])
@pytest.mark.parametrize(
    ("take", "batch_of"), [(next, lambda x: iter([x / 4, x * 0])), (_rescaled, lambda x: {"x": x})]
)
def test_a_call_that_has_used_up_its_input_is_not_run_again(take, batch_of, good_calls):
    model = optimize(Checks(take))
    for _ in range(good_calls):
        model(batch_of(torch.ones(4, 7, 6)))
    with pytest.raises(ValueError, match="out of range"):
        model(batch_of(torch.full((4, 7, 6), 8.0)))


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
