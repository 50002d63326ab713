"""A small call that runs a real one's binaries, compared with the reference in float64 on the CPU.

It reads only the real tensors' dtypes and widths, and draws its numbers from a hash, not from
torch's generator.
"""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from ...._core.dropout import RATE_DENOMINATOR, mix
from .. import plain, shapes
from ..types import (
    NO_LAYERS,
    WEIGHTS,
    Gradients,
    GradOutputs,
    Inputs,
    Options,
    OutputFlags,
    Outputs,
)

if TYPE_CHECKING:
    from ....kernels.launch import Launch

Record = TypeVar("Record", Inputs, Outputs, GradOutputs, Gradients)

# Of an error's norm to the truth's: several times what rounding gives. Wrong code gives about 1.
TOLERANCE = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
# One element may be off by this many tolerances, of the size that _sizes gives it. A norm alone
# would miss one wrong column in several hundred.
ELEMENT_SLACK = 2
# Results that may be near zero as their terms cancel, with the size of a term.
_CANCELLING = {"b2": 0.3, "max": 0.3}


class LaunchError(Exception):
    """The kernel raised. Its cause has the error."""


def _launched(run: Callable[..., None], *records: Any) -> None:
    try:
        run(*records)
    except torch.OutOfMemoryError:  # which says nothing about the binaries
        raise
    except Exception as error:
        raise LaunchError from error


def _present(record: Any) -> dict[str, Tensor]:
    return {name: t for name, t in record._asdict().items() if t is not None}


def reference_outputs(x: Inputs, options: Options, like: Outputs) -> Outputs:
    flags = OutputFlags(**{name: name in _present(like) for name in OutputFlags._fields})
    with torch.no_grad():
        return plain.pool(x, options, flags, NO_LAYERS)


def reference_gradients(
    x: Inputs, options: Options, saved: Outputs, grad_outputs: GradOutputs, like: Gradients
) -> dict[str, Tensor]:
    with torch.inference_mode(False), torch.no_grad():  # also inside an op, which has no autograd
        if steps := _present(like).keys() & {"scores", "attention"}:
            assert saved.scores is not None
            zeros = {name: torch.zeros_like(saved.scores, requires_grad=True) for name in steps}
            return plain.gradients_after_scorer(x, saved, grad_outputs, zeros)
        free = {name: getattr(x, name).detach().requires_grad_() for name in _present(like)}
        return plain.gradients(x._replace(**free), options, saved.max, grad_outputs, list(free))


def _exact(record: Record) -> Record:
    """The scores are rounded to the shift's dtype, so that stays."""
    tensors: dict[str, Any] = {
        name: t.cpu().double() if t.is_floating_point() and name != "shift" else t.cpu()
        for name, t in _present(record).items()
    }
    return type(record)(**tensors)


def _unwritten(like: Record, shape: dict[str, Any]) -> Record:
    tensors: dict[str, Any] = {
        name: t.new_full(shape[name], torch.nan) for name, t in _present(like).items()
    }
    return type(like)(**tensors)


def _sizes(truth: Tensor, floor: float, weight: Tensor | None) -> Tensor:
    """What each element's rounding error grows with, even where its own terms cancel.

    That is the largest of its magnitude and the root mean squares of its row, its column and all.
    The last is raised where the terms have more than the usual `weight`.
    """
    squares = truth.square()
    usual = squares.mean().clamp(min=floor**2)
    if weight is not None:
        usual = usual * (weight.square() / weight.square().mean()).clamp(min=1)
    largest = squares.maximum(usual)
    for axis in range(truth.dim())[-2:]:
        largest = largest.maximum(squares.mean(axis, keepdim=True))
    return largest.sqrt()


def excess(
    got: Tensor, truth: Tensor, tolerance: float, floor: float = 0.0, weight: Tensor | None = None
) -> tuple[float, float]:
    """The error's norm over its bound, and the most that an element's is over its own. Or NaN."""
    error = torch.where(got == truth, 0, got - truth).abs()  # scores hold −inf
    truth = truth.nan_to_num(neginf=0)
    tolerance *= 1 + 16 / truth.numel() ** 2  # one or two numbers can be small by accident
    norm = truth.norm().clamp(min=floor * math.sqrt(truth.numel()))
    sizes = ELEMENT_SLACK * _sizes(truth, floor, weight)
    by_element = torch.where(error == 0, 0, error / sizes).max()
    by_norm = error.norm() / norm if error.any() else 0.0
    return float(by_norm / tolerance), float(by_element / tolerance)


class _Probe:
    def __init__(self, launch: "Launch", like: Inputs, batch: int, n: int) -> None:
        self.drawn = 0
        self.weights: dict[str, Tensor] = {}  # of the terms of some results, by name
        self.x = self._inputs(like, batch, n)
        self.exact = _exact(self.x)
        # Rates are no part of a binary. At one half, dropout rounds nothing.
        rates: dict[str, Any] = {
            name: RATE_DENOMINATOR // 2 if getattr(launch.options, name) else 0
            for name in ("input_drop", "hidden_drop")
        }
        self.options = launch.options._replace(**rates)
        # Few programs that walk several tiles each; a program for every tile; that played back.
        few, many = (launch.with_the_same_binaries(self.options, count) for count in (1, 1 << 20))
        self.launches = few, many, many
        self.tolerance = TOLERANCE[torch.float16 if launch.setup.tf32 else like.h.dtype]
        if like.shift is not None:
            self.tolerance = max(self.tolerance, TOLERANCE[like.shift.dtype])

    def draw(self, like: Tensor, shape: Any, spread: float = 1.0) -> Tensor:
        """On a coarse grid, so that projections are exact and no ReLU's side is in doubt."""
        first, self.drawn = self.drawn, self.drawn + math.prod(shape)
        bits = mix(mix(torch.arange(first, self.drawn, device="cpu"))).view(shape)
        drawn = (bits.double() / 2**32 - 0.5) * math.sqrt(12)  # uniform, with a variance of 1
        step = 2.0 ** (round(spread * 2**20).bit_length() - 24)
        return ((drawn * spread / step).round() * step).to(like)

    def _inputs(self, like: Inputs, batch: int, n: int) -> Inputs:
        """`batch` is even, and two if it is packed."""
        lead = (batch, n) if like.cu_seqlens is None else (1, 2 * n)
        whole_numbers = {
            "mask": [[i % 7 != 3 for i in range(n)], [i > n // 2 for i in range(n)]] * (batch // 2),
            "lengths": [n, n // 3] * (batch // 2),
            "cu_seqlens": [0, n // 3, 2 * n],
            "seeds": [1, 2, 3],
        }
        small: dict[str, Any] = {}
        for name, t in _present(like).items():
            if name in whole_numbers:
                small[name] = t.new_tensor(whole_numbers[name])
            elif name in WEIGHTS:  # they may be wider than h, and are rounded to it
                small[name] = self.draw(t, t.shape, t.shape[-1] ** -0.5)
            else:
                small[name] = self.draw(t, (*lead, *t.shape[2:]))
        return Inputs(**small)

    def outputs(self, like: Outputs) -> Iterator[tuple["Launch", Outputs]]:
        shape = shapes.output_shapes(self.x)
        if like.hidden is not None:
            shape["hidden"] = (self.x.h.shape[0] * self.x.h.shape[1], like.hidden.shape[1])
        for launch in self.launches:
            out = _unwritten(like, shape)
            _launched(launch.forward, self.x, out)
            yield launch, out

    def weigh_gradients(self) -> None:
        """A token's gradient has its attention as a factor, and so has the rounding error."""
        a = plain.pool(self.exact, self.options, OutputFlags(attention=True), NO_LAYERS).attention
        assert a is not None  # [B, r, n]
        by_token = a.norm(dim=1)[:, :, None]
        self.weights = {"scores": a, "h": by_token, "gate": by_token}

    def mismatch(self, got: Any, truth: dict[str, Tensor], prefix: str = "") -> str | None:
        for name, t in _present(got).items():
            if name not in truth:
                continue
            mine, right = t.cpu().double(), truth[name].double()
            floor, weight = _CANCELLING.get(name, 0.0), self.weights.get(name)
            ratios = excess(mine, right, self.tolerance, floor, weight)
            if not all(ratio <= 1 for ratio in ratios):
                return f"{prefix}{name} differs from the reference"
        return None


def fault_of(launch: "Launch", x: Inputs, out: Outputs, *backward: Any) -> str | None:
    """The arguments are those of the launch's forward, or of its backward."""
    check: Callable[..., str | None] = _backward_fault if backward else _forward_fault
    calls = (_Probe(launch, x, *size) for size in launch.probe_sizes(out.m.dtype))
    return next(filter(None, (check(call, out, *backward) for call in calls)), None)


def _forward_fault(call: _Probe, out: Outputs) -> str | None:
    truth = _present(reference_outputs(call.exact, call.options, out))
    faults = (call.mismatch(got, truth) for _, got in call.outputs(out))
    return next(filter(None, faults), None)


def _backward_fault(
    call: _Probe, saved: Outputs, grad_outputs: GradOutputs, grads: Gradients
) -> str | None:
    call.weigh_gradients()
    shape, n = shapes.output_shapes(call.x), call.x.h.shape[1]
    # So that no gradient hides the others: dA is averaged over the tokens, and dS and dℓ are not.
    spread = {"dm": shape["m"][2] ** -0.5, "dscores": 1 / n, "dsum": 1 / n}
    drawn: dict[str, Any] = {
        name: call.draw(t, shape[name.removeprefix("d")], spread.get(name, 1.0))
        for name, t in _present(grad_outputs).items()
    }
    if call.options.dm_to_values_only and (grads.scores is not None or grads.attention is not None):
        drawn["dm"].zero_()  # as in such a call
    small, truth = GradOutputs(**drawn), None
    for small_launch, out in call.outputs(saved):
        got = _unwritten(grads, shape | {name: t.shape for name, t in _present(call.x).items()})
        _launched(small_launch.backward, call.x, out, small, got)
        truth = truth or reference_gradients(
            call.exact, call.options, _exact(out), _exact(small), grads
        )
        if (fault := call.mismatch(got, truth, "the gradient of ")) is not None:
            return fault
    return None
