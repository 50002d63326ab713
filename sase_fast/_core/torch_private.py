"""Every private torch name that the core uses, each with its reason.

A new torch may move any of these; `make test-torch` shows whether it has.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.nn.modules import module as _module
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.module_tracker import ModuleTracker

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

REAL_TYPES = (Tensor, nn.Parameter)
# What torch's own tracers put in a plain tensor's place, as against a user's subclass.
PLAIN_TYPES = (*REAL_TYPES, FakeTensor, FunctionalTensor)

# Whether a tensor comes from a torch.func transform, which may have ended since.
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
# Autograd gives some gradients of zero as a tensor with no memory behind it.
is_lazy_zero = Tensor._is_zerotensor
# One call, where the public is_autocast_enabled needs the device's name first.
any_autocast = torch._C._is_any_autocast_enabled
# A torch.func transform cannot use the derivative that is registered with an op.
transforming = torch._C._are_functorch_transforms_active
# Tells torch.export a fact about a number that was read from a tensor.
assume = torch._check
# Unlike no_grad, it also spares the records of views, and unlike inference_mode marks no tensor.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView

_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._is_torch_function_mode_enabled
_tracing = torch._C._is_tracing
_precision: Callable[[str, str], str] = torch._C._get_fp32_precision_getter
_profiling = torch._C._autograd._profiler_enabled


def observed() -> bool:
    """Whether something traces, transforms, profiles or intercepts the calls made now."""
    return (
        is_compiling()
        or _dispatch_modes() > 0
        or (_function_modes() and not only_default_device())
        or transforming()
        or _tracing()
        or _profiling()
    )


# A default device is a function mode, which takes each attribute of a tensor through Python.
count_function_modes = torch._C._len_torch_function_stack
_mode_at = torch._C._get_function_stack_at
_pop_mode = torch._C._pop_torch_function_stack
_push_mode = torch._C._push_on_torch_function_stack


def only_default_device() -> bool:
    """Whether the one function mode is that of set_default_device or `with torch.device(...)`."""
    return not is_compiling() and count_function_modes() == 1 and type(_mode_at(0)) is DeviceContext


def without_default_device(function: Callable[..., Result], *args: Any) -> Result:
    """If `only_default_device`. The function also gets `restoring`, to wrap a user's code in."""
    mode = _pop_mode()

    def restoring(theirs: Callable[[Tensor], Tensor], t: Tensor) -> Tensor:
        _push_mode(mode)
        try:
            return theirs(t)
        finally:
            _pop_mode()

    try:
        return function(*args, restoring)
    finally:
        _push_mode(mode)


def allows_tf32() -> bool:
    """torch.backends.cuda.matmul.fp32_precision, without its two microseconds of look-up."""
    return _precision("cuda", "matmul") == "tf32"


def jit_tracing() -> bool:
    """torch.jit.is_tracing, without a part of torch that is being removed."""
    return not is_compiling() and _tracing()


def fx_tracing() -> bool:
    """Whether arguments may be proxies. make_fx sets the same flag, and passes tensors."""
    return not is_compiling() and is_fx_symbolic_tracing()


def forward_mode() -> bool:
    """Whether tensors may carry tangents. Asking each tensor would take microseconds."""
    return forward_ad._current_level >= 0


def functionalizing() -> bool:
    """Whether torch.func.functionalize is running, which refuses an autograd.Function."""
    kind = torch._C._functorch.TransformType.Functionalize
    return any(each.key() == kind for each in torch._C._functorch.get_interpreter_stack() or ())


def _copy_on_its_level(t: Tensor) -> Tensor:
    """It keeps the history that t has under the outer transforms, whatever is done to t later."""
    with torch.enable_grad():
        copy = t.clone()
    while torch._C._functorch.maybe_get_level(copy) > torch._C._functorch.maybe_get_level(t):
        copy = torch._C._functorch.get_unwrapped(copy)
    return copy


def _without_memory(t: Tensor) -> Tensor:
    return t.new_empty_strided(t.shape, (0,) * t.dim()) if type(t) is Tensor else t


def forget_saved_values(output: Tensor) -> None:
    """For an output that its node saved last. Backward will get its history, and any values.

    A saved tensor with hooks is not checked for changes in place. The public saved_tensors_hooks
    would displace checkpointing's for the node's other tensors, and torch.func refuses it.
    """
    wrapped = is_transformed(output)
    node: Any = output.grad_fn
    if node is not None and (saved := node._raw_saved_tensors[-1]).unpack_hook is None:
        saved.register_hooks(_copy_on_its_level if wrapped else _without_memory, lambda t: t)
    if wrapped:  # each transform has a node of its own
        forget_saved_values(torch._C._functorch.get_unwrapped(output))


def owner_of_memory(t: object) -> Tensor | None:
    """The tensor inside any transform's wrappers, unless it keeps its numbers in its own way."""
    while isinstance(t, Tensor) and is_transformed(t):
        t = torch._C._functorch.get_unwrapped(t)
    if not isinstance(t, Tensor) or type(t).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    lazy = nn.parameter.is_lazy(t)
    return t if not lazy and torch._C._has_storage(t) and not t.is_nested else None


def ragged_axis(nested: Any) -> int:
    """Under torch.compile the shape does not tell a ragged size from a dynamic one."""
    return nested._ragged_idx  # type: ignore[no-any-return]


def parts_of_jagged(nested: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """Its tokens, offsets and lengths, through methods that only its private class has."""
    return nested.values(), nested.offsets(), nested.lengths()


def formulas_of_flop_counters() -> list[dict[Any, Any]]:
    """Each FlopCounterMode copies the registered formulas when it is made."""
    if is_compiling() or _dispatch_modes() == 0:
        return []
    counters = [getattr(mode, "counter", None) for mode in _get_current_dispatch_mode_stack()]
    return [c.flop_registry for c in counters if c is not None and hasattr(c, "flop_registry")]


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`, without the Python that looks through every argument for torch.func's sake."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


def constant_when_compiled(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without its slow import of Dynamo and Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Traced by torch 2.11, is_exporting() would be true under torch.compile as well.
@constant_when_compiled
def exporting() -> bool:
    return torch.compiler.is_exporting() or jit_tracing()


def exporting_onnx() -> bool:
    return exporting() and torch.onnx.is_in_onnx_export()


@constant_when_compiled
def may_break_graph() -> bool:
    """Whether Dynamo is tracing this, and would take a graph break here without an error."""
    if (tracer := sys.modules.get("torch._dynamo.symbolic_convert")) is None:
        return False
    if (frame := getattr(tracer.tls, "current_tx", None)) is None:
        return False
    strict = frame.one_graph or frame.export or torch._dynamo.utils._get_error_on_graph_break()
    return not strict and frame.output.current_tracer.parent is None  # or it is in cond or the like


def compile_backends() -> dict[str, Any] | None:
    """Dynamo's entry points by name, once it is imported. register_backend would load ours."""
    return getattr(sys.modules.get("torch._dynamo.backends.registry"), "_BACKENDS", None)


def uncompiled(function: Function) -> Function:
    """torch.compiler.disable, which imports Dynamo only at the first call."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, return-value]


def vmap_through(library: torch.library.Library, name: str, body: Callable[..., Any]) -> None:
    """Lets vmap look inside an op that is made of other ops. No public call does this."""
    library.impl(name, body, "FuncTorchBatchedDecomposition")


# A module has no public way to tell of its hooks.
def pre_hooks(layer: nn.Module) -> Iterable[Callable[..., Any]]:
    return layer._forward_pre_hooks.values()


def has_later_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._backward_hooks or layer._backward_pre_hooks)


def has_global_hooks() -> bool:
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def global_hooks_of_users() -> dict[str, list[Callable[..., Any]]]:
    """By kind. Those of torch's ModuleTracker change nothing, and are left out."""
    kinds = {
        "forward pre-hook": _module._global_forward_pre_hooks,
        "forward hook": _module._global_forward_hooks,
        "backward pre-hook": _module._global_backward_pre_hooks,
        "backward hook": _module._global_backward_hooks,
    }
    found: dict[str, list[Callable[..., Any]]] = {}
    for kind, hooks in kinds.items():
        for key, hook in hooks.items():
            if not isinstance(getattr(hook, "__self__", None), ModuleTracker):
                with_kwargs = key in _module._global_forward_hooks_with_kwargs
                found.setdefault(kind, []).append(_without_kwargs(hook) if with_kwargs else hook)
    return found


def _without_kwargs(hook: Callable[..., Any]) -> Callable[..., Any]:
    return lambda module, args, output: hook(module, args, {}, output)


# nn.Module finds these only after Python's own look-up has failed, which takes most of a
# microsecond. Six of those would be a third of a short call. A subclass may look elsewhere.
def child(module: nn.Module, exact_type: type, name: str) -> Any:
    if type(module) is exact_type and name not in module.__dict__ and name in module._modules:
        return module._modules[name]
    return getattr(module, name)


def parameters_if_bare(layer: nn.Module) -> dict[str, Any] | None:
    """Those of an nn.Linear that nothing has been done to, as most layers are."""
    if type(layer) is not nn.Linear or layer._forward_pre_hooks or has_later_hooks(layer):
        return None
    own, parameters = layer.__dict__, layer._parameters
    changed = "forward" in own or "weight" in own or "bias" in own
    return None if changed or "weight" not in parameters or "bias" not in parameters else parameters
