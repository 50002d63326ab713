"""Whatever works on torch's layer works on ours, and gives the same results."""

import copy
import pickle

import pytest
import torch
from recurrent_pairs import (
    CHANGES,
    LENGTHS,
    both,
    by_packing,
    packed,
    step,
    tie,
    tokens,
    with_lengths,
)
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sase_fast
from sase_fast._core.extension import Obstacle
from sase_fast._ops.recurrent import kernel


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
    with torch.no_grad():
        ours.weight_hh_l0.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_an_input_that_is_replaced_before_backward(cell):
    x = tokens(requires_grad=True)
    loss = both(cell)[0](x)[0].sum()
    x.data = torch.zeros(6, 3, 900)
    with pytest.raises(RuntimeError, match="shape"):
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


@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("h_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("c_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_returns_torchs_dtype_for_any_initial_state(cell, x_dtype, h_dtype, c_dtype):
    h, c = (torch.ones(4, 3, 4, dtype=dtype) for dtype in (h_dtype, c_dtype))
    x, hx = packed(tokens().to(x_dtype)), (h, c) if cell == "LSTM" else h
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = (layer(x, hx)[0].data for layer in both(cell))
    assert_close(got, expected, rtol=0.05, atol=0.05)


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
