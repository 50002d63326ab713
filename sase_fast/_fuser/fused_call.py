"""The function that takes a match's place in the graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._core import torch_private
from .._core.autocast import without_autocast
from .._core.copies import cast, copy_of
from .._ops.pool import partial
from .._ops.pool.call import look_up
from .._ops.pool.casts import cast_now_or_later
from .._ops.pool.partial import Partial
from .._ops.pool.types import NO_LAYERS, Inputs, Outputs, Request, new_inputs
from .masks import Masking

Results = tuple[Tensor | None, Tensor | None, Tensor | None]  # M, A and S

_UNDERFLOW = 104  # exp(−104) is 0 in float32
_LOWEST = torch.finfo(torch.float32).min
_MEAN = Request(partial=True, projected=True)  # of tokens with equal scores


def _all_without_sync(t: Tensor) -> bool:
    """It is looked at only where that neither waits for a device nor stops a trace."""
    readable = type(t) is Tensor and t.is_cpu and not torch_private.transforming()
    return readable and bool(t.all())


def _with_gradient_in_its_layout(t: Tensor) -> Tensor:
    """The kernel's is token by token, which slows an activation before a channels-first `t`."""
    if not t.requires_grad or t.dim() != 3 or t.is_contiguous() or not t.mT.is_contiguous():
        return t
    return t.mT.view(-1).view(t.mT.shape).mT  # backward has to copy it into this order


def _pooled(x: Inputs, request: Request) -> Outputs:
    if request.cast_to is not None:
        x, request = cast_now_or_later(x, request, request.cast_to)
    x, _, run = look_up(x, request)
    return run(x, NO_LAYERS)


def _zeros_by_token(like: Tensor) -> Tensor:
    return like.new_zeros(()).expand(*like.shape[:2], 1)


def _score_bound(x: Inputs, request: Request) -> Tensor:
    """No |S| is larger, on padding too. One number with tanh, and otherwise [B, 1]."""
    assert x.w2 is not None
    norm = torch.linalg.vector_norm
    if request.activation == "tanh":
        bound = norm(x.w2, 1, dim=1, dtype=torch.float32).amax()
    elif x.w1 is None:
        hidden = x.h.amax(2).amax(1, True).clamp(min=0.2)  # GELU goes down to −0.17
        bound = norm(x.w2, 1, dim=1, dtype=torch.float32).amax() * hidden
    else:  # by Cauchy-Schwarz
        w2, tokens = x.w2.float().abs(), norm(x.h, dim=2, dtype=torch.float32).amax(1, True)
        bound = (w2 @ norm(x.w1, dim=1, dtype=torch.float32)).amax() * tokens
        bound = bound if x.b1 is None else bound + (w2 @ x.b1.float().abs()).amax()
    if 0 < request.hidden_dropout < 1:
        bound = bound / (1 - request.hidden_dropout) ** (2 if x.gated else 1)
    return bound if x.b2 is None else bound + x.b2.abs().amax()  # type: ignore[no-any-return]


@dataclass(frozen=True)
class FusedCall:
    """What a model's pooling does beyond its operands. The dtypes are None for unused results."""

    request: Request
    masking: Masking | None
    scorer_alone: bool
    m_dtype: torch.dtype | None
    a_dtype: torch.dtype | None
    s_dtype: torch.dtype | None

    def function(self) -> Callable[..., Results]:
        def sase_fast_pool(mask: Tensor | None = None, **operands: Tensor) -> Results:
            x = new_inputs(
                **{name: _with_gradient_in_its_layout(t) for name, t in operands.items()}
            )
            with without_autocast(x.h):
                x = x if mask is None else self._masked(x, mask)
                return self._scores(x) if self.scorer_alone else self._results(x)

        return sase_fast_pool

    def _masked(self, x: Inputs, given: Tensor) -> Inputs:
        how = self.masking
        assert how is not None
        if how.multiplied:
            return x._replace(mask=given != 0)
        if not how.added:
            return x._replace(mask=given if how.flipped else ~given)
        # The kernel adds it as the model did, and skips the tokens that no score can make up for.
        # The factors leave room for rounding in bfloat16. A NaN anywhere skips nothing.
        shift = -given.to(how.dtype) if how.flipped else given.to(how.dtype)
        with torch.no_grad():
            top = shift.amax(1, keepdim=True).float()
            reach = 2.1 * (_score_bound(x, self.request) + _UNDERFLOW) + top.abs() / 16
            return x._replace(mask=~(top - shift > reach), shift=shift)

    def _scores(self, x: Inputs) -> Results:
        """Padding gets 0, which the model's own steps can scale before they mask it.

        An M that is asked for is given only if the model's softmax will agree with the kernel's.
        """
        with_m = self.m_dtype is not None
        out = _pooled(x if with_m else x._replace(values=_zeros_by_token(x.h)), self.request)
        assert out.scores is not None
        s = out.scores if x.mask is None else out.scores.masked_fill(~x.mask[:, None], 0)
        m = out.m if with_m and _all_without_sync(self._ordinary(out)) else None
        return m, None, _writable(s, self.s_dtype, x)

    @property
    def _fill(self) -> float:
        return self.masking.fill if self.masking and self.masking.fill is not None else -math.inf

    def _ordinary(self, out: Outputs) -> Tensor:
        """[B, r]: whether a hop has a softmax, and one that gives its padding nothing."""
        return Partial.of(out).max > max(self._fill, _LOWEST) + _UNDERFLOW

    def _results(self, x: Inputs) -> Results:
        out = _pooled(x, self.request)
        m, a, ordinary = out.m, self._attention(out), self._ordinary(out)
        if not _all_without_sync(ordinary):
            m, a = self._reweighted(x, out, a, ordinary)
        s = (
            None
            if self.s_dtype is None or out.scores is None
            else _writable(out.scores, self.s_dtype, x)
        )
        return _writable(m, self.m_dtype, x), None if a is None else a.to(self.a_dtype), s

    def _attention(self, out: Outputs) -> Tensor | None:
        if self.a_dtype is None or out.attention is not None:
            return out.attention
        assert out.scores is not None
        whole = Partial.of(out)
        return partial.attention(out.scores, whole.max, whole.sum, None)

    def _reweighted(
        self, x: Inputs, out: Outputs, a: Tensor | None, ordinary: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """For hops whose scores are near the fill or below it. Their padding has a share too."""
        real, m, fill = Partial.of(out), out.m, self._fill
        total = real.sum
        if x.mask is not None and fill > -math.inf:
            counted = ~x.mask & ~ordinary.all(1, keepdim=True)
            equal = Inputs(_zeros_by_token(x.h), w2=x.h.new_zeros(1, 1), values=x.pooled)
            request = _MEAN._replace(cast_to=self.request.cast_to)
            mean = Partial.of(_pooled(equal._replace(mask=counted), request))
            maxima = torch.stack([real.max, (mean.max + fill).expand_as(real.max)])
            sums = torch.stack([real.sum, mean.sum.detach().expand_as(real.sum)])
            _, total, shares = partial.shares(maxima, sums)
            own, rest = shares.float()[..., None]
            m = own * m + rest * mean.m
            if a is not None:
                a = (
                    own * a
                    + rest / partial.nonzero_sum(sums[1].detach())[..., None] * counted[:, None]
                )
        # Scores that are all −inf have no softmax. With no real token the result stays 0.
        undefined = total == 0 if x.mask is None else (total == 0) & x.mask.any(1, keepdim=True)
        factor = torch.where(undefined, torch.nan, 1.0)[..., None].float()
        return m * factor, None if a is None else a * factor


def _writable(t: Tensor, dtype: torch.dtype | None, x: Inputs) -> Tensor:
    """It may be changed in place. Backward reads the float32 results of a 16-bit call."""
    return (cast if x.h.dtype == torch.float32 else copy_of)(t, dtype or t.dtype)
