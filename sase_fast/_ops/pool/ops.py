"""The ops that torch.compile, torch.export and the profiler see: schemas, fakes and vmap."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._core.records import Named, pick
from ..._core.registration import Op, pick_dense, readable, returned
from . import kernel, shapes
from .types import DIFFERENTIABLE, Gradients, GradOutputs, Inputs, Options, OutputFlags, Outputs

INPUTS = (
    "Tensor h, Tensor? w1, Tensor w2, Tensor? b1, Tensor? b2, Tensor? gate_weight, "
    "Tensor? gate_bias, Tensor? values, Tensor? gate, Tensor? mask, Tensor? lengths, "
    "Tensor? cu_seqlens, Tensor? seeds, Tensor? shift, "
    "str backend, bool relu, int input_drop, int hidden_drop, bool auto"
)
_BACKWARD_INPUTS = (
    f"{INPUTS}, Tensor? m, Tensor max, Tensor sum, Tensor? gram, Tensor? scores, Tensor? hidden, "
    "Tensor dm, Tensor? dsum, Tensor? dgram, Tensor? dscores, Tensor? dattention, Tensor? dpenalty"
)
# Returns the fields of Outputs. Those not asked for have shape [0].
POOL = Op(
    "pool_v2",
    f"{INPUTS}, bool gram, bool scores, bool attention, bool penalty, bool hidden, "
    "bool tf32=False, bool gelu=False, bool dm_to_values_only=False",
    "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
# Returns the gradients of DIFFERENTIABLE. Those that `needed` does not mark have shape [0].
POOL_BACKWARD = Op(
    "pool_v2_backward",
    f"{_BACKWARD_INPUTS}, bool[] needed, bool tf32=False, bool dm_to_values_only=False, "
    "bool gelu=False",
    "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
# Returns the gradient of the "scores" or of the "attention".
POOL_BACKWARD_TO = Op(
    "pool_v2_backward_to",
    f"{_BACKWARD_INPUTS}, str target, bool tf32, bool dm_to_values_only, bool gelu=False",
    "Tensor",
)


def flags_of(named: Named) -> OutputFlags:
    return pick(OutputFlags, {**named, "statistics": True})


def _pool(named: Named) -> tuple[Tensor, ...]:
    x, options = pick_dense(Inputs, named), pick(Options, named)
    prepared = readable(kernel.for_forward(x, options, direct=False))
    return returned(x.h, kernel.forward(prepared, x, flags_of(named)))


def _pool_fake(named: Named) -> tuple[Tensor, ...]:
    x, options = pick(Inputs, named), pick(Options, named)
    return returned(x.h, kernel.empty_outputs(x, options, shapes.output_shapes(x), flags_of(named)))


def _needed(named: Named) -> list[str]:
    if "target" in named:
        return [named["target"]]
    return [name for name, need in zip(DIFFERENTIABLE, named["needed"], strict=True) if need]


def _of_backward(named: Named, grads: Gradients) -> Any:
    if "target" in named:
        return getattr(grads, named["target"])
    return returned(named["h"], [getattr(grads, name) for name in DIFFERENTIABLE])


def _pool_backward(named: Named) -> Any:
    x, saved, grad_outputs = (
        pick_dense(Inputs, named),
        pick_dense(Outputs, named),
        pick_dense(GradOutputs, named),
    )
    if "target" in named and saved.scores is None:
        raise ValueError(f"got the target {named['target']!r}, expected the scores with it")
    prepared = readable(kernel.for_backward(x, pick(Options, named), saved, grad_outputs))
    grads = kernel.backward(prepared, x, saved, grad_outputs, _needed(named), direct=False)
    return _of_backward(named, grads)


def _pool_backward_fake(named: Named) -> Any:
    return _of_backward(named, kernel.empty_gradients(pick(Inputs, named), _needed(named)))


def _pool_vmap(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
    """With shared weights the mapped axis joins the batch, and one call serves."""
    named, flags = POOL.named(args), flags_of(POOL.named(args))
    mapped = {name: dim for name, dim in POOL.named(dims).items() if dim is not None}
    by_sequence = {"h", "values", "gate", "mask", "lengths"}
    tied_to_rows = any(named[name] is not None for name in ("cu_seqlens", "seeds", "shift"))
    if flags.hidden or tied_to_rows or mapped.keys() - by_sequence:
        return POOL.one_by_one(info, dims, *args)

    stacked = {
        name: t.movedim(mapped[name], 0) if name in mapped else t.expand(info.batch_size, *t.shape)
        for name, t in named.items()
        if name in by_sequence and t is not None
    }
    results = POOL.overload(**named | {name: t.flatten(0, 1) for name, t in stacked.items()})
    axes = tuple(None if t is None else 0 for t in Outputs(*results).only(flags))
    lead = stacked["h"].shape[:2]
    pairs = zip(results, axes, strict=True)
    return tuple(t if axis is None else t.unflatten(0, lead) for t, axis in pairs), axes


POOL.register(_pool, _pool_fake, _pool_vmap)
POOL_BACKWARD.register(_pool_backward, _pool_backward_fake)
POOL_BACKWARD_TO.register(_pool_backward, _pool_backward_fake)
