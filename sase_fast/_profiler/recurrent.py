"""Profiling the LSTM and the GRU: their workloads, their peers, and their error."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from .._ops.pool.routes import FUSED, PLAIN, Route
from .._ops.recurrent import routes
from .._ops.recurrent.module import GRU, LSTM
from . import runtimes
from .timing import Step


@dataclass(frozen=True)
class RecurrentWorkload:
    """One layer."""

    name: str
    cell: str  # LSTM or GRU
    batch: int
    n: int
    d: int
    units: int
    ragged: bool = True  # lengths fall evenly from n to n / 10
    padding: float = 0.0  # or this share of every sequence is padding
    directions: int = 2

    def lengths(self) -> Tensor | None:
        if not self.padding and not (self.ragged and self.batch > 1):
            return None
        first, last = (1, 0.1) if self.ragged else (1 - self.padding,) * 2
        shares = torch.linspace(first, last, self.batch, dtype=torch.float64)
        return (self.n * shares).long().clamp(min=1)

    @property
    def weights(self) -> int:
        return (
            self.directions * (4 if self.cell == "LSTM" else 3) * self.units * (self.d + self.units)
        )

    def flops(self, tokens: int, train: bool) -> int:
        """Useful work: that of the real tokens."""
        return 2 * tokens * self.weights * (3 if train else 1)


_SIZES = {
    "paper": (32, 200, 100, 300),
    "pairs": (64, 45, 300, 300),
    "clicks": (128, 100, 64, 64),
    "notes": (4, 1500, 100, 256),
    "single": (1, 40, 100, 300),
    "dense": (32, 100, 256, 256),
}
WORKLOADS = {
    (name := f"{cell.lower()}-{kind}"): RecurrentWorkload(name, cell, *sizes, kind != "dense")
    for cell in ("LSTM", "GRU")
    for kind, sizes in _SIZES.items()
}


@dataclass
class RecurrentProblem:
    workload: RecurrentWorkload
    layer: nn.RNNBase  # torch's
    h: Tensor  # the input, [n, B, d], which is torch's own layout
    lengths: Tensor | None
    doutput: Tensor
    train: bool

    @property
    def tokens(self) -> int:
        return len(self.h) * self.h.shape[1] if self.lengths is None else int(self.lengths.sum())


def make_problem(
    w: RecurrentWorkload, device: torch.device, dtype: torch.dtype, train: bool, _: None = None
) -> RecurrentProblem:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        layer = getattr(nn, w.cell)(w.d, w.units, bidirectional=w.directions == 2)
        x, doutput = (
            torch.randn(w.n, w.batch, size) for size in (w.d, w.directions * w.units * train)
        )
    layer, x = layer.to(device, dtype).requires_grad_(train), x.to(device, dtype)
    return RecurrentProblem(w, layer, x.requires_grad_(train), w.lengths(), doutput.to(x), train)


def _step(p: RecurrentProblem, layer: nn.Module, x: Any, doutput: Tensor, **options: Any) -> Step:
    """It returns the output, and in training the gradients of the parameters and of x too."""
    packed = isinstance(x, PackedSequence)
    leaves = [*layer.parameters(), x.data if packed else x]

    def forward() -> Any:
        output = layer(x, **options)[0]
        return output.data if packed else output

    def train() -> tuple[Tensor, ...]:
        output = forward()
        return output.detach(), *torch.autograd.grad(output, leaves, doutput)

    return train if p.train else forward


def _our_layer(p: RecurrentProblem, precision: str = "auto") -> nn.RNNBase:
    w, kind = p.workload, LSTM if p.workload.cell == "LSTM" else GRU
    layer = kind(w.d, w.units, bidirectional=w.directions == 2, precision=precision, device="meta")
    layer.load_state_dict(copy.deepcopy(p.layer.state_dict()), assign=True)
    layer.flatten_parameters()
    return layer.requires_grad_(p.train)


def fused(p: RecurrentProblem, backend: str = "auto", precision: str = "auto", **_: Any) -> Step:
    return _step(p, _our_layer(p, precision), p.h, p.doutput, lengths=p.lengths)


def _padded(p: RecurrentProblem) -> Step:
    """It reads the padding, and so gives another answer."""
    return _step(p, p.layer, p.h, p.doutput)


def _eager(p: RecurrentProblem) -> Step:
    """On a batch that was packed beforehand, and whose output stays packed."""
    if p.lengths is None:
        return _padded(p)
    x = pack_padded_sequence(p.h.detach(), p.lengths)
    x.data.requires_grad_(p.train)
    doutput = pack_padded_sequence(p.doutput, p.lengths).data if p.train else p.doutput
    return _step(p, p.layer, x, doutput)


class _ToExport(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Any:
        return self.layer(x, lengths=lengths)[0]


def _as_model(p: RecurrentProblem) -> tuple[nn.Module, list[Tensor]]:
    """It becomes ONNX's own node, with the lengths."""
    return _ToExport(_our_layer(p).float()), [p.h] if p.lengths is None else [p.h, p.lengths]


PEERS: dict[str, Callable[[RecurrentProblem], Step]] = {
    "eager": _eager,
    "padded": _padded,
    "onnx": lambda p: runtimes.onnx(*_as_model(p)),
    "openvino": lambda p: runtimes.openvino(*_as_model(p)),
}


def applicable(p: RecurrentProblem) -> list[str]:
    others = () if p.train or not p.h.is_cpu else runtimes.NAMES
    return ["eager", *([] if p.lengths is None else ["padded"]), *others]


def route_of(p: RecurrentProblem, *_: object) -> Route:
    if (reason := routes.why_no_kernel(p.layer, p.h, ())) is not None:
        return Route(PLAIN, "reference", reason)
    return Route(FUSED, "cpp", "the kernel can do all of it")


def errors(p: RecurrentProblem, step: Step) -> dict[str, float]:
    """max|got − truth| / max|truth|, against torch's layer in float64."""
    result = step()
    got = {"output": result[0] if p.train else result}
    layer, x = copy.deepcopy(p.layer).double(), p.h.detach().double().requires_grad_(p.train)
    # Packing's backward is quadratic in n. So each sequence is taken twice, as it is and with its
    # padding first, and each direction's output comes from the copy whose padding it meets last.
    steps = torch.arange(len(x), device=x.device)[:, None]
    lengths = len(x) if p.lengths is None else p.lengths.to(x.device)
    later, back = (((steps + by) % len(x))[:, :, None] for by in (lengths, -lengths))
    sides = [layer(x)[0][:, :, : layer.hidden_size]]
    if layer.bidirectional:
        sides.append(layer(x.take_along_dim(later, 0))[0].chunk(2, 2)[1].take_along_dim(back, 0))
    truth = {"output": torch.cat(sides, 2) * (steps < lengths)[:, :, None]}
    if p.train:
        leaves = {f"d{name}": t for name, t in layer.named_parameters()} | {"dx": x}
        got |= zip(leaves, result[1:], strict=True)
        grads = torch.autograd.grad(truth["output"], [*leaves.values()], p.doutput.double())
        truth |= zip(leaves, grads, strict=True)
    found: dict[str, float] = {}
    for name, t in truth.items():
        error = (got[name] - t).abs().max() / t.abs().max().clamp(min=1e-30)
        kind = name.partition("_l0")[0]  # both directions together
        found[kind] = max(error.item(), found.get(kind, 0))
    return found


def estimated_bytes(w: RecurrentWorkload, itemsize: int, train: bool, peers: bool) -> int:
    """The float64 truth holds the most."""
    return 8 * w.batch * w.n * (3 * w.d + (40 if train else 12) * w.units) + 40 * w.weights
