"""Reading a layer's weights where they say all that it does, and otherwise calling it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from . import torch_private

# These hooks only refresh .weight, and do not read the layer's input.
_WEIGHT_HOOKS = (BasePruningMethod, WeightNorm, SpectralNorm)


def _what_else_it_does(layer: nn.Module) -> str | None:
    kind = type(layer)
    if not (
        isinstance(layer, nn.Linear)
        and kind.forward is nn.Linear.forward
        and kind.__call__ is nn.Linear.__call__
    ):
        return f"is a {kind.__module__}.{kind.__name__}"
    if "forward" in layer.__dict__:
        return "has a replaced forward"
    if torch_private.has_later_hooks(layer):
        return "has a hook"
    for hook in torch_private.pre_hooks(layer):
        if not isinstance(hook, _WEIGHT_HOOKS):
            return "has a forward pre-hook"
    return None


def first_hooked(parent: nn.Module) -> nn.Module | None:
    """A module under it, at any depth, whose call runs other code than its class's forward."""
    left, seen = list(torch_private.children(parent)), {id(parent)}
    while left:
        if (module := left.pop()) is None or id(module) in seen:
            continue
        seen.add(id(module))
        if torch_private.has_later_hooks(module) or "forward" in module.__dict__:
            return module
        for hook in torch_private.pre_hooks(module):
            if not isinstance(hook, _WEIGHT_HOOKS):
                return module
        left += torch_private.children(module)
    return None


class Wrapped(NamedTuple):
    """A layer that does more than its weight and bias tell, and so has to be called."""

    call: Callable[[Tensor], Tensor]
    cause: str  # such as "ws1 has a hook"


class LayerWeights(NamedTuple):
    """A layer's weight and bias, or else the layer to call."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    wrapped: Wrapped | None = None


ABSENT = LayerWeights()


def wrap(layer: Callable[[Tensor], Tensor], h: Tensor, cause: str) -> Wrapped:
    def call(t: Tensor) -> Tensor:
        """The layer and its hooks see a batch axis only if the caller gave one."""
        return layer(t[0])[None] if h.dim() == 2 else layer(t)

    return Wrapped(call=call, cause=cause)


def read(name: str, layer: nn.Module, h: Tensor, global_hooks: bool) -> LayerWeights:
    if global_hooks:
        return LayerWeights(wrapped=wrap(layer, h, f"{name} has a global hook"))
    bare = torch_private.parameters_if_bare(layer)
    if bare is not None and type(bare["weight"]) in torch_private.PLAIN_TYPES:
        return LayerWeights(bare["weight"], bare["bias"])

    cause = _what_else_it_does(layer)
    if cause is None:
        for hook in torch_private.pre_hooks(layer):
            hook(layer, ())
        weight, bias = layer.weight, layer.bias
        if type(weight) in torch_private.PLAIN_TYPES:
            return LayerWeights(weight, bias)  # type: ignore[arg-type]
        cause = f"has a {type(weight).__name__} for its weight"
    if not callable(layer):
        raise TypeError(f"{name} is a {type(layer).__name__}, expected a layer")
    return LayerWeights(wrapped=wrap(layer, h, f"{name} {cause}"))


@contextmanager
def in_eval_mode(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Not through `train()`, with which some adapters merge their weights."""
    training = [inner for layer in layers for inner in layer.modules() if inner.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def sizes(name: str, layer: nn.Module) -> tuple[int, int]:
    """Its input and output features, which adapters and quantised layers state as Linear does.

    A lazy layer states 0 inputs until its first call.
    """
    if isinstance(layer, nn.Conv1d):
        raise TypeError(
            f"{name} is a Conv1d, expected an nn.Linear. With a kernel of size 1, keep your layers "
            "and call `attention_pool(x.transpose(1, 2), first.weight[:, :, 0], "
            "second.weight[:, :, 0], first.bias, second.bias)`"
        )
    found = getattr(layer, "in_features", -1), getattr(layer, "out_features", -1)
    if not isinstance(layer, nn.Module) or -1 in found:
        raise TypeError(
            f"{name} is a {type(layer).__name__}, expected an nn.Linear or a layer that has its "
            "in_features and out_features"
        )
    return found


class Size:
    """A size of the module, as its layers state it now. Unlike a property, it can be assigned:
    subclasses have their own attributes of these names."""

    def __init__(self, layer: str, field: str) -> None:
        self.layer, self.field = layer, field

    def __set_name__(self, _: type, name: str) -> None:
        self.name = name

    def __get__(self, module: nn.Module | None, _: type) -> int:
        if module is None:
            return self  # type: ignore[return-value]
        with suppress(AttributeError):  # a subclass's own layer comes first
            return nn.Module.__getattr__(module, self.name)  # type: ignore[return-value]
        return getattr(getattr(module, self.layer), self.field)  # type: ignore[no-any-return]


def reset(layer: nn.Module) -> None:
    """A wrapper that cannot reset itself has the layers inside it reset."""
    if callable(own := getattr(layer, "reset_parameters", None)):
        own()
        return
    for inner in layer.children():
        reset(inner)
