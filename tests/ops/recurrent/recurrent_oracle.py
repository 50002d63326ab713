"""The accuracy rule for the LSTM and the GRU. The truth is torch's layer on each sequence alone.

It shares nothing with the package, and knows no padding or packing.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from oracle import LAYOUTS, Tf32Product, largest, violations
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import sase_fast


@dataclass(frozen=True)
class Case:
    cell: str = "LSTM"
    lengths: tuple = (5, 9, 1, 9)
    n: int = 0  # 0 for the longest
    features: int = 7
    units: int = 19
    layers: int = 1
    bidirectional: bool = True
    bias: bool = True
    batch_first: bool = True
    padding: str = "lengths"  # or packed; or none, if all lengths are n
    layout: str = "contiguous"
    initial: bool = True
    dtype: torch.dtype = torch.float32
    precision: str = "auto"
    change: Callable | None = None  # edits the drawn tensors, given by name
    loss: tuple = ("output", "h", "c")  # the results on which a gradient arrives
    frozen: tuple = ()  # beginnings of names
    seed: int = 0

    @property
    def states(self):
        return "hc" if self.cell == "LSTM" else "h"

    def module(self, source, **options):
        sizes = self.features, self.units, self.layers, self.bias, self.batch_first
        return getattr(source, self.cell)(*sizes, bidirectional=self.bidirectional, **options)


def draw(case):
    """Inputs and weights by name, and the results' gradients. Tokens are [B, n, ·]."""
    torch.manual_seed(case.seed)
    batch, n, sides = len(case.lengths), case.n or max(case.lengths), 1 + case.bidirectional
    state = case.layers * sides, batch, case.units
    given = case.module(nn).state_dict() | {"x": torch.randn(batch, n, case.features)}
    given |= {f"{name}0": torch.randn(state) for name in case.states if case.initial}
    if case.change:
        case.change(given)
    grads = {name: torch.randn(state) for name in case.states}
    grads["output"] = torch.randn(batch, n, sides * case.units)
    grads = {name: g.to(case.dtype) for name, g in grads.items() if name in case.loss}
    return {name: t.to(case.dtype) for name, t in given.items()}, grads


def _in_tf32(case, weights, x, hx):
    """The equations of torch's documentation, with rounded products, on one sequence."""
    states = hx or [x.new_zeros(case.layers * 2, case.units)] * len(case.states)
    last = []
    for layer in range(case.layers):
        sides = []
        for suffix in ["", "_reverse"][: 1 + case.bidirectional]:

            def affine(t, kind, end=f"l{layer}{suffix}"):
                product = Tf32Product.apply(t, weights[f"weight_{kind}_{end}"].t())
                return (product + weights.get(f"bias_{kind}_{end}", 0)).split(case.units, 1)

            h, c, rows = states[0][len(last)][None], states[-1][len(last)][None], []
            for token in (x.flip(0) if suffix else x).split(1):
                a, b = affine(token, "ih"), affine(h, "hh")
                gates = [(u + v).sigmoid() for u, v in zip(a, b, strict=True)]
                if case.cell == "LSTM":
                    c = gates[1] * c + gates[0] * (a[2] + b[2]).tanh()
                    h = gates[3] * c.tanh()
                else:
                    h = torch.lerp((a[2] + gates[0] * b[2]).tanh(), h, gates[1])
                rows.append(h)
            sides.append(torch.cat(rows[::-1] if suffix else rows))
            last.append(torch.cat([h, c]))
        x = torch.cat(sides, 1)
    return x, torch.stack(last, 1)[: len(case.states)]


def _call(case, module, given, x, states, **options):
    """The output, and a tuple of the last states."""
    weights = {name: given[name] for name in module.state_dict()}
    hx = None if not states else states if case.cell == "LSTM" else states[0]
    output, last = torch.func.functional_call(module, weights, (x, hx), options)
    return output, last if case.cell == "LSTM" else (last,)


def _with_gradients(results, given, grads):
    free = {name: t for name, t in given.items() if t.requires_grad}
    reached = [name for name in grads if results[name].requires_grad]
    found = [torch.zeros_like(t) for t in free.values()]
    if free and reached:
        outputs, douts = [results[k] for k in reached], [grads[k].to(results[k]) for k in reached]
        found = torch.autograd.grad(outputs, [*free.values()], douts, materialize_grads=True)
    return {k: t.detach() for k, t in results.items()} | {
        f"d{name}": grad for name, grad in zip(free, found, strict=True)
    }


def plain(case, dtype):
    given, grads = draw(case)
    given = {k: t.to(dtype).requires_grad_(not k.startswith(case.frozen)) for k, t in given.items()}
    module, outputs, lasts = case.module(nn, dtype=dtype), [], []
    width = (1 + case.bidirectional) * case.units
    for i, (x, length) in enumerate(zip(given["x"], case.lengths, strict=True)):
        states = tuple(given[f"{name}0"][:, i] for name in case.states if case.initial)
        if length == 0:
            zeros = x.new_zeros(case.layers * (1 + case.bidirectional), case.units)
            output, last = x.new_zeros(0, width), states or [zeros] * len(case.states)
        elif case.precision == "tf32" and dtype == torch.float32:
            output, last = _in_tf32(case, given, x[:length], states)
        else:
            output, last = _call(case, module, given, x[:length], states)
        outputs.append(torch.cat([output, x.new_zeros(len(x) - length, width)]))
        lasts.append(torch.stack([*last]))
    results = dict(zip(case.states, torch.stack(lasts, 2), strict=True))
    return _with_gradients(results | {"output": torch.stack(outputs)}, given, grads)


@lru_cache(maxsize=32)
def limits(case):
    """The truth, and the largest error that the rule allows, by name."""
    truth, single = plain(case, torch.float64), case.dtype == torch.float32
    errors = dict.fromkeys(truth, 0.0)
    for extra in range(1 if single and case.precision == "auto" else 3):
        other = replace(case, seed=case.seed + extra)
        exact = plain(other, torch.float64) if extra else truth
        for name, t in plain(other, case.dtype).items():
            errors[name] = max(errors[name], largest(t - exact[name]))
    floor = 1e-5 if single else torch.finfo(case.dtype).eps
    return truth, {name: 2 * errors[name] + floor * largest(t) for name, t in truth.items()}


def run(case):
    """Our results and gradients, laid out as the truth is. Padding holds NaN, both ways."""
    given, grads = draw(case)
    lengths, n = torch.tensor(case.lengths), given["x"].shape[1]
    padding = (torch.arange(n) >= lengths[:, None])[:, :, None]
    given["x"] = given["x"].masked_fill(padding, torch.nan)
    if "output" in grads:
        grads["output"] = grads["output"].masked_fill(padding, torch.nan)
    given, grads = (
        {k: LAYOUTS[case.layout](t) if t.dim() > 1 else t for k, t in group.items()}
        for group in (given, grads)
    )
    given = {k: t.requires_grad_(not k.startswith(case.frozen)) for k, t in given.items()}

    x = given["x"] if case.batch_first else given["x"].transpose(0, 1)
    if case.padding == "packed":
        ordered = list(case.lengths) == sorted(case.lengths, reverse=True)
        x = pack_padded_sequence(x, lengths, case.batch_first, enforce_sorted=ordered)
    module = case.module(sase_fast, dtype=case.dtype, precision=case.precision)
    states = tuple(given[f"{name}0"] for name in case.states if case.initial)
    options = {"lengths": lengths} if case.padding == "lengths" else {}
    output, last = _call(case, module, given, x, states, **options)
    if case.padding == "packed":
        output = pad_packed_sequence(output, case.batch_first, total_length=n)[0]
    results = dict(zip(case.states, last, strict=True))
    results["output"] = output if case.batch_first else output.transpose(0, 1)
    results = _with_gradients(results, given, grads)
    for name in results.keys() & {"output", "dx"}:
        assert not results[name].masked_fill(~padding, 0).any(), name
    assert {t.dtype for t in results.values()} == {case.dtype}
    return results


def check(case):
    """In training, and in inference, where the kernel saves nothing."""
    truth, allowed = limits(case)
    got = run(case)
    assert {name: t.shape for name, t in got.items()} == {k: t.shape for k, t in truth.items()}
    assert not violations(got, truth, allowed)
    with torch.no_grad():
        inferred = run(replace(case, frozen=("",)))
    assert all(torch.equal(t, got[name]) for name, t in inferred.items())
    return got
