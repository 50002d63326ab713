"""Workspaces, grids and launches. Nothing here reads a tensor's values, so nothing waits."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._terms import partial, shapes
from .._terms.inputs import Inputs, Options
from .._terms.outputs import Arriving, Gradients, Outputs
from . import gradients, layout, merge, sweep, tiles

PROGRAMS_PER_PROCESSOR = 4  # evens out ragged batches; the workspace grows with it, not with n


@functools.cache
def hardware(device: torch.device) -> tuple[int, int]:
    """Compute capability and multiprocessors. The interpreter stands for a very small Hopper."""
    if device.type == "cpu":
        return 90, 1
    found = torch.cuda.get_device_properties(device)
    return 10 * found.major + found.minor, found.multi_processor_count


def _blocks(size: int, step: int) -> int:
    return -(-size // step)


def _dense(t: Tensor | None) -> Tensor | None:
    return None if t is None else t.contiguous()


def _rows(name: str, t: Tensor) -> dict[str, Any]:
    """A [B, n, width] tensor as token_pointers takes it, copied if its rows are not whole."""
    unit = math.gcd(t.shape[2], 8)
    steps = [stride if size > 1 else 0 for size, stride in zip(t.shape, t.stride(), strict=True)]
    if steps[2] != min(t.shape[2] - 1, 1) or steps[0] % unit or steps[1] % unit:
        t, steps = t.contiguous(), [t.shape[1] * t.shape[2], t.shape[2]]
    return {name: t, f"{name}_batch": steps[0] // unit, f"{name}_token": steps[1] // unit}


def _start(kernel: Any, programs: int, arguments: dict[str, Any]) -> None:
    kernel[(programs,)](**arguments)


class _Call:
    """The arguments of one call, by name. Each kernel takes those that it declares."""

    def __init__(self, x: Inputs, options: Options, backward: bool) -> None:
        self.x, h = x, x.h
        (self.batch, self.n, d), (r, da), dv = h.shape, (x.r, x.da), x.pooled.shape[2]
        self.rows, self.padded = self.batch * self.n, x.padded
        capability, self.processors = hardware(h.device)
        kind = tiles.kind(h.itemsize, backward, self.rows, x.sequences, self.processors)
        row = tiles.TABLE[tiles.family(capability)][kind]
        tf32 = h.itemsize == 4 and torch.backends.cuda.matmul.fp32_precision == "tf32"

        weights = {"w1": x.w1, "w2": x.w2, "b1": x.b1, "b2": x.b2}
        weights |= {"wg": x.gate_weight, "bg": x.gate_bias}
        a: dict[str, Any] = {
            name: None if w is None else w.to(h.dtype).contiguous() for name, w in weights.items()
        }
        a |= _rows("h", h)
        a |= _rows("v", a["h"] if x.values is None else x.values)
        a |= {name: _dense(getattr(x, name)) for name in ("mask", "seeds", "shift")}
        a["offsets"] = _dense(x.cu_seqlens)
        a |= {"input_drop": options.input_drop or None, "hidden_drop": options.hidden_drop or None}
        a |= {"n": self.n, "sequences": x.sequences, "D": d, "DA": da, "R": r, "DV": dv}
        a |= {"RELU": options.relu, "PRECISION": "tf32" if tf32 else "ieee"}
        # Left to choose, ptxas lets the sweep spill a little to fit one more block.
        a["maxnreg"] = None if backward else 255
        a["enable_fp_fusion"] = True  # off by default from Triton 3.10
        self.arguments: dict[str, Any] = a | tiles.settings(row, d, da, r, dv, x.gated)

    def blocks(self, size: str, step: str) -> int:
        return _blocks(self.arguments[size], self.arguments[step])

    def parts(self, chunk: int) -> int:
        if self.x.cu_seqlens is None:
            return self.batch * _blocks(self.n, chunk)
        return self.n // chunk + self.x.sequences

    def launch(self, kernel: Any, programs: int, **changes: Any) -> None:
        known = self.arguments | changes
        names = *kernel.arg_names, "num_warps", "num_stages", "maxnreg", "enable_fp_fusion"
        with torch.cuda.device(self.x.h.get_device()):  # −1, the CPU, changes nothing
            _start(kernel, programs, {name: known[name] for name in names})

    def launch_tiles(self, kernel: Any, size: int, step: str, **changes: Any) -> None:
        """A program for each tile of tokens and each block of an axis."""
        programs = self.parts(self.arguments["TOKENS"]) * _blocks(size, self.arguments[step])
        self.launch(kernel, programs, **changes)

    def buffer(self, width: int) -> Tensor:
        """[B n, width]. The kernels write real tokens only, and cuBLAS reads the rest."""
        return (self.x.h.new_zeros if self.padded else self.x.h.new_empty)((self.rows, width))


def _sweep(x: Inputs, options: Options, out: Outputs) -> None:
    """Fills M, max, sum, gram, scores and hidden."""
    m, maximum, total, gram, scores, hidden = (
        out.m,
        out.max,
        out.sum,
        out.gram,
        out.scores,
        out.hidden,
    )
    nothing = x.sequences == 0 or x.h.numel() == 0
    fills = [(scores, -torch.inf), (hidden, 0)]
    if nothing:
        fills += (m, 0), (maximum, -torch.inf), (total, 0), (gram, 0)
    for t, value in fills if nothing or x.padded else ():
        if t is not None:
            t.fill_(value)
    if nothing:
        return

    call = _Call(x, options, backward=False)
    a, hop_blocks = call.arguments, call.blocks("R", "HOPS")
    if hop_blocks > 1:
        if hidden is None:
            hidden = x.h.new_empty(layout.hidden_shape(x))
        if scores is None and gram is not None:
            scores = m.new_empty((call.batch, a["R"], call.n))
        call.launch_tiles(sweep.hidden_kernel, a["DA"], "UNITS", hidden=hidden)

    wanted = _blocks(PROGRAMS_PER_PROCESSOR * call.processors, hop_blocks)
    chunk = a["TOKENS"] * _blocks(call.parts(a["TOKENS"]), wanted)
    parts, whole = call.parts(chunk), x.cu_seqlens is None and chunk >= call.n
    merged = m, maximum, total, gram if hop_blocks == 1 else None
    for name, t in zip(("part_m", "part_max", "part_sum", "part_gram"), merged, strict=True):
        a[name] = t if whole or t is None else t.new_empty((parts, *t.shape[1:]))
    a |= {"m": m, "maximum": maximum, "total": total, "gram": gram, "scores": scores}
    a |= {"hidden": hidden, "chunk": chunk, "parts": parts}
    call.launch(sweep.pool_kernel, parts * hop_blocks)
    if not whole:
        programs = x.sequences * a["R"] * _blocks(a["DV"], 256)
        call.launch(
            merge.merge_kernel, programs, COLUMNS=256, num_warps=4, num_stages=1, maxnreg=None
        )
    if gram is not None and hop_blocks > 1:
        call.launch(sweep.gram_kernel, x.sequences * hop_blocks**2)


def _rebuilt(x: Inputs, options: Options, saved: Outputs) -> tuple[Tensor, Tensor]:
    """The scores and the hidden layer, by running forward again if it did not keep them."""
    if saved.scores is not None and saved.hidden is not None:
        return saved.scores.contiguous(), saved.hidden.contiguous()
    scores = saved.m.new_empty((x.h.shape[0], x.r, x.h.shape[1]))
    hidden = x.h.new_empty(layout.hidden_shape(x))
    _sweep(
        x,
        options,
        _with(x, Outputs(m=torch.empty_like(saved.m), scores=scores, hidden=hidden), "max", "sum"),
    )
    return scores, hidden


def _layer_gradients(
    dy: Tensor, inputs: Tensor | None, weight: Tensor | None, bias: Tensor | None
) -> None:
    """dyᵀ inputs on cuBLAS, and dy's column sums. Both operands may have padded columns."""
    if weight is not None and inputs is not None:
        product = dy.new_empty((dy.shape[1], inputs.shape[1]))
        torch.mm(dy.t(), inputs, out=product)  # autocast leaves out= alone
        weight.copy_(product[: weight.shape[0], : weight.shape[1]])
    if bias is not None:
        bias.copy_(dy.sum(0, dtype=torch.float32)[: len(bias)])


def _backward(
    x: Inputs, options: Options, saved: Outputs, arriving: Arriving, grads: Gradients
) -> None:
    dh, dw1, dw2, db1, db2 = grads.h, grads.w1, grads.w2, grads.b1, grads.b2
    dwg, dbg, dvalues = grads.gate_weight, grads.gate_bias, grads.values
    nothing = x.sequences == 0 or x.h.numel() == 0
    padded = x.padded
    for grad in grads if nothing else (dh, dvalues) if padded else ():
        if grad is not None:
            grad.zero_()
    if nothing:
        return

    call, (scores, hidden) = _Call(x, options, backward=True), _rebuilt(x, options, saved)
    a, plain = call.arguments, not x.gated and not options.hidden_drop
    r16, da16 = (16 * _blocks(a[size], 16) for size in ("R", "DA"))
    wants_dz = any(grad is not None for grad in (dh, dw1, db1, dwg, dbg))
    wants_ds = wants_dz or dw2 is not None or db2 is not None
    pooled = dh if x.values is None else dvalues
    a |= {"scores": scores, "hidden": hidden, "dm": arriving.dm.to(x.h.dtype).contiguous()}
    a |= {"maximum": _dense(saved.max), "total": _dense(saved.sum)}
    a |= {name: _dense(t) for name, t in _whole_sequence_terms(x, saved, arriving).items()}
    a["attention"] = None if pooled is None else x.h.new_empty((call.rows, r16))
    a["ds"] = call.buffer(r16) if wants_ds else None
    a["dz"] = call.buffer(hidden.shape[1]) if wants_dz else None
    a["t"] = None if plain or dw2 is None else call.buffer(da16)

    call.launch_tiles(gradients.score_gradient_kernel, a["R"], "HOPS")
    if wants_dz or a["t"] is not None:
        call.launch_tiles(gradients.hidden_gradient_kernel, a["DA"], "UNITS")
    for dx, other in (
        (dh, {} if x.values is None else {"attention": None}),
        (dvalues, {"dz": None}),
    ):
        if dx is not None:
            width = dx.shape[2]
            kernel = gradients.input_gradient_kernel
            call.launch_tiles(kernel, width, "COLUMNS", dx=dx, WIDTH=width, **other)

    if wants_ds:
        _layer_gradients(a["ds"], hidden if plain else a["t"], dw2, db2)
    keys = None
    if dw1 is not None or dwg is not None:
        if x.mask is None and not options.input_drop:
            keys = a["h"].reshape(call.rows, a["D"])
        else:
            keys = (x.h.new_empty if x.cu_seqlens is None else x.h.new_zeros)((call.rows, a["D"]))
            call.launch_tiles(gradients.keys_kernel, a["D"], "DEPTH", keys=keys)
    if wants_dz:
        _layer_gradients(a["dz"][:, :da16], keys, dw1, db1)
        _layer_gradients(a["dz"][:, da16:], keys, dwg, dbg)


def _with(x: Inputs, out: Outputs, *names: str) -> Outputs:
    """With a workspace for those of the outputs that the caller did not want."""
    shape = shapes.output_shapes(x)
    absent = [name for name in names if getattr(out, name) is None]
    return out._replace(**{name: out.m.new_empty(shape[name]) for name in absent})


def _whole_sequence_terms(x: Inputs, saved: Outputs, arriving: Arriving) -> dict[str, Any]:
    """Q, δ, and the gradient on S with that on A taken into it."""
    q, dscores, delta = None, arriving.dscores, (arriving.dm * saved.m).sum(-1)
    if saved.gram is not None:
        terms = [] if arriving.dgram is None else [arriving.dgram + arriving.dgram.mT]
        if arriving.dpenalty is not None:
            terms.append(4 * arriving.dpenalty[:, None, None] * partial.centred(saved.gram))
        q = torch.stack(terms).sum(0) if terms else None
        delta = delta if q is None else delta + (saved.gram * q).sum(-1)
    if arriving.dattention is not None and saved.scores is not None:
        a = partial.attention(saved.scores, partial.Partial.of(saved), x.cu_seqlens)
        weighted = torch.where(a == 0, 0, a * arriving.dattention)
        dscores = weighted if dscores is None else weighted + dscores
        if x.cu_seqlens is None:
            delta = delta + weighted.sum(-1)
        elif x.sequences:
            delta = delta.index_add(0, partial.owners(x.cu_seqlens, a.shape[2]), weighted[0].t())
    if arriving.dsum is not None and saved.sum is not None:
        delta = delta - saved.sum * arriving.dsum
    return {"q": q, "delta": delta, "dscores": dscores}


def _lengths_as_mask(x: Inputs) -> Inputs:
    if x.lengths is None:
        return x
    mask = torch.arange(x.h.shape[1], device=x.h.device) < x.lengths[:, None]
    return x._replace(mask=mask, lengths=None)


class Launch:
    def __init__(self, options: Options) -> None:
        self.options = options

    def forward(self, x: Inputs, out: Outputs) -> None:
        out = _with(x, out, "max", "sum")
        out = out if out.attention is None else _with(x, out, "scores")
        out = out if out.penalty is None else _with(x, out, "gram")
        _sweep(_lengths_as_mask(x), self.options, out)
        if out.attention is not None and out.scores is not None:
            out.attention.copy_(
                partial.attention(out.scores, partial.Partial.of(out), x.cu_seqlens)
            )
        if out.penalty is not None and out.gram is not None:
            out.penalty.copy_(partial.penalty(out.gram))

    def backward(self, x: Inputs, saved: Outputs, arriving: Arriving, grads: Gradients) -> None:
        _backward(_lengths_as_mask(x), self.options, saved, arriving, grads)
