"""Bad arguments get an error that names them, with the kernel and without it."""

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import sase_fast


def sized(x, *sizes):
    return PackedSequence(x.flatten(0, 1), torch.tensor(sizes))


def states(layer, t):
    return (t, t) if isinstance(layer, torch.nn.LSTM) else t


# Each takes a layer of 5 features and 4 units, and x [6, 3, 5].
CALLS = {
    "expected a tensor": (TypeError, lambda m, x: m(x.tolist())),
    "sparse": (TypeError, lambda m, x: m(x.to_sparse())),
    "2 or 3 dimensions": (ValueError, lambda m, x: m(x[None])),
    "input is torch.int64": (ValueError, lambda m, x: m(x.long())),
    "input is torch.float16": (ValueError, lambda m, x: m(x.half())),
    "input_size = 5": (RuntimeError, lambda m, x: m(x[..., :4])),
    "input_size = 5 last": (RuntimeError, lambda m, x: m(pack_sequence(x[..., :4]))),
    "at least one step": (RuntimeError, lambda m, x: m(x[:0])),
    r"h_0 has shape \[1, 2, 4\]": (RuntimeError, lambda m, x: m(x, states(m, x[:1, :2, :4]))),
    r"expected \[1, 4\]": (RuntimeError, lambda m, x: m(x[:, 0], states(m, x[:1, :, :4]))),
    r"expected \[1, 6, 4\]": (
        RuntimeError,
        lambda m, x: m(pack_sequence(x), states(m, x[:1, :, :4])),
    ),
    "h_0 is torch.float16": (RuntimeError, lambda m, x: m(x, states(m, x[:1, :, :4].half()))),
    "lengths holds 7": (ValueError, lambda m, x: m(x, lengths=[1, 7, 2])),
    "lengths holds -1": (ValueError, lambda m, x: m(x, lengths=[1, -1, 2])),
    "Is batch_first right": (ValueError, lambda m, x: m(x, lengths=[1] * 6)),
    "expected integers": (TypeError, lambda m, x: m(x, lengths=torch.ones(3))),
    "list of ints": (TypeError, lambda m, x: m(x, lengths="123")),
    "has its lengths": (ValueError, lambda m, x: m(pack_sequence(x), lengths=[3] * 6)),
    "counts 19 tokens": (ValueError, lambda m, x: m(sized(x, 10, 9))),
    "never rise": (ValueError, lambda m, x: m(sized(x, 8, 10))),
    "positive counts": (ValueError, lambda m, x: m(sized(x, 19, -1))),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("message", CALLS)
def test_a_bad_call(cell, message, dtype):
    error, call = CALLS[message]
    with pytest.raises(error, match=message):
        call(getattr(sase_fast, cell)(5, 4, dtype=dtype), torch.randn(6, 3, 5, dtype=dtype))


@pytest.mark.parametrize("devices", ["meta cpu meta", "meta meta cpu", "cpu meta cpu"])
def test_input_weights_and_states_share_a_device(cell, devices):
    of_input, of_weights, of_states = devices.split()
    layer, h0 = getattr(sase_fast, cell)(5, 4, device=of_weights), torch.ones(1, 3, 4).to(of_states)
    with pytest.raises(RuntimeError, match="is on meta, expected"):
        layer(torch.ones(6, 3, 5, device=of_input), (h0, h0) if cell == "LSTM" else h0)


def test_an_unknown_precision(cell):
    with pytest.raises(ValueError, match="precision is 'fast'"):
        getattr(sase_fast, cell)(5, 4, precision="fast")


@pytest.mark.parametrize("name", ["weight_ih_l0", "weight_hh_l0", "bias_hh_l0_reverse"])
@pytest.mark.parametrize(
    ("message", "spoil"),
    [
        ("has shape", lambda p: setattr(p, "data", p.data[1:])),
        ("is torch.float64", lambda p: setattr(p, "data", p.data.double())),
        ("not allocated", lambda p: p.untyped_storage().resize_(0)),
    ],
)
def test_a_weight_that_the_kernel_cannot_read(cell, name, message, spoil):
    layer, x = getattr(sase_fast, cell)(5, 4, bidirectional=True), torch.randn(6, 3, 5)
    layer(x)
    spoil(getattr(layer, name))
    with pytest.raises((RuntimeError, ValueError), match=f"{message}|as the weights are"):
        layer(x)


def test_the_backward_op_checks_what_was_saved():
    layer, x = sase_fast.GRU(5, 4), torch.randn(6, 3, 5)
    inputs = x, None, None, *layer.state_dict().values(), *[None] * 6
    arguments = *inputs, False, torch.float32, False, False
    output, _, _, saved = torch.ops.sase_fast.recurrent(*arguments, True)
    for message, given in {"saved": (saved[:, 1:], output), "output": (saved, output[1:])}.items():
        with pytest.raises(RuntimeError, match=f"{message} has shape"):
            torch.ops.sase_fast.recurrent_backward(*arguments, *given, None, None, [True] * 11)
