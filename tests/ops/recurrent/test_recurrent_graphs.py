"""The LSTM and the GRU when they are compiled, traced or exported."""

import io
import pickle

import pytest
import torch
from recurrent_pairs import CHANGES, LENGTHS, both, by_packing, step, tokens, with_lengths
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import sase_fast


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


def test_compiled_with_weights_that_are_written_into_torchs_own_list(cell):
    ours, theirs = both(cell)
    torch.compiler.reset()
    compiled = torch.compile(lambda layer, x: layer(x), backend="aot_eager", fullgraph=True)
    assert_close(step(ours, call=compiled), step(theirs))
    for layer in (ours, theirs):
        layer._flat_weights = [2 * w for w in layer._flat_weights]
    assert_close(step(ours, call=compiled), step(theirs))
    for layer in (ours, theirs):  # a new parameter makes the whole list out of date
        layer._parameters["bias_hh_l0"] = nn.Parameter(torch.ones_like(layer.bias_hh_l0))
    assert_close(step(ours, call=compiled), step(theirs))


@pytest.mark.parametrize(
    "change", ["weight norm", "pruning", "tied weights", ".data", "to and back"]
)
def test_compiled_with_changed_weights(cell, change):
    ours, theirs = both(cell)
    for layer in (ours, theirs):
        CHANGES[change](layer)
    torch.compiler.reset()
    compiled = torch.compile(lambda layer, x: layer(x), backend="eager")
    for _ in range(2):
        assert_close(step(ours, call=compiled), step(theirs))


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
