"""The ops that torch.compile, torch.export and the profiler see: schemas, fakes and vmap."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._terms import shapes
from .._terms.inputs import Inputs, Options
from .._terms.outputs import DIFFERENTIABLE, Arriving, Gradients, Outputs, Wanted
from .._torch import REAL_TYPES
from . import kernel
from .library import Named, Op, Record, pick

_INPUTS = (
    "Tensor h, Tensor? w1, Tensor w2, Tensor? b1, Tensor? b2, Tensor? gate_weight, "
    "Tensor? gate_bias, Tensor? values, Tensor? gate, Tensor? mask, Tensor? lengths, "
    "Tensor? cu_seqlens, Tensor? seeds, Tensor? shift, "
    "str backend, bool relu, int input_drop, int hidden_drop, bool auto"
)
# Returns the fields of Outputs. Those not asked for have shape [0].
POOL = Op(
    "pool_v2",
    f"{_INPUTS}, bool gram, bool scores, bool attention, bool penalty, bool hidden, "
    "bool tf32=False",
    "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
# Returns the fields of Gradients. Those that `needed` does not mark have shape [0].
POOL_BACKWARD = Op(
    "pool_v2_backward",
    f"{_INPUTS}, Tensor m, Tensor max, Tensor sum, Tensor? gram, Tensor? scores, Tensor? hidden, "
    "Tensor dm, Tensor? dsum, Tensor? dgram, Tensor? dscores, Tensor? dattention, "
    "Tensor? dpenalty, bool[] needed, bool tf32=False",
    "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)


def wanted_of(named: Named) -> Wanted:
    return pick(Wanted, {**named, "statistics": True})


def _returned(x: Inputs, results: Outputs | Gradients) -> tuple[Tensor, ...]:
    return tuple([x.h.new_empty(0) if t is None else t for t in results])


def _readable(ready: kernel.Ready | None) -> kernel.Ready:
    if ready is None:
        raise TypeError("got a sparse or nested tensor, expected dense ones")
    return ready


def _dense(record: type[Record], named: Named) -> Record:
    """The dispatcher has seen to every kind of tensor but the subclasses that it does not know."""
    return pick(
        record,
        {
            name: t.as_subclass(Tensor)
            if isinstance(t, Tensor) and type(t) not in REAL_TYPES
            else t
            for name, t in named.items()
        },
    )


def _pool(named: Named) -> tuple[Tensor, ...]:
    x, options = _dense(Inputs, named), pick(Options, named)
    ready = _readable(kernel.for_forward(x, options, direct=False))
    return _returned(x, kernel.forward(ready, x, wanted_of(named)))


def _pool_fake(named: Named) -> tuple[Tensor, ...]:
    x, options = pick(Inputs, named), pick(Options, named)
    return _returned(x, kernel.empty_outputs(x, options, shapes.output_shapes(x), wanted_of(named)))


def _needed(named: Named) -> list[str]:
    return [name for name, need in zip(DIFFERENTIABLE, named["needed"], strict=True) if need]


def _pool_backward(named: Named) -> tuple[Tensor, ...]:
    x, saved, arriving = _dense(Inputs, named), _dense(Outputs, named), _dense(Arriving, named)
    ready = _readable(kernel.for_backward(x, pick(Options, named), saved, arriving))
    return _returned(x, kernel.backward(ready, x, saved, arriving, _needed(named), direct=False))


def _pool_backward_fake(named: Named) -> tuple[Tensor, ...]:
    x = pick(Inputs, named)
    return _returned(x, kernel.empty_gradients(x, _needed(named)))


def _pool_vmap(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
    """With shared weights the mapped axis joins the batch, and one call serves."""
    named, wanted = POOL.named(args), wanted_of(POOL.named(args))
    mapped = {name: dim for name, dim in POOL.named(dims).items() if dim is not None}
    by_sequence = {"h", "values", "gate", "mask", "lengths"}
    tied_to_rows = any(named[name] is not None for name in ("cu_seqlens", "seeds", "shift"))
    if wanted.hidden or tied_to_rows or mapped.keys() - by_sequence:
        return POOL.one_by_one(info, dims, *args)

    stacked = {
        name: t.movedim(mapped[name], 0) if name in mapped else t.expand(info.batch_size, *t.shape)
        for name, t in named.items()
        if name in by_sequence and t is not None
    }
    returned = POOL.overload(**named | {name: t.flatten(0, 1) for name, t in stacked.items()})
    axes = tuple(None if t is None else 0 for t in Outputs(*returned).only(wanted))
    lead = stacked["h"].shape[:2]
    pairs = zip(returned, axes, strict=True)
    return tuple(t if axis is None else t.unflatten(0, lead) for t, axis in pairs), axes


POOL.register(_pool, _pool_fake, _pool_vmap)
POOL_BACKWARD.register(_pool_backward, _pool_backward_fake)
