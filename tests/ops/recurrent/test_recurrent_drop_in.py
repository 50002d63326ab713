"""Whatever works on torch's layer works on ours, and gives the same results."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sase_fast
from sase_fast._core.extension import Obstacle
from sase_fast._ops.recurrent import kernel

LENGTHS = [4, 6, 1]


def both(cell, **options):
    """Ours and torch's, with the same weights."""
    options = {"bidirectional": True, "num_layers": 2} | options
    ours, theirs = getattr(sase_fast, cell)(5, 4, **options), getattr(nn, cell)(5, 4, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def tokens(**options):
    return torch.randn(6, 3, 5, generator=torch.Generator().manual_seed(1), **options)


def packed(x):
    return pack_padded_sequence(x, LENGTHS, enforce_sorted=False)


def by_packing(layer, x):
    output, last = layer(packed(x))
    return pad_packed_sequence(output)[0], last


def step(layer, x=None, call=lambda layer, x: layer(x)):
    """The results, and the gradients of x and of the parameters."""
    x = (tokens() if x is None else x).requires_grad_()
    torch.manual_seed(3)
    results = call(layer, x)
    layer.zero_grad()
    output = results[0].data if isinstance(results[0], PackedSequence) else results[0]
    (output.sin().sum() + results[1][0].square().sum()).backward()
    return results, x.grad, {name: p.grad for name, p in layer.named_parameters()}


def with_lengths(layer, x):
    return layer(x, lengths=LENGTHS)


def test_the_same_seed_gives_the_same_layer(cell):
    layers = []
    for source in (sase_fast, nn):
        torch.manual_seed(0)
        layers.append(getattr(source, cell)(5, 4, 2, True, True, 0.5, True))
    assert isinstance(layers[0], type(layers[1]))
    assert repr(layers[0]) == repr(layers[1])
    assert_close(layers[0].state_dict(), layers[1].state_dict(), rtol=0, atol=0)
    assert repr(getattr(sase_fast, cell)(5, 4, precision="tf32")).endswith("precision='tf32')")


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("shape", [(6, 3, 5), (6, 5), (1, 1, 5)], ids=str)
def test_shapes_and_states(cell, launches, shape, batch_first):
    ours, theirs = both(cell, batch_first=batch_first)
    x = torch.randn(shape)
    hx = theirs(x)[1]
    assert_close(ours(x, hx), theirs(x, hx), check_stride=min(shape) > 1)
    assert_close(ours(input=x, hx=hx), theirs(x, hx))
    assert launches


def test_no_sequences(cell):
    for dtype in (torch.float32, torch.float64):
        ours, theirs = both(cell, dtype=dtype)
        x = torch.randn(6, 0, 5, dtype=dtype)
        assert_close(ours(x, lengths=[]), theirs(x))
        assert not any(grad.any() for grad in step(ours, x)[2].values())


def test_one_sequence_takes_a_length(cell):
    ours, theirs = both(cell)
    x = tokens()[:, 0]
    for lengths in (4, [4], torch.tensor(4, dtype=torch.int32)):
        output, last = ours(x, lengths=lengths)
        assert_close((output[:4], last), theirs(x[:4]))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("call", [lambda m, x: m(x), lambda m, x: m(packed(x))])
def test_dropout_between_layers_draws_as_torch_does(cell, call, batch_first):
    ours, theirs = both(cell, dropout=0.5, batch_first=batch_first)
    assert_close(step(ours, call=call), step(theirs, call=call))
    assert_close(step(ours.eval(), call=call), step(theirs.eval(), call=call))


def drop_weights(layer):
    """As AWD-LSTM does."""
    layer.raw = layer._parameters.pop("weight_hh_l0")
    layer.register_forward_pre_hook(
        lambda m, _: setattr(m, "weight_hh_l0", nn.functional.dropout(m.raw, 0.5))
    )


def tie(layer):
    layer.weight_hh_l0_reverse = layer.weight_hh_l0


def write_data(layer):
    layer(tokens())
    layer.weight_hh_l1.data.mul_(3)
    layer.weight_ih_l0.data = layer.weight_ih_l0.data.flip(0).t().contiguous().t()
    layer.bias_hh_l0.detach().numpy()[:] = 1


CHANGES = {
    "weight norm": lambda m: parametrizations.weight_norm(m, "weight_hh_l0"),
    "old weight norm": lambda m: nn.utils.weight_norm(m, "weight_ih_l1"),
    "pruning": lambda m: prune.l1_unstructured(m, "weight_hh_l0_reverse", 0.5),
    "weight dropout": drop_weights,
    "tied weights": tie,
    ".data": write_data,
    "hook": lambda m: m.register_forward_hook(lambda _, __, out: (2 * out[0], out[1])),
    "to and back": lambda m: m.double().float().flatten_parameters(),
    "spectral norm": lambda m: (
        torch.manual_seed(0),
        parametrizations.spectral_norm(m, "weight_hh_l0"),
    ),
    "frozen": lambda m: m.weight_ih_l0.requires_grad_(False),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights(cell, launches, change):
    ours, theirs = both(cell)
    for layer in (ours, theirs):
        CHANGES[change](layer)
    for _ in range(2):
        assert_close(step(ours), step(theirs))
        for layer in (ours, theirs):
            torch.optim.SGD(layer.parameters(), 0.1).step()
    assert launches.count("backward") == 4


def test_weights_that_are_written_into_torchs_own_list(cell):
    ours, theirs = both(cell)
    for layer in (ours, theirs):
        layer._flat_weights = [2 * w for w in layer._flat_weights]
    assert_close(step(ours), step(theirs))


def test_a_batch_first_input_may_change_in_place_or_come_from_inference_mode(cell):
    def residual(layer, x):
        x = x * 1
        output, last = layer(x)
        x += output[:, :, :5]
        return x, last

    with torch.inference_mode():
        features = tokens()
    ours, theirs = both(cell, batch_first=True)
    for call in (residual, lambda layer, _: layer(features)):
        assert_close(step(ours, call=call), step(theirs, call=call))
    assert not ours(packed(tokens()))[0].data.detach_().requires_grad


def test_copies_and_pickles(cell):
    ours, theirs = both(cell)
    ours.precision = "tf32"
    stored = pickle.dumps(ours)
    assert b"_ops" not in stored
    for other in (copy.deepcopy(ours), pickle.loads(stored)):
        ours.reset_parameters()
        assert (type(other), other.precision) == (type(ours), "tf32")
        assert_close(step(other), step(theirs))


def test_results_and_lengths_may_be_changed_in_place(cell):
    ours, theirs = both(cell)

    def changing(layer, x):
        lengths = torch.tensor(LENGTHS)
        output, last = layer(x, lengths=lengths)
        lengths.fill_(6)
        return output.relu_(), last

    def expected(layer, x):
        output, last = by_packing(layer, x)
        return output.relu(), last

    assert_close(step(ours, call=changing), step(theirs, call=expected))


def test_backward_twice_and_after_a_change(cell):
    ours, _ = both(cell)
    loss = ours(tokens())[0].sum()
    first = torch.autograd.grad(loss, ours.weight_hh_l0, retain_graph=True)
    assert_close(torch.autograd.grad(loss, ours.weight_hh_l0, retain_graph=True), first)
    ours.weight_hh_l0.data = torch.zeros(3, 4)
    with pytest.raises(RuntimeError, match="weight_hh has shape"):
        loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(cell, reentrant):
    ours, theirs = both(cell)

    def call(layer, x):
        output = checkpoint(lambda t: with_lengths(layer, t)[0], x, use_reentrant=reentrant)
        return output, output

    assert_close(step(ours, call=call), step(theirs, call=lambda m, x: by_packing(m, x)[:1] * 2))


@pytest.mark.parametrize("call", [with_lengths, by_packing])
def test_second_derivatives(cell, call):
    def penalised(layer, call):
        x = tokens(requires_grad=True)
        (dx,) = torch.autograd.grad(call(layer, x)[0].sin().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), [x, *layer.parameters()])

    ours, theirs = both(cell)
    tie(ours), tie(theirs)
    assert_close(penalised(ours, call), penalised(theirs, by_packing))


def test_torch_func(cell):
    ours, theirs = both(cell)
    x, direction = tokens(), torch.randn(6, 3, 5)

    def output(t):
        return with_lengths(ours, t)[0]

    jacobian = torch.autograd.functional.jacobian(lambda t: by_packing(theirs, t)[0], x)
    assert_close(torch.func.jacrev(output)(x), jacobian)
    assert_close(torch.autograd.functional.jacobian(output, x, vectorize=True), jacobian)
    tangent = (jacobian * direction).sum((3, 4, 5))
    assert_close(torch.func.jvp(output, (x,), (direction,))[1], tangent)
    with torch.autograd.forward_ad.dual_level():
        dual = output(torch.autograd.forward_ad.make_dual(x, direction))
        assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent, tangent)

    def loss(weights, sequence, length):
        return torch.func.functional_call(ours, weights, sequence, {"lengths": length})[0].sum()

    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 1, 0))
    found = per_sample(dict(ours.named_parameters()), x, torch.tensor(LENGTHS))
    theirs(x[:4, 0])[0].sum().backward()
    assert_close(found["weight_hh_l0"][0], theirs.weight_hh_l0.grad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(cell, launches, dtype):
    ours, theirs = both(cell)
    for call, reference in [(lambda m, x: m(x),) * 2, (with_lengths, by_packing)]:
        got = step(ours, call=torch.autocast("cpu", dtype)(call))
        assert_close(got, step(theirs, call=reference), rtol=0.05, atol=0.05, check_dtype=False)
        casts = cell == "LSTM" and call is not with_lengths  # as torch's layers do
        assert got[0][0].dtype == (dtype if casts else torch.float32)
    with torch.autocast("cpu", dtype):
        assert ours(tokens().to(dtype))[0].dtype == dtype
    assert launches.count("forward") == 6


@pytest.mark.parametrize("options", [{"dtype": torch.float64}, {"proj_size": 3}], ids=str)
def test_what_the_kernel_does_not_cover(launches, options):
    ours, theirs = both("LSTM", **options)
    x = tokens(dtype=options.get("dtype"))
    assert_close(step(ours, x.clone()), step(theirs, x.clone()), rtol=0, atol=0)
    assert_close(step(ours, x.clone(), with_lengths), step(theirs, x.clone(), by_packing))
    assert not launches


def test_without_the_extension(cell, monkeypatch):
    ours, theirs = both(cell)
    monkeypatch.setattr(kernel, "obstacle", Obstacle(f"a {cell} test removed it"))
    with pytest.warns(RuntimeWarning, match="slower.*test removed it"):
        assert_close(step(ours, call=with_lengths), step(theirs, call=by_packing))


def test_meta_tensors_and_a_default_device(cell, launches):
    with torch.device("meta"):
        output, _ = both(cell)[0](torch.empty(6, 3, 5), lengths=LENGTHS)
    assert (output.shape, output.is_meta) == ((6, 3, 8), True)
    (ours, theirs), x = both(cell), tokens()
    with torch.device("meta"):
        got = with_lengths(ours, x)
    assert_close(got, by_packing(theirs, x))


def test_inference_mode_and_the_profiler(cell):
    ours, theirs = both(cell)
    with torch.inference_mode():
        assert_close(with_lengths(ours, tokens()), by_packing(theirs, tokens()))
    with torch.profiler.profile() as profile:
        got = step(ours, call=by_packing)
    assert_close(got, step(theirs, call=by_packing))
    assert {"sase_fast::recurrent", "sase_fast::recurrent_backward"} <= {
        event.name for event in profile.events()
    }


def test_flops_are_those_of_torchs_gru():
    counts = []
    for layer in both("GRU"):
        with FlopCounterMode(display=False) as counter:
            layer(tokens(requires_grad=True), torch.ones(4, 3, 4, requires_grad=True))[
                0
            ].sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, lengths=None):
        self.layer.flatten_parameters()
        output, last = self.layer(x.tanh(), lengths=lengths)
        return output + 1, last


def expected_of(theirs):
    def call(model, x):
        output, last = by_packing(model.layer, x.tanh())
        return output + 1, last

    return step(Model(theirs), call=call)


@pytest.mark.parametrize(
    "backend", ["aot_eager", "sase_fast_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compiled_with_no_graph_break(cell, launches, backend):
    ours, theirs = both(cell)
    torch.compiler.reset()
    compiled = torch.compile(Model(ours), backend=backend, fullgraph=True, dynamic=True)
    got = step(Model(ours), call=lambda _, x: compiled(x, torch.tensor(LENGTHS)))
    assert_close(got, expected_of(theirs))
    assert launches == ["forward"] * 2 + ["backward"] * 2
    with torch.compiler.set_stance("fail_on_recompile"):
        x = torch.randn(9, 7, 5, requires_grad=True)
        assert_close(compiled(x, torch.arange(7)), Model(ours)(x, torch.arange(7)))
        with pytest.raises(ValueError, match="lengths holds 10"):
            compiled(x, torch.arange(7) + 4)


def test_dynamo_may_be_imported_first_or_last_and_still_refuses_torchs_layer(python):
    program = """
import {}, {}, torch
for source in (sase_fast, torch.nn):
    model = torch.nn.Sequential(source.GRU(2, 2))
    print(torch._dynamo.explain(model)(torch.ones(3, 2)).graph_count)
"""
    for order in [("sase_fast", "torch._dynamo"), ("torch._dynamo", "sase_fast")]:
        assert python("-c", program.format(*order)).stdout.split() == ["1", "0"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_compiled_with_packing_or_without_the_kernel(cell, dtype, monkeypatch):
    ours, theirs = both(cell, dtype=dtype)
    torch.compiler.reset()
    unpack = torch.compiler.disable(pad_packed_sequence)  # torch 2.11 fails to compile it
    monkeypatch.setitem(globals(), "pad_packed_sequence", unpack)
    for call in (by_packing, with_lengths):
        got = step(ours, tokens(dtype=dtype), torch.compile(call, backend="aot_eager"))
        assert_close(got, step(theirs, tokens(dtype=dtype), by_packing))


@pytest.mark.parametrize("grad", [False, True])
def test_export(cell, grad):
    ours, theirs = both(cell)
    n, batch = torch.export.Dim("n"), torch.export.Dim("batch")
    example = torch.randn(9, 2, 5), torch.tensor([9, 2])
    with torch.set_grad_enabled(grad):
        program = torch.export.export(
            Model(ours), example, dynamic_shapes=({0: n, 1: batch}, {0: batch})
        )
    torch.export.save(program, stored := io.BytesIO())
    module = torch.export.load(stored).module()
    assert_close(step(module, call=lambda m, x: m(x, torch.tensor(LENGTHS))), expected_of(theirs))


def test_export_without_the_kernel(cell):
    model = Model(both(cell, dtype=torch.float64)[0])
    x, lengths = tokens(dtype=torch.float64), torch.tensor(LENGTHS)
    program = torch.export.export(model, (x, lengths.flip(0)))
    assert_close(program.module()(x, lengths), model(x, lengths))


def test_symbolic_trace(cell):
    ours, theirs = both(cell)

    class Indexing(Model):
        def forward(self, x, lengths):
            results = self.layer(x.tanh(), lengths=lengths)
            return results[0] + 1, results[1]

    graph = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(Indexing(ours))))
    assert_close(step(graph, call=lambda m, x: m(x, LENGTHS)), expected_of(theirs))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("change", ["pruning", "hook"])
@pytest.mark.parametrize("tracer", ["fx", "jit"] if hasattr(torch.jit, "trace") else ["fx"])
def test_tracing_a_layer_with_hooks(cell, tracer, change):
    trace = torch.jit.trace if tracer == "jit" else lambda m, _: torch.fx.symbolic_trace(m)
    ours, theirs = both(cell)
    for layer in (ours, theirs):
        CHANGES[change](layer)
    assert_close(trace(nn.Sequential(ours), tokens())(tokens()), theirs(tokens()))
    assert_close(ours(tokens()), theirs(tokens()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript(cell):
    class WithLengths(Model):
        def forward(self, x, lengths):
            return self.layer(x, lengths=lengths)

    class Both(Model):
        def forward(self, x, lengths):
            output, last = self.layer(x)
            packed, last = self.layer(pack_padded_sequence(x, lengths, True, False), last)
            return output, packed.data, last, self.layer(x[0], self.layer(x[1])[1])

    ours, theirs = both(cell, batch_first=True)
    given = torch.randn(3, 6, 5), torch.tensor(LENGTHS)
    model = Both(ours)
    for layer in (ours, theirs):
        layer._parameters["weight_hh_l0"] = nn.Parameter(layer.weight_hh_l0.detach() * 2)
    assert_close(torch.jit.script(model)(*given), Both(theirs)(*given))
    with pytest.raises(RuntimeError, match="lengths"):
        torch.jit.script(WithLengths(ours))
    assert_close(model(*given), Both(theirs)(*given))
    assert (model.layer, type(ours)) == (ours, getattr(sase_fast, cell))
    traced = torch.jit.trace(Model(ours), (torch.randn(2, 9, 5), torch.tensor([9, 2])))
    assert_close(traced(*given), Model(ours)(*given))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("with_bounds", [False, True])
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(cell, dynamo, with_bounds, tmp_path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model, path = Model(both(cell, batch_first=True)[0]).eval(), tmp_path / "model.onnx"
    example = (torch.randn(2, 9, 5), torch.tensor([9, 2]))[: 1 + with_bounds]
    axes = dict([("x", {0: "batch", 1: "n"}), ("lengths", {0: "batch"})][: len(example)])
    dynamic = {"dynamic_shapes" if dynamo else "dynamic_axes": axes}
    torch.onnx.export(model, example, path, input_names=[*axes], dynamo=dynamo, **dynamic)
    assert [node.op_type for node in onnx.load(path).graph.node].count(cell) == 2

    given = (torch.randn(4, 7, 5), torch.tensor([4, 0, 6, 1]))[: len(example)]
    feed = {name: t.numpy() for name, t in zip(axes, given, strict=True)}
    output, last = model(*given)
    got = map(torch.tensor, runtime.InferenceSession(path).run(None, feed))
    assert_close([*got], [output, *(last if cell == "LSTM" else [last])])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_of_the_layer_alone(cell, dynamo, tmp_path):
    runtime, (ours, theirs) = pytest.importorskip("onnxruntime"), both(cell)
    path = tmp_path / "layer.onnx"
    torch.onnx.export(ours.eval(), (tokens(),), path, input_names=["x"], dynamo=dynamo)
    output, *_ = runtime.InferenceSession(path).run(None, {"x": tokens().numpy()})
    assert_close(torch.tensor(output), theirs(tokens())[0])


def test_the_ops_keep_torchs_rules(cell):
    layer = getattr(sase_fast, cell)(5, 16, bidirectional=True)  # so that all of `saved` is written
    inputs = tokens(requires_grad=True), None, None, *layer.parameters(), torch.tensor([6, 6, 6])
    arguments = *inputs, None, cell == "LSTM", torch.float32, False, False, True
    torch.library.opcheck(torch.ops.sase_fast.recurrent.default, arguments)


@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True, "padding_value": -2, "total_length": 12}]
)
def test_unpacking_has_torchs_results_and_one_step_of_backward(cell, options):
    ours, theirs = both(cell)
    x, found = torch.randn(9, 6, 5, requires_grad=True), []
    for layer in (ours, theirs):
        output = layer(pack_padded_sequence(x, [9, 8, 8, 5, 2, 1]))[0]
        padded, lengths = pad_packed_sequence(output, **options)
        with torch.profiler.profile() as profile:
            grad = torch.autograd.grad(padded.sin().sum(), x)
        copies = sum(event.name.endswith("CopySlices") for event in profile.events())
        found.append((copies, padded, padded.stride(), lengths, grad))
    assert found[0][0] == 0 < found[1][0]
    assert_close(found[0][1:], found[1][1:])


def test_the_batch_sizes_that_it_returns_serve_as_any(cell):
    layers = [both(cell)[0], getattr(sase_fast, cell)(8, 3), getattr(nn, cell)(8, 3)]
    layers[2].load_state_dict(layers[1].state_dict())
    given = pack_padded_sequence(torch.randn(9, 5, 5), [9, 8, 5, 2, 1])
    output = layers[0](given)[0]
    sizes = output.batch_sizes
    assert sizes.tolist() == sizes.numpy().tolist() == given.batch_sizes.tolist()
    made = copy.deepcopy(sizes), pickle.loads(pickle.dumps(sizes)), torch.cat([sizes]), sizes[1:]
    assert {type(t) for t in made} == {torch.Tensor}
    assert_close(layers[1](output), layers[2](output))
    pool = sase_fast.StructuredSelfAttention(8, 4, 2)
    assert_close(pool(output), pool(output._replace(batch_sizes=given.batch_sizes)))
