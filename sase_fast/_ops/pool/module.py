"""The public module."""

import operator
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from typing_extensions import Self, Unpack

from ..._core import checks, layers, torch_private, tracing
from ..._core.padding import Bounds, as_tensor, is_jagged, unpack
from . import padding
from .call import call_pool, route_of
from .launchers import KERNELS
from .plan import check_options
from .routes import Route
from .types import NO_LAYERS, Inputs, Layers, Request, new_inputs, new_request

_OF_THE_LAYERS = {"bias", "gated", "device", "dtype"}


class _Keywords(TypedDict, total=False):
    """Those of `forward` that do not change the type of the result."""

    lengths: Bounds | None
    cu_seqlens: Bounds | None
    values: Tensor | PackedSequence | None


class StructuredSelfAttention(nn.Module):
    """Pools ``[B, n, input_dim]`` into ``[B, hops, input_dim]``; see `attention_pool`.

    Args:
        input_dim, attention_dim, hops: d, da and r.
        bias: give ``ws1``, ``ws2`` and the gate a bias.
        gated: multiply the hidden layer by a sigmoid gate.
        activation: ``"tanh"``, ``"relu"`` or ``"gelu"``.
        input_dropout: on the scorer's copy of the input only, in training mode.
        hidden_dropout: on the hidden layer, and on the gate independently, in training mode.
        recompute: backward rebuilds the hidden layer instead of saving it.
        backend: ``"auto"``, ``"cpp"``, ``"triton"`` or ``"reference"``.
        precision: ``"tf32"`` allows faster products, as accurate as TF32, on a CPU too.
    """

    input_dim = layers.Size("ws1", "in_features")
    attention_dim = layers.Size("ws1", "out_features")
    hops = layers.Size("ws2", "out_features")

    def __init__(
        self,
        input_dim: int,
        attention_dim: int = 350,
        hops: int = 30,
        *,
        bias: bool = False,
        gated: bool = False,
        activation: str = "tanh",
        input_dropout: float = 0.0,
        hidden_dropout: float = 0.0,
        recompute: bool = False,
        backend: str = "auto",
        precision: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = {"input_dim": input_dim, "attention_dim": attention_dim, "hops": hops}
        for name, size in sizes.items():
            if not hasattr(size, "__index__"):
                raise TypeError(f"{name} is {size!r}, expected an integer")
            if operator.index(size) < 1:
                raise ValueError(f"{name} is {size}, expected 1 or more")
        check_options(activation, backend, precision)
        checks.probability("input_dropout", input_dropout)
        checks.probability("hidden_dropout", hidden_dropout)
        self.ws1 = nn.Linear(input_dim, attention_dim, bias, device, dtype)
        self.ws2 = nn.Linear(attention_dim, hops, bias, device, dtype)
        self.gate = nn.Linear(input_dim, attention_dim, bias, device, dtype) if gated else None
        self.activation = activation
        self.input_dropout = input_dropout
        self.hidden_dropout = hidden_dropout
        self.recompute = recompute
        self.backend = backend
        self.precision = precision

    @classmethod
    def from_linears(
        cls, ws1: nn.Linear, ws2: nn.Linear, gate: nn.Linear | None = None, **options: Any
    ) -> Self:
        """Shares existing layers, and takes their training mode. Nothing is copied."""
        if fixed := sorted(options.keys() & _OF_THE_LAYERS):
            raise TypeError(f"got {', '.join(fixed)}, which from_linears takes from the layers")
        d, da = layers.sizes("ws1", ws1)
        taken, hops = layers.sizes("ws2", ws2)
        if taken not in (da, 0):
            raise ValueError(f"ws2 takes {taken} features, expected ws1's {da} outputs")
        if gate is not None:
            inputs, outputs = sizes = layers.sizes("gate", gate)
            if outputs != da or (d and inputs and inputs != d):
                raise ValueError(f"gate has sizes {sizes}, expected those of ws1, {(d, da)}")
        module = cls(d or 1, da, hops, device="meta", **options)
        module.ws1, module.ws2, module.gate, module.training = ws1, ws2, gate, ws1.training
        return module

    def reset_parameters(self) -> None:
        """Calls that of each layer, which for an nn.Linear draws its weights afresh."""
        for layer in self.children():
            layers.reset(layer)

    @overload
    def forward(
        self,
        h: Tensor | PackedSequence,
        mask: Tensor | None = None,
        *,
        return_attention: Literal[False] = False,
        return_penalty: Literal[False] = False,
        return_scores: Literal[False] = False,
        **others: Unpack[_Keywords],
    ) -> Tensor: ...
    @overload
    def forward(
        self,
        h: Tensor | PackedSequence,
        mask: Tensor | None = None,
        *,
        return_attention: Literal[True],
        return_penalty: bool = False,
        return_scores: bool = False,
        **others: Unpack[_Keywords],
    ) -> tuple[Tensor, ...]: ...
    @overload
    def forward(
        self,
        h: Tensor | PackedSequence,
        mask: Tensor | None = None,
        *,
        return_attention: bool = False,
        return_penalty: Literal[True],
        return_scores: bool = False,
        **others: Unpack[_Keywords],
    ) -> tuple[Tensor, ...]: ...
    @overload
    def forward(
        self,
        h: Tensor | PackedSequence,
        mask: Tensor | None = None,
        *,
        return_attention: bool = False,
        return_penalty: bool = False,
        return_scores: Literal[True],
        **others: Unpack[_Keywords],
    ) -> tuple[Tensor, ...]: ...
    @overload
    def forward(
        self,
        h: Tensor | PackedSequence,
        mask: Tensor | None = None,
        *,
        return_attention: bool = False,
        return_penalty: bool = False,
        return_scores: bool = False,
        **others: Unpack[_Keywords],
    ) -> Tensor | tuple[Tensor, ...]: ...
    def forward(
        self,
        h: Tensor | PackedSequence,
        mask: Tensor | None = None,
        *,
        lengths: Bounds | None = None,
        cu_seqlens: Bounds | None = None,
        values: Tensor | PackedSequence | None = None,
        return_attention: bool = False,
        return_penalty: bool = False,
        return_scores: bool = False,
    ) -> Any:
        """M, or a tuple of M and the attention, penalty and scores that were asked for."""
        if torch.compiler.is_compiling():
            if tracing.must_leave_the_graph(h, return_attention, return_scores):
                return tracing.between_graphs(StructuredSelfAttention.forward, dict(locals()))
        elif torch_private.fx_tracing() and (node := self._recorded(dict(locals()))) is not None:
            return node
        trim = return_attention or return_scores
        x, wrapped = self._inputs(
            h, mask, lengths=lengths, cu_seqlens=cu_seqlens, values=values, trim=trim
        )
        request = self._request(
            attention=return_attention, penalty=return_penalty, scores=return_scores
        )
        return call_pool(x, request, wrapped)

    if TYPE_CHECKING:  # nn.Module's own returns Any
        __call__ = forward

    def _recorded(self, arguments: dict[str, Any]) -> Any:
        """A node cannot name a module that is the root of its graph, so it names the layers."""
        del arguments["self"]
        settings = {name: getattr(self, name) for name in _DEFAULTS}
        if self.training != self.ws1.training:  # or else it follows the graph's mode, through ws1
            settings["training"] = self.training
        parts = {"ws1": self.ws1, "ws2": self.ws2, "gate": self.gate, "settings": settings}
        weight = self.ws1.weight if type(self.ws1) is nn.Linear else None  # h may be a constant
        return tracing.recorded(call_with_layers, parts | arguments, weight)

    def __prepare_scriptable__(self) -> "StructuredSelfAttention":
        if type(self).forward is not StructuredSelfAttention.forward:
            return self
        raise TypeError(
            "torch.jit.script cannot compile StructuredSelfAttention; use torch.export or "
            "torch.jit.trace, or trace this layer and script the rest"
        )

    def _inputs(
        self,
        h: Tensor | PackedSequence,
        mask: Tensor | None = None,
        *,
        lengths: Bounds | None = None,
        cu_seqlens: Bounds | None = None,
        values: Tensor | PackedSequence | None = None,
        trim: bool = False,
    ) -> tuple[Inputs, Layers]:
        """The caller's tensors with this module's weights, and the layers to call instead."""
        if isinstance(h, PackedSequence):
            if mask is not None or lengths is not None or cu_seqlens is not None:
                raise ValueError("h is a PackedSequence, expected no mask, lengths or cu_seqlens")
            h, mask = unpack(h)
            if isinstance(values, PackedSequence):
                values, real = unpack(values)
                if real.shape != mask.shape or (mask.is_cpu and not torch.equal(real, mask)):
                    raise ValueError("values is packed with other lengths, expected those of h")
        elif isinstance(values, PackedSequence):
            raise TypeError("values is a PackedSequence, expected a tensor, since h is one")
        elif type(h) is not Tensor and is_jagged(h):
            given = Inputs(h, values=values, mask=mask, lengths=lengths, cu_seqlens=cu_seqlens)  # type: ignore[arg-type]
            flat = padding.flattened(given, trim)
            h, values, cu_seqlens = flat.h, flat.values, flat.cu_seqlens

        hooked = ws2_hooked = torch_private.has_global_hooks()
        if hooked and self.backend in KERNELS and torch_private.SEES_HOOKS:
            # FlopCounterMode counts the kernel without its hooks.
            ws2_hooked = bool(torch_private.global_hooks_of_users())
        child, exact = torch_private.child, StructuredSelfAttention
        ws1 = layers.read("ws1", child(self, exact, "ws1"), h, hooked)
        ws2 = layers.read("ws2", child(self, exact, "ws2"), h, ws2_hooked)
        gate_layer = child(self, exact, "gate")
        gate = layers.ABSENT if gate_layer is None else layers.read("gate", gate_layer, h, hooked)
        x = new_inputs(
            h=h,
            w1=ws1.weight,
            w2=ws2.weight,
            b1=ws1.bias,
            b2=ws2.bias,
            gate_weight=gate.weight,
            gate_bias=gate.bias,
            values=values,
            mask=mask,
            lengths=None if lengths is None else as_tensor("lengths", lengths),
            cu_seqlens=None if cu_seqlens is None else as_tensor("cu_seqlens", cu_seqlens),
        )
        if ws1.wrapped is None and ws2.wrapped is None and gate.wrapped is None:
            return x, NO_LAYERS
        return x, Layers(ws1=ws1.wrapped, ws2=ws2.wrapped, gate=gate.wrapped)

    def _request(
        self,
        *,
        attention: bool = False,
        penalty: bool = False,
        scores: bool = False,
        partial: bool = False,
    ) -> Request:
        dropping = self.training and (self.input_dropout != 0 or self.hidden_dropout != 0)
        if dropping:  # a schedule may have changed them
            checks.probability("input_dropout", self.input_dropout)
            checks.probability("hidden_dropout", self.hidden_dropout)
        return new_request(
            backend=self.backend,
            activation=self.activation,
            precision=self.precision,
            input_dropout=self.input_dropout if dropping else 0.0,
            hidden_dropout=self.hidden_dropout if dropping else 0.0,
            recompute=bool(self.recompute),
            attention=bool(attention),
            penalty=bool(penalty),
            scores=bool(scores),
            partial=partial,
            from_module=True,
        )

    def extra_repr(self) -> str:
        changed = [name for name, default in _DEFAULTS.items() if getattr(self, name) != default]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in changed)


# The options that the module keeps as attributes.
_DEFAULTS = {
    name: default
    for name, default in (StructuredSelfAttention.__init__.__kwdefaults__ or {}).items()
    if name not in _OF_THE_LAYERS
}


def get_route(
    module: StructuredSelfAttention,
    h: Tensor | PackedSequence,
    mask: Tensor | None = None,
    *,
    lengths: Bounds | None = None,
    cu_seqlens: Bounds | None = None,
    values: Tensor | PackedSequence | None = None,
) -> Route:
    """The route that ``module`` would take with these arguments, here and now, and why.

    It pools nothing, changes no state and gives no warning. It raises the call's argument errors.

    Returns:
        ``Route(name, backend, reason)``. The name is ``"fused"``, ``"split"`` or ``"plain"``, and
        the backend ``"cpp"``, ``"triton"`` or ``"reference"``.
    """
    if not isinstance(module, StructuredSelfAttention):
        raise TypeError(f"module is a {type(module).__name__}, expected a StructuredSelfAttention")
    with layers.in_eval_mode(module.children()):  # or spectral norm would take a step
        x, wrapped = module._inputs(h, mask, lengths=lengths, cu_seqlens=cu_seqlens, values=values)
    return route_of(x, module._request(), wrapped)


def call_with_layers(
    *, ws1: nn.Module, ws2: nn.Module, gate: nn.Module | None, settings: Any, **arguments: Any
) -> Any:
    """What an fx graph calls. Pickled graphs name it, so its arguments have to stay."""
    module = object.__new__(StructuredSelfAttention)  # with no more than forward reads
    vars(module).update({"ws1": ws1, "ws2": ws2, "gate": gate, "training": ws1.training} | settings)
    return module.forward(**arguments)


# Pickles then name these paths, which stay when files move.
call_with_layers.__module__ = "sase_fast._stored"
StructuredSelfAttention.__module__ = get_route.__module__ = "sase_fast"
