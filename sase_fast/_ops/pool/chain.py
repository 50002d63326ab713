"""A training call that returns A or S, as a chain of autograd nodes through those tensors.

    inputs → S → A → M, P        with a node for each arrow between tensors that are returned

One forward call of the kernel makes them all, and each node's backward is one more call. The
values' gradient Aᵀ dM is left to the first node, which gets dM through a placeholder. So dh is
written once, and not written twice and then added.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import torch_private
from ..._core.copies import cast, copy_of
from ..._core.records import Named, by_name, pick
from ..._core.registration import LIBRARY, Op, returned
from . import autograd, kernel, partial, plain, softmax
from .ops import INPUTS, POOL
from .padding import with_copies
from .shapes import for_caller
from .types import Inputs, Options, OutputFlags, Outputs, new_grad_outputs, new_outputs
from .wide_gradient import WideGradient

_PLACES = {name: place for place, name in enumerate(Inputs._fields + Outputs._fields)}


class _Link(NamedTuple):
    """A returned S or A, as the nodes on its two sides know it."""

    name: str  # "scores" or "attention"
    gradient: WideGradient

    def grad_output(self, grad: Tensor | None) -> dict[str, Tensor]:
        """As a field of GradOutputs: [B, r, n], and dense, or a GPU's launches are not replayed."""
        if grad is None:
            return {}
        grad = self.gradient.receive(grad)
        grad = grad if grad.dim() == 3 else grad[None].contiguous()
        return {"dscores": grad.float()} if self.name == "scores" else {"dattention": grad}

    def through_softmax(
        self, grad: Tensor | None, returned: Tensor, x: Inputs, saved: Outputs
    ) -> dict[str, Tensor]:
        """The same, but a backward that may be differentiated gets dS for dA."""
        found = self.grad_output(grad)
        if "dattention" not in found or not torch.is_grad_enabled():
            return found
        assert saved.scores is not None
        assert saved.max is not None
        assert saved.sum is not None
        a = partial.attention(saved.scores, saved.max, saved.sum, x.cu_seqlens)
        da = found["dattention"]
        return {"dscores": softmax.backward(a, da, x.cu_seqlens, returned, self.gradient)}


class _Step(NamedTuple):
    """What a node stands for. It starts at the inputs or a link, and ends at a link or M and P."""

    options: Options
    start: _Link | None
    end: _Link | None
    saved: tuple[Any, ...]  # the fields of Inputs and of Outputs
    results: tuple[Tensor | None, ...]  # as arguments of their own, they would come back as views

    def outputs(self) -> tuple[Tensor | None, ...]:
        if not torch_private.transforming():
            return self.results
        return tuple(t if t is None else t.clone() for t in self.results)

    def placeholder(self, name: str) -> Tensor:
        """An output that is shaped like a saved one, holds nothing, and only takes a gradient."""
        shape = self.saved[_PLACES[name]].shape
        like: Tensor = self.saved[_PLACES[name if name == "scores" else "h"]]  # for the dtype
        return like.new_empty_strided(shape, (0, 0, 0))

    def save(self, ctx: Any, result: Tensor, *more: Tensor) -> None:
        """A node that makes A saves it last, for the softmax's backward."""
        # Not the step itself: a node that held its results would never be freed.
        ctx.options, ctx.start, ctx.end = self.options, self.start, self.end
        makes_a = self.end is not None and self.end.name == "attention"
        ctx.save_for_backward(*self.saved, *more, result if makes_a else None)
        ctx.set_materialize_grads(False)


class PoolScores(torch.autograd.Function):
    """From the inputs to S or A, and to a placeholder for M."""

    generate_vmap_rule = True

    @staticmethod
    def forward(step: _Step, *_: Any) -> Any:
        return *step.outputs(), step.placeholder("m")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        inputs[0].save(ctx, output[0])

    @staticmethod
    def backward(ctx: Any, dresult: Tensor | None, dm: Tensor | None) -> Any:
        *tensors, a = ctx.saved_tensors
        x, saved = autograd.records(tensors)
        dm = torch.zeros_like(saved.m) if dm is None else dm
        needs = dict(zip(("step", *Inputs._fields), ctx.needs_input_grad, strict=True))
        grad_outputs = new_grad_outputs(dm=dm, **ctx.end.through_softmax(dresult, a, x, saved))
        return autograd.input_gradients(x, ctx.options, saved, grad_outputs, needs)


class PoolAfterScores(torch.autograd.Function):
    """From S to A, or from either to M and P.

    Its last output stands for its start in a second derivative. The start itself cannot be saved,
    as the caller may change it in place.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(step: _Step, start: Tensor, placeholder: Any, pooled: Any) -> Any:
        return *step.outputs(), step.placeholder("scores")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.batched = inputs[1].dim() == 3
        inputs[0].save(ctx, output[0], output[2])

    @staticmethod
    def backward(
        ctx: Any, dresult: Tensor | None, dpenalty: Tensor | None, dstart_placeholder: Tensor | None
    ) -> Any:
        *tensors, start_placeholder, a = ctx.saved_tensors
        x, saved = autograd.records(tensors)
        options, start, end = ctx.options, ctx.start, ctx.end
        dm, pooled = dresult if end is None else None, "h" if x.values is None else "values"
        grad_outputs = new_grad_outputs(
            dm=torch.zeros_like(saved.m) if dm is None else dm,
            dpenalty=dpenalty,
            **({} if end is None else end.through_softmax(dresult, a, x, saved)),
        )
        grads: dict[str, Tensor] = {}
        if grad_outputs.dscores is not None:
            grads = {"scores": grad_outputs.dscores}
        elif autograd.needs_reference(x, grad_outputs):
            wrt = {start.name: softmax.zeros_for(start_placeholder)}
            wrt |= {pooled: x.pooled} if ctx.needs_input_grad[3] else {}
            grads, dm = plain.gradients_after_scorer(x, saved, grad_outputs, wrt), None
        elif ctx.needs_input_grad[1]:
            options = autograd.with_dm_to_values_only(options) if dm is None else options
            grads = autograd.through_kernel(x, options, saved, grad_outputs, [start.name])
        if (dstart := grads.get(start.name)) is not None:
            dstart = dstart if dstart_placeholder is None else dstart + dstart_placeholder
            dstart = start.gradient.send(dstart if ctx.batched else dstart[0], x.h.dtype)
        if torch.compiler.is_dynamo_compiling() and ctx.needs_input_grad[3] and pooled not in grads:
            grads[pooled] = torch.zeros_like(x.pooled)  # compiled autograd cannot add None
        return None, dstart, dm, grads.get(pooled)


_APPLY = PoolScores.apply, PoolAfterScores.apply
_BARE_APPLY = torch_private.bare_apply(PoolScores), torch_private.bare_apply(PoolAfterScores)


def _results(
    out: Outputs, dtype: torch.dtype, flags: OutputFlags, axes: int, copy: bool
) -> Outputs:
    """Before the nodes, as M would not depend on a later view or cast. Backward reads M and S."""
    own = copy_of if copy else cast
    scores = None
    if flags.scores and out.scores is not None:
        scores = for_caller(own(out.scores, dtype), dtype, axes)
    attention = for_caller(out.attention, dtype, axes) if flags.attention else None
    # Beside A, backward needs only the shape of M. `.data` has a version counter of its own.
    shares_m = flags.attention and dtype == out.m.dtype and not torch_private.needs_dispatcher()
    m = out.m.data if shares_m else own(out.m, dtype)
    return new_outputs(m=m, scores=scores, attention=attention, penalty=out.penalty)


def _only_values_train(x: Inputs) -> bool:
    if x.values is None or x.h.requires_grad or torch_private.transforming():
        return False
    return not x._replace(values=None).needs_gradients()


def _by_op(x: Inputs, options: Options, saved_flags: OutputFlags) -> Outputs:
    return Outputs(*POOL.overload(*POOL.ordered(by_name(x, options, saved_flags)))).only(
        saved_flags
    )


def chained(
    prepared: kernel.PreparedKernel | None,
    x: Inputs,
    options: Options,
    flags: OutputFlags,
    saved_flags: OutputFlags,
    axes: int,
) -> Outputs:
    """M, A, P and S as the caller gets them. Without `prepared`, the kernel runs through its op."""
    with torch.no_grad() if prepared is None else torch_private.below_autograd():
        x = with_copies(x) if prepared is None else x
        if prepared is None:
            out = _by_op(x, options, saved_flags)
        else:
            out = kernel.forward(prepared, x, saved_flags, final_m=flags.attention)
        given = _results(out, x.h.dtype, flags, axes, copy=True)

    scorer, after_scorer = _APPLY if torch_private.transforming() else _BARE_APPLY
    link = _Link("scores" if flags.scores else "attention", WideGradient())
    saved, result = (*x, *autograd.to_save(out)), getattr(given, link.name)
    step = _Step(autograd.with_dm_to_values_only(options), None, link, saved, (result,))
    first, placeholder = scorer(step, *x)
    frozen, saved = _only_values_train(x), (*x, *autograd.to_save(out, hidden=False))
    results = {link.name: first.detach() if frozen else first}

    if flags.scores and flags.attention:
        before, link = link, _Link("attention", WideGradient())
        step = _Step(options, before, link, saved, (given.attention, None))
        results["attention"] = after_scorer(step, results["scores"], None, None)[0]
    if flags.attention:
        torch_private.forget_saved_values(results["attention"] if flags.scores else first)
    step = _Step(options, link, None, saved, (given.m, given.penalty))
    m, penalty, _ = after_scorer(step, results[link.name], placeholder, x.pooled)
    return new_outputs(m=m, penalty=penalty, **results)


# For compilers and exporters, which would drop the nodes. Returns M, A, P and S, or shape [0].
CHAINED = Op(
    "pool_chained",
    f"{INPUTS}, bool tf32, bool attention, bool penalty, bool scores, bool recompute, int axes, "
    "bool gelu=False",
    "(Tensor, Tensor, Tensor, Tensor)",
)


def through_op(
    x: Inputs, options: Options, flags: OutputFlags, recompute: bool, axes: int
) -> Outputs:
    """For whatever observes the call."""
    if torch_private.transforming():  # which cannot use a derivative that is registered with an op
        return chained(None, x, options, flags, flags.for_backward(hidden=False), axes)
    named = by_name(x, options, flags) | {"recompute": recompute, "axes": axes}
    m, attention, penalty, scores = CHAINED.overload(*CHAINED.ordered(named))
    return new_outputs(m=m, attention=attention, penalty=penalty, scores=scores).only(flags)


def _without_nodes(named: Named) -> tuple[Tensor, ...]:
    x, flags = pick(Inputs, named), pick(OutputFlags, named)
    out = _by_op(x, pick(Options, named), flags)
    out = _results(out, x.h.dtype, flags, named["axes"], copy=False)
    return returned(x.h, [out.m, out.attention, out.penalty, out.scores])


def _with_nodes(*args: Any) -> Any:
    named = CHAINED.named(args)
    x, flags = pick(Inputs, named), pick(OutputFlags, named)
    if not x.needs_gradients():
        if torch_private.below_autograd is torch.no_grad:  # under which the op would come back here
            return _without_nodes(named)
        with torch_private.below_autograd():
            return CHAINED.overload(*args)
    saved_flags = flags.for_backward(hidden=not named["recompute"])
    out = chained(None, x, pick(Options, named), flags, saved_flags, named["axes"])
    return returned(x.h, [out.m, out.attention, out.penalty, out.scores])


CHAINED.register(real=_without_nodes, fake=_without_nodes)
LIBRARY.impl(CHAINED.name, _with_nodes, "Autograd")
