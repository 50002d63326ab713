"""One call of a module: its checks, its layout, and its stack of layers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..._core import checks, torch_private
from ..._core.autocast import autocast_dtype
from ..._core.extension import KERNEL_DTYPES
from ..._core.padding import Bounds, as_int64, as_tensor, checked_on_device
from . import builtin, routes, shapes, unpack
from .builtin import States
from .types import Inputs, Options

_KINDS = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


def _weights(module: nn.RNNBase) -> list[Any]:
    """Eight for each layer, in the order of Inputs."""
    kinds, sides = _KINDS[: 4 if module.bias else 2], ("", "_reverse")[: 1 + module.bidirectional]
    flat = torch_private.flat_weights(module) or [
        getattr(module, f"{kind}_l{i}{side}")
        for i in range(module.num_layers)
        for side in sides
        for kind in kinds
    ]
    absent = [None] * (8 - len(kinds) - 4 * module.bidirectional)  # after each direction's own
    starts = range(0, len(flat), len(kinds))
    return [t for start in starts for t in flat[start : start + len(kinds)] + absent]


def _casts(*tensors: Tensor) -> bool:
    """Whether autocast is on, and reconciles these dtypes."""
    covered = all([t.dtype in KERNEL_DTYPES for t in tensors])  # noqa: C419
    return covered and autocast_dtype(tensors[0]) is not None


def _check_input(module: nn.RNNBase, x: Any, dims: tuple[int, ...], weight: Tensor) -> None:
    """The errors have the types that torch's layers give them."""
    checks.tensor("input", x)
    if x.dim() not in dims:
        expected = " or ".join(map(str, dims))
        raise ValueError(f"input has shape {list(x.shape)}, expected {expected} dimensions")
    if x.dtype != weight.dtype and not _casts(x, weight):
        raise ValueError(f"input is {x.dtype}, expected {weight.dtype}, as the weights are")
    if x.shape[-1] != module.input_size:
        raise RuntimeError(
            f"input has shape {list(x.shape)}, expected input_size = {module.input_size} last"
        )


def _initial_states(module: nn.RNNBase, hx: Any, x: Tensor, batch: tuple[int, ...]) -> States:
    lstm = isinstance(module, nn.LSTM)
    if lstm and len(hx) != 2:
        raise RuntimeError(f"hx has {len(hx)} parts, expected the pair (h_0, c_0)")
    states = (hx[0], hx[1]) if lstm else (hx,)
    widths = module.proj_size or module.hidden_size, module.hidden_size
    for name, state, units in zip(("h_0", "c_0"), states, widths, strict=False):
        checks.tensor(name, state)
        expected = module.num_layers * (1 + module.bidirectional), *batch, units
        if state.shape != expected:
            raise RuntimeError(f"{name} has shape {list(state.shape)}, expected {list(expected)}")
        if state.dtype != x.dtype and not _casts(state, x):
            raise RuntimeError(f"{name} is {state.dtype}, expected {x.dtype}, as the input is")
    return states


def _lengths(given: Bounds, batch: tuple[int, ...]) -> Tensor:
    lengths = as_int64("lengths", as_tensor("lengths", given))
    if lengths.shape != batch and (batch or lengths.shape != (1,)):
        raise ValueError(
            f"lengths has shape {list(lengths.shape)}, expected {list(batch or [1])}: one length "
            "for each sequence. Is batch_first right?"
        )
    return lengths if batch else lengths.reshape(1)


def _options(module: Any, x: Tensor, states: States, padded: bool) -> Options:
    lstm, dtype, casting = isinstance(module, nn.LSTM), x.dtype, autocast_dtype(x)
    if casting is not None and x.dtype != torch.float64:
        # Like torch, cast an LSTM's unpacked input. Otherwise the carried state, c or a GRU's h,
        # promotes the result. By default it has x's dtype.
        carried = states[-1] if states else x
        dtype = casting if lstm and padded else torch.promote_types(casting, carried.dtype)
    return Options(lstm, dtype, (casting or dtype) == torch.bfloat16, module.precision == "tf32")


def _stack(
    module: nn.RNNBase,
    layer: routes.Layer,
    weights: list[Any],
    x: Tensor,
    initial: States,
    lengths: Tensor | None,
    batch_sizes: Tensor | None,
) -> tuple[Tensor, States]:
    if x.is_meta and not all(t is None or t.is_meta for t in (*initial, *weights)):
        # No kernel would run to check this, and real weights would get gradients with no values.
        raise RuntimeError("input is on meta, expected the weights and hx there too")
    options = _options(module, x, initial, padded=lengths is None and batch_sizes is None)
    count, last = module.num_layers, []
    by_layer = [(state,) if count == 1 else state.chunk(count) for state in initial]
    for i in range(count):
        if i and module.training and module.dropout:
            x = nn.functional.dropout(x, module.dropout)
        h0, c0, *_ = *[parts[i] for parts in by_layer], None, None
        given = Inputs._make((x, h0, c0, *weights[8 * i : 8 * i + 8], lengths, batch_sizes))
        x, hn, cn, _ = layer(given, options)
        last.append((hn,) if cn is None else (hn, cn))
    return x, last[0] if count == 1 else tuple(map(torch.cat, zip(*last, strict=True)))


def _as_returned(states: States) -> Any:
    return states if len(states) == 2 else states[0]


def _as_states(hx: Any) -> States:
    return (hx,) if isinstance(hx, Tensor) else tuple(hx)


def _packed(module: nn.RNNBase, packed: PackedSequence, hx: Any) -> Any:
    x, sizes, order, back = map(unpack.plain, packed)
    weights = _weights(module)
    _check_input(module, x, (2,), weights[0])
    if torch_private.exporting() or x.is_meta:  # the op's shapes would rest on batch_sizes' values
        return builtin.forward(module, packed, hx)
    shapes.check_batch_sizes(sizes, len(x))
    initial = () if hx is None else _initial_states(module, hx, x, (int(sizes[0]),))
    if (layer := routes.choose(module, x, (*initial, *weights), lengths=False)) is None:
        return builtin.forward(module, packed, hx)
    initial = () if hx is None else _as_states(module.permute_hidden(_as_returned(initial), order))
    output, last = _stack(module, layer, weights, x.unsqueeze(1), initial, None, sizes)
    output = output.squeeze_(1)  # and so no view, which could not be detached in place
    if not torch_private.transforming():
        sizes = unpack.for_unpacking(sizes, output)
    return PackedSequence(output, sizes, order, back), module.permute_hidden(
        _as_returned(last), back
    )


def call_recurrent(module: nn.RNNBase, input: Any, hx: Any, lengths: Bounds | None) -> Any:
    if isinstance(input, PackedSequence):
        if lengths is not None:
            raise ValueError("input is a PackedSequence, which has its lengths; expected no others")
        return _between_graphs(_packed, module, input, hx)

    weights = _weights(module)
    _check_input(module, input, (2, 3), weights[0])
    batched = input.dim() == 3
    x = (input.transpose(0, 1) if module.batch_first else input) if batched else input.unsqueeze(1)
    if x.shape[0] == 0:
        raise RuntimeError(f"input has shape {list(input.shape)}, expected at least one step")
    batch = (x.shape[1],) if batched else ()
    initial = () if hx is None else _initial_states(module, hx, x, batch)
    if not batched:
        initial = tuple(state.unsqueeze(1) for state in initial)
    bounds = None if lengths is None else _lengths(lengths, batch)

    layer = routes.choose(module, x, (*initial, *weights), lengths=bounds is not None)
    if layer is not None:
        if bounds is not None:
            bounds = bounds.cpu() if x.is_cpu else bounds
            direct = not torch_private.needs_dispatcher()
            bounds = checked_on_device(bounds, x.shape[0], x, offsets=False, direct=direct)
        output, last = _stack(module, layer, weights, x, initial, bounds, None)
    elif bounds is None:
        return _between_graphs(builtin.forward, module, input, hx)
    else:
        output, last = _between_graphs(builtin.with_lengths, module, x, initial, bounds)

    if not batched:
        return output.squeeze(1), _as_returned(tuple(state.squeeze(1) for state in last))
    return output.transpose(0, 1) if module.batch_first else output, _as_returned(last)


def _between_graphs(function: Any, *args: Any) -> Any:
    """As for torch's own layers, which Dynamo would unroll for one length."""
    if torch.compiler.is_dynamo_compiling() and not torch_private.exporting():
        return _uncompiled(function, *args)
    return function(*args)


@torch_private.uncompiled
def _uncompiled(function: Any, *args: Any) -> Any:
    return function(*args)
