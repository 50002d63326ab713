"""Reading a Linear layer's weights without ignoring anything else that it computes."""

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

# These hooks only refresh .weight, and do not read the layer's input.
_WEIGHT_HOOKS = (BasePruningMethod, WeightNorm, SpectralNorm)
_PLAIN = (nn.Parameter, Tensor, FakeTensor)


def require_linear(name: str, layer: nn.Module) -> None:
    kind = type(layer)
    if (
        not isinstance(layer, nn.Linear)
        or kind.forward is not nn.Linear.forward
        or kind.__call__ is not nn.Linear.__call__
    ):
        cause = f"is a {kind.__module__}.{kind.__name__}"
    elif "forward" in layer.__dict__:
        cause = "has a replaced forward"
    elif isinstance(layer, nn.LazyLinear):
        cause = "is a lazy layer that has not run yet"
    elif layer._forward_hooks or layer._backward_hooks or layer._backward_pre_hooks:
        cause = "has a hook"
    elif layer._forward_pre_hooks and not all(
        isinstance(hook, _WEIGHT_HOOKS) for hook in layer._forward_pre_hooks.values()
    ):
        cause = "has a forward pre-hook"
    else:
        return
    raise TypeError(
        f"{name} {cause}, expected a plain nn.Linear: the fused kernel reads its weight and bias "
        "and never calls it. Merge adapters into the weight, and keep it out of quantisation"
    )


def weight_and_bias(name: str, layer: nn.Linear) -> tuple[Tensor, Tensor | None]:
    require_linear(name, layer)
    for hook in layer._forward_pre_hooks.values():
        hook(layer, ())
    weight = layer.weight
    if type(weight) not in _PLAIN and not torch.compiler.is_compiling():
        raise TypeError(f"{name}.weight is a {type(weight).__name__}, expected a plain tensor")
    return weight, layer.bias
