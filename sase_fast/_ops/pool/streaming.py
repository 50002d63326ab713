"""Pooling a sequence chunk by chunk."""

from functools import partial
from typing import Any, Generic, Literal, cast, overload

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from typing_extensions import TypeVar

from ..._core import torch_private
from ..._core.layers import wrap
from ..._core.padding import Bounds
from .call import look_up, with_default_device
from .in_parts import after_global_hooks, merged_result, pool_part, require_plain_module
from .module import StructuredSelfAttention
from .partial import Partial, merged
from .types import WEIGHTS, Inputs, Layers

Result = TypeVar("Result", default=Any)
_Form = tuple[tuple[int, ...], torch.dtype, torch.device]  # those of the result

# Small partial results wait and merge together, as a merge costs as much as thousands of tokens.
_MOST_WAITING, _MOST_WAITING_BYTES = 32, 1 << 20


def _describe(form: _Form) -> str:
    return f"{form[1]} {list(form[0])} on {form[2]}"


class StreamingPool(Generic[Result]):
    """Gives what ``module`` would for all the chunks joined along their tokens.

    Chunks come in any size and order. With gradients off, memory does not grow with their number.
    """

    @overload
    def __init__(
        self: "StreamingPool[Tensor]",
        module: StructuredSelfAttention,
        *,
        return_penalty: Literal[False] = False,
    ) -> None: ...
    @overload
    def __init__(
        self: "StreamingPool[tuple[Tensor, Tensor]]",
        module: StructuredSelfAttention,
        *,
        return_penalty: Literal[True],
    ) -> None: ...
    @overload
    def __init__(
        self: "StreamingPool[Tensor | tuple[Tensor, Tensor]]",
        module: StructuredSelfAttention,
        *,
        return_penalty: bool,
    ) -> None: ...
    def __init__(self, module: StructuredSelfAttention, *, return_penalty: bool = False) -> None:
        require_plain_module(module)
        self._module, self._penalty = module, bool(return_penalty)
        self._parts: list[Partial] = []
        self._form: _Form | None = None
        self._sinks: dict[str, Tensor] = {}

    # A pickle holds each part as (m, max, sum, gram, None), and so names nothing private.
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_parts": [(p.m, p.max, p.sum, p.gram, None) for p in self._parts]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        parts = [Partial(m, peak, total, gram) for m, peak, total, gram, _ in state["_parts"]]
        vars(self).update(state, _parts=parts, _sinks={})  # a copied sink leads to no weight

    def update(
        self,
        h: Tensor | PackedSequence,
        mask: Tensor | None = None,
        *,
        lengths: Bounds | None = None,
        cu_seqlens: Bounds | None = None,
        values: Tensor | PackedSequence | None = None,
    ) -> None:
        """Adds more tokens of the same sequences. The arguments are the module's."""
        require_plain_module(self._module)
        given, layers = self._module._inputs(
            h, mask, lengths=lengths, cu_seqlens=cu_seqlens, values=values
        )
        if torch_private.only_default_device():
            return torch_private.without_default_device(self._pool, given, layers)
        return self._pool(given, layers)

    def _pool(self, given: Inputs, layers: Layers, restoring: Any = None) -> None:
        x, plan, run = look_up(
            given, self._module._request(penalty=self._penalty, partial=True), layers
        )
        if x.h.itemsize == 2 and torch_private.records_gradients():
            x, layers = self._summed_in_float32(x, layers, given.h)
            run = plan.run_generic  # the weights no longer have the signature that was planned for
        part = pool_part(self._module, given.h, x, run, with_default_device(layers, restoring))
        shape = part.m.shape[1:] if plan.one_sequence else part.m.shape
        self._add("this chunk", [part], (tuple(shape), plan.dtype, x.h.device))

    def merge(self, other: "StreamingPool[Result]") -> None:
        """Adds the tokens that ``other`` has seen, under the same weights, and leaves it be."""
        if not isinstance(other, StreamingPool):
            raise TypeError(f"other is a {type(other).__name__}, expected a StreamingPool")
        if other._penalty != self._penalty:
            raise ValueError(f"other has return_penalty={other._penalty}, expected {self._penalty}")
        if other._form is not None:
            self._add("other", list(other._parts), other._form)

    def result(self) -> Result:
        """M, or M and the penalty, so far. Before any chunk: an empty unbatched sequence's."""
        require_plain_module(self._module)
        if self._form is None:
            # Quantised layers have no parameters.
            weight = next(self._module.parameters(), torch.empty(0, device="cpu"))
            nothing = weight.new_empty(0, self._module.ws1.in_features)
            return cast(Result, self._module(nothing, return_penalty=self._penalty))
        shape, dtype, _ = self._form
        result = merged_result(merged(self._parts), dtype, one_sequence=len(shape) == 2)
        return cast(Result, after_global_hooks(self._module, result))

    def _through_sink(self, name: str, weight: Tensor) -> Tensor:
        """Its present values in float32, with the gradient sent to one float32 sum for all chunks.

        Autograd would add thousands of chunks' gradients in the weight's own 16 bits.
        """
        wide = weight.detach().float()
        if not weight.requires_grad:
            return wide
        sink = self._sinks.setdefault(name, weight.float())
        return wide + (sink - sink.detach())

    def _summed_in_float32(self, x: Inputs, layers: Layers, h: Tensor) -> tuple[Inputs, Layers]:
        for name in WEIGHTS:
            if (weight := getattr(x, name)) is not None:
                x = x._replace(**{name: self._through_sink(name, weight)})
        for name, wrapped in layers._asdict().items():
            layer = getattr(self._module, name)
            own = {
                key: self._through_sink(f"{name}.{key}", weight).to(weight.dtype)
                for key, weight in (layer.named_parameters() if wrapped else ())
                if type(weight) is nn.Parameter and weight.requires_grad and weight.itemsize == 2
            }
            if own:
                call = partial(torch.func.functional_call, layer, own)
                layers = layers._replace(**{name: wrap(call, h, wrapped.cause)})
        return x, layers

    def _add(self, name: str, parts: list[Partial], form: _Form) -> None:
        if self._form not in (None, form):
            assert self._form is not None
            raise ValueError(
                f"{name} pools to {_describe(form)}, expected {_describe(self._form)} as before"
            )
        self._parts += parts
        count, latest = len(self._parts), parts[-1]
        if count > min(_MOST_WAITING, max(1, _MOST_WAITING_BYTES // max(1, latest.m.nbytes))):
            # A chunk that comes with gradients off must not cut those of the earlier ones.
            with torch.inference_mode(False), torch.enable_grad():
                self._parts = [merged(self._parts)]
        self._form = form


StreamingPool.__module__ = "sase_fast"
