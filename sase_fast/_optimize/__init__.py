"""`optimize`: speeding up a model in place, by changing the classes of some of its modules."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from torch import nn

from .._core import checks
from . import recurrent, watch

Model = TypeVar("Model", bound=nn.Module)


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if type(child).forward is nn.Module.forward:  # as a ModuleList
            yield from _callable_children(child)
        else:
            yield child


def undo(model: nn.Module) -> None:
    for module in model.modules():
        watch.remove(module)
        recurrent.restore(module)


def snapshot(model: nn.Module) -> Callable[[], None]:
    """A function that makes the model as optimised as it is now, after an `undo`."""
    names = watch.STATE, recurrent.REPLACED, "precision"
    forms = [
        (module, type(module), {name: vars(module)[name] for name in names if name in vars(module)})
        for module in model.modules()
    ]

    def reinstate() -> None:
        for module, cls, attributes in forms:
            object.__setattr__(module, "__class__", cls)
            vars(module).update(attributes)

    return reinstate


def optimize(model: Model, *, precision: str = "auto") -> Model:
    """Speeds up an unedited model in place, and returns it. Its parameters and state_dict stay.

    Its LSTMs and GRUs get our kernels at once. Its first call in each mode shows where its poolings
    are, and later calls run them fused, with the linear layers that feed them.

    Args:
        precision: ``"tf32"`` allows faster products in those layers, as accurate as TF32.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}, expected an nn.Module. For a function, use "
            'torch.compile(function, backend="sase_fast_eager")'
        )
    checks.known_precision(precision)
    undo(model)
    for module in model.modules():
        recurrent.replace(module, precision)
    if not isinstance(model, nn.RNNBase):
        watch.install(model, precision, is_model=True)
    # Another method than forward may call these, as a Lightning module's training_step does.
    for child in _callable_children(model):
        if any(True for _ in child.children()) and not isinstance(child, nn.RNNBase):
            watch.install(child, precision)
    return model
