"""Our layer and torch's with the same weights, and what to do with both."""

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import sase_fast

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
