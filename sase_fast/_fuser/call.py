"""The function that takes a match's place in the graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _torch
from .._api.prepare import Request, prepare
from .._backends.plain import without_autocast
from .._op.plan import Plan, run
from .._terms import partial
from .._terms.inputs import NO_LAYERS, Inputs, new_inputs
from .._terms.outputs import Outputs
from .._terms.partial import Partial
from .masks import MASKS, Masking

Results = tuple[Tensor, Tensor | None, Tensor | None]  # M, A and S


def _surely_all(t: Tensor) -> bool:
    """It is looked at only where that neither waits for a device nor stops a trace."""
    readable = type(t) is Tensor and t.is_cpu and not _torch.transforming()
    return readable and bool(t.all())


def _with_gradient_in_its_layout(t: Tensor) -> Tensor:
    """The kernel's is token by token, which slows an activation before a channels-first `t`."""
    if not t.requires_grad or t.dim() != 3 or t.is_contiguous() or not t.mT.is_contiguous():
        return t
    return t.mT.view(-1).view(t.mT.shape).mT  # backward has to copy it into this order


@dataclass(frozen=True)
class Pooling:
    """What a model's pooling does beyond its operands. The dtypes are None for unused results."""

    request: Request
    masking: Masking | None
    floor: float  # added to the softmax's sum
    m_dtype: torch.dtype
    a_dtype: torch.dtype | None
    s_dtype: torch.dtype | None

    def function(self) -> Callable[..., Results]:
        def sase_fast_pool(mask: Tensor | None = None, **operands: Tensor) -> Results:
            x = new_inputs(
                **{name: _with_gradient_in_its_layout(t) for name, t in operands.items()}
            )
            with without_autocast(x.h):
                return self._results(x, mask)

        return sase_fast_pool

    def _results(self, x: Inputs, mask: Tensor | None) -> Results:
        x, plan = prepare(x if mask is None else self._masked(x, mask), self.request)
        out = run(plan, x, NO_LAYERS)
        if self.floor or (self.masking and self.masking.multiplied):
            m, a = self._renormalised(x, plan, out, mask)
        else:
            m, a = self._with_plain_means(x, out.m, self._attention(out))
        s = None if self.s_dtype is None else _unmasked_scores(x, plan, out)
        copy = x.h.dtype != torch.float32  # backward may read the float32 results of 16 bits
        return (
            m.to(self.m_dtype, copy=copy and m.dtype == torch.float32),
            None if a is None else a.to(self.a_dtype),
            None if s is None else s.to(self.s_dtype, copy=copy),
        )

    def _masked(self, x: Inputs, given: Tensor) -> Inputs:
        how = self.masking
        assert how is not None
        if how.multiplied:
            return x._replace(mask=given > 0, shift=given.float().abs().log())
        if how.fill is not None:
            # A copy, as backward reads it, and the caller may fill theirs anew before that.
            return x._replace(mask=given.clone() if how.flipped else ~given)
        # The kernel adds it as the model did, and skips the tokens that it pushes out of reach.
        shift = -given.to(how.dtype) if how.flipped else given.to(how.dtype)
        return x._replace(mask=shift.float() - shift.amax(1, keepdim=True) > MASKS / 2, shift=shift)

    def _attention(self, out: Outputs) -> Tensor | None:
        if self.a_dtype is None or out.attention is not None:
            return out.attention
        assert out.scores is not None
        whole = Partial.of(out)
        return partial.attention(out.scores, whole.max, whole.sum, None)

    def _with_plain_means(
        self, x: Inputs, m: Tensor, a: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Under a finite fill, a sequence with no real token has equal scores."""
        if self.masking is None or self.masking.fill in (None, -math.inf) or x.mask is None:
            return m, a
        if _surely_all(has_tokens := x.mask.any(1)):
            return m, a
        empty = ~has_tokens[:, None, None]
        m = torch.where(empty, x.pooled.mean(1, keepdim=True, dtype=m.dtype), m)
        return m, None if a is None else torch.where(empty, a.new_ones(()) / a.shape[2], a)

    def _renormalised(
        self, x: Inputs, plan: Plan, out: Outputs, mask: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """A hand-written softmax's sum has more parts: its floor, and tokens weighted below 0."""
        outs, first = [out], Partial.of(out)
        maxima, sums = [first.max], [first.sum]
        if self.masking and self.masking.multiplied:
            assert mask is not None
            if not _surely_all(mask >= 0):
                outs.append(run(plan.for_other_inputs(), x._replace(mask=mask < 0), NO_LAYERS))
                maxima.append(Partial.of(outs[1]).max)
                sums.append(-Partial.of(outs[1]).sum)
        if self.floor:
            maxima.append(torch.full_like(first.max, math.log(self.floor)))
            sums.append(torch.ones_like(first.sum))
        _, _, shares = partial.shares(torch.stack(maxima), torch.stack(sums))
        m = a = None
        for part, share in zip(outs, shares.to(first.sum.dtype)[..., None], strict=False):
            m = share * part.m if m is None else m + share * part.m
            if (own := self._attention(part)) is not None:
                a = share * own if a is None else a + share * own
        assert m is not None
        return m, a


def _unmasked_scores(x: Inputs, plan: Plan, out: Outputs) -> Tensor:
    """The model's own scores exist on padding too; a second call scores just those tokens."""
    assert out.scores is not None
    if x.mask is None:
        return out.scores
    done = x.mask if x.shift is None else x.mask & (x.shift == 0)
    if _surely_all(done):
        return out.scores
    padding = x._replace(mask=~done, shift=None, values=x.h[..., :1].detach())  # its M is unused
    rest = run(plan.for_other_inputs(), padding, NO_LAYERS).scores
    assert rest is not None
    return torch.where(done[:, None], out.scores, rest)
