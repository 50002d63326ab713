"""Every private torch name that the core uses, each with its reason.

A new torch may move any of these. Most have a slower public stand-in. Without one of the others,
no kernel runs. `make test-torch` shows whether a torch has them all.
"""

import pkgutil
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.func import debug_unwrap
from torch.nn.modules import module as _module
from torch.utils.module_tracker import ModuleTracker

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

missing: dict[str, bool] = {}  # the names that this torch lacks, and whether the kernels need them


def _find(path: str, otherwise: Any = None, needed: bool = False) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        missing[path.replace(":", ".")] = needed
        return otherwise


def _all_found(*paths: str, needed: bool = False) -> bool:
    return None not in [_find(path, needed=needed) for path in paths]


def _yes() -> bool:
    """For a question whose yes only leads to a slower way."""
    return True


def why_no_kernel() -> str | None:
    if not any(missing.values()):
        return None
    names = ", ".join([name for name, needed in missing.items() if needed])
    return f"this torch has no {names}; upgrade sase-fast, or use an earlier torch"


REAL_TYPES = (Tensor, nn.Parameter)
# What torch's own tracers put in a plain tensor's place, as against a user's subclass.
PLAIN_TYPES = (
    *REAL_TYPES,
    _find("torch._subclasses:FakeTensor", Tensor),
    _find("torch._subclasses.functional_tensor:FunctionalTensor", Tensor),
)

# Those of the innermost saved_tensors_hooks, as in a checkpoint, or None.
saved_tensor_hooks: Callable[[bool], Any] = _find(
    "torch:_C._autograd._top_saved_tensors_default_hooks", lambda _: None
)

# One call, where the public is_autocast_enabled needs the device's name first.
any_autocast: Callable[[], bool] = _find("torch:_C._is_any_autocast_enabled", _yes)
# A torch.func transform cannot use the derivative that is registered with an op.
transforming: Callable[[], bool] = _find(
    "torch:_C._are_functorch_transforms_active", _yes, needed=True
)
# Whether arguments may be proxies. make_fx sets the same flag, and passes tensors.
fx_tracing: Callable[[], bool] = _find("torch.fx._symbolic_trace:is_fx_symbolic_tracing", _yes)
# Tells torch.export a fact about a number that was read from a tensor.
assume: Callable[[Any], None] = _find("torch:_check", lambda _: None)
# Unlike no_grad, it also spares the records of views, and unlike inference_mode marks no tensor.
below_autograd: Callable[[], AbstractContextManager[Any]] = _find(
    "torch:_C._AutoDispatchBelowADInplaceOrView", torch.no_grad
)
# The operation under pad_packed_sequence.
pad_packed = _find("torch:_pad_packed_sequence")
# torch.compiler.disable, which imports Dynamo only at the first call.
_disable_dynamo = _find("torch:_disable_dynamo", torch.compiler.disable)

_dispatch_modes = _find("torch:_C._len_torch_dispatch_stack", _yes)
_dispatch_stack = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list)
_function_modes = _find("torch:_C._is_torch_function_mode_enabled", _yes)
_profiling = _find("torch:_C._autograd._profiler_enabled", _yes)
in_jit_trace: Callable[[], bool] = _find(
    "torch:_C._is_tracing", getattr(torch.jit, "is_tracing", lambda: False)
)
_precision: Callable[[str, str], str] = _find(
    "torch:_C._get_fp32_precision_getter", lambda *_: torch.backends.cuda.matmul.fp32_precision
)
_forward_ad: Any = (
    torch.autograd.forward_ad
    if _all_found("torch.autograd.forward_ad:_current_level", needed=True)
    else SimpleNamespace(_current_level=0)
)


def is_transformed(t: Tensor) -> bool:
    """Whether a tensor comes from a torch.func transform, which may have ended since."""
    return debug_unwrap(t, recurse=False) is not t


def needs_dispatcher(or_profiles: bool = True) -> bool:
    """Whether something traces, transforms, profiles or intercepts the calls made now."""
    return (
        is_compiling()
        or _dispatch_modes() > 0
        or (_function_modes() and not only_default_device())
        or transforming()
        or in_jit_trace()
        or (or_profiles and _profiling())
    )


def tracing() -> bool:
    """Whether the calls made now go into a graph or a transform, and are not merely watched.

    Routes ask this, not `needs_dispatcher`: a checkpoint must recompute by forward's route,
    even if a mode watched only one of the two.
    """
    return is_compiling() or fx_tracing() or transforming() or in_jit_trace()


# A default device is a function mode, which takes each attribute of a tensor through Python.
_device_mode = _find("torch.utils._device:DeviceContext")
_mode_at = _find("torch:_C._get_function_stack_at")
_pop_mode = _find("torch:_C._pop_torch_function_stack")
_push_mode = _find("torch:_C._push_on_torch_function_stack")
count_function_modes: Callable[[], int] = _find("torch:_C._len_torch_function_stack", lambda: 0)
_SEES_MODES = None not in (_device_mode, _mode_at, _pop_mode, _push_mode)


def only_default_device() -> bool:
    """Whether the one function mode is that of set_default_device or `with torch.device(...)`."""
    if is_compiling() or not _SEES_MODES or count_function_modes() != 1:
        return False
    return type(_mode_at(0)) is _device_mode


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
    return not is_compiling() and in_jit_trace()


def forward_mode() -> bool:
    """Whether tensors may carry tangents. Asking each tensor would take microseconds."""
    return _forward_ad._current_level >= 0  # type: ignore[no-any-return]


_functionalize = _find("torch:_C._functorch.TransformType.Functionalize")
_transforms = _find("torch:_C._functorch.get_interpreter_stack")
_level_of = _find("torch:_C._functorch.maybe_get_level", needed=True)
_SEES_SAVED = _all_found("torch:_C._FunctionBase._raw_saved_tensors", needed=True) and _level_of


def functionalizing() -> bool:
    """Whether torch.func.functionalize is running, which refuses an autograd.Function."""
    if _functionalize is None or _transforms is None or not _SEES_SAVED:
        return True  # so that no node of ours is attached
    return any(each.key() == _functionalize for each in _transforms() or ())


def _copy_on_its_level(t: Tensor) -> Tensor:
    """It keeps the history that t has under the outer transforms, whatever is done to t later."""
    with torch.enable_grad():
        copy = t.clone()
    while _level_of(copy) > _level_of(t):
        copy = debug_unwrap(copy, recurse=False)
    return copy


def _without_memory(t: Tensor) -> Tensor:
    return t.new_empty_strided(t.shape, (0,) * t.dim()) if type(t) is Tensor else t


def forget_saved_values(output: Tensor) -> None:
    """For an output that its node saved last. Backward will get its history, and any values.

    A saved tensor with hooks is not checked for changes in place. The public saved_tensors_hooks
    would displace checkpointing's for the node's other tensors, and torch.func refuses it.
    """
    if not _SEES_SAVED:  # backward then refuses an output that was changed in place
        return
    wrapped = is_transformed(output)
    node: Any = output.grad_fn
    if node is not None and (saved := node._raw_saved_tensors[-1]).unpack_hook is None:
        saved.register_hooks(_copy_on_its_level if wrapped else _without_memory, lambda t: t)
    if wrapped:  # each transform has a node of its own
        forget_saved_values(debug_unwrap(output, recurse=False))


def owner_of_memory(t: object) -> Tensor | None:
    """The tensor inside any transform's wrappers, unless it keeps its numbers in its own way."""
    t = debug_unwrap(t) if isinstance(t, Tensor) else t
    if not isinstance(t, Tensor) or type(t).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    if nn.parameter.is_lazy(t) or t.is_nested or _is_functional(t):
        return None
    return t if _has_storage(t) else None


def records_gradients() -> bool:
    """In inference mode torch's operations ignore `enable_grad`, unlike an autograd.Function."""
    return torch.is_grad_enabled() and (is_compiling() or not torch.is_inference_mode_enabled())


def has_cpu_memory(t: Tensor) -> bool:
    """Whether code may branch on t's values or take its address, with no wait and no lost trace.

    A gradient under `is_grads_batched` has none, though nothing else shows that transform.
    """
    return t.is_cpu and not needs_dispatcher() and type(t) in REAL_TYPES and owner_of_memory(t) is t


# Such a tensor can outlive torch.func.functionalize, and its strides are not its storage's.
_is_functional = _find("torch:_is_functional_tensor", lambda _: False)
_has_storage = _find(
    "torch:_C._has_storage", lambda t: t.layout == torch.strided and (t.is_cpu or t.is_cuda)
)


def ragged_axis(nested: Any) -> int:
    """Under torch.compile the shape does not tell a ragged size from a dynamic one."""
    try:
        return nested._ragged_idx  # type: ignore[no-any-return]
    except AttributeError:
        return [isinstance(size, torch.SymInt) for size in nested.shape].index(True)


def parts_of_jagged(nested: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """Its tokens, offsets and lengths, through methods that only its private class has."""
    return nested.values(), nested.offsets(), nested.lengths()


def formulas_of_flop_counters() -> list[dict[Any, Any]]:
    """Each FlopCounterMode copies the registered formulas when it is made."""
    if is_compiling() or _dispatch_modes() == 0:
        return []
    counters = [getattr(mode, "counter", None) for mode in _dispatch_stack()]
    return [c.flop_registry for c in counters if c is not None and hasattr(c, "flop_registry")]


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`, without the Python that looks through every argument for torch.func's sake."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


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
    try:
        if (frame := getattr(tracer.tls, "current_tx", None)) is None:
            return False
        strict = frame.one_graph or frame.export or torch._dynamo.utils._get_error_on_graph_break()
        return not strict and frame.output.current_tracer.parent is None  # or it is in a cond
    except AttributeError:  # a break that is refused raises, and one left out would go unnoticed
        return True


def compile_backends() -> dict[str, Any] | None:
    """Dynamo's entry points by name, once it is imported. register_backend would load ours."""
    return getattr(sys.modules.get("torch._dynamo.backends.registry"), "_BACKENDS", None)


def flat_weights(layer: nn.RNNBase) -> list[Any] | None:
    """The list that torch's own forward reads, and that some programs write. None if it is out of
    date and cannot be renewed, as in a graph."""
    if exporting() or not hasattr(layer, "_update_flat_weights"):
        return None
    if is_compiling():
        return None if layer._weights_have_changed() else layer._flat_weights
    layer._update_flat_weights()
    return layer._flat_weights


def as_class_until_next_call(module: nn.Module, cls: type) -> None:
    """It uses Module.compile's place. torch.jit.script would try to compile a hook."""
    own, earlier = type(module), module._compiled_call_impl

    def call(*args: Any, **kwargs: Any) -> Any:
        module._compiled_call_impl = earlier
        if type(module) is cls:
            module.__class__ = own
        return module(*args, **kwargs)

    module.__class__, module._compiled_call_impl = cls, call


TRACEABLE = "_sase_fast_traceable"  # an attribute that marks our recurrent layers


def let_dynamo_trace_our_layers() -> bool:
    """It refuses every subclass of nn.LSTM and nn.GRU, with no hook. False until it is loaded."""
    builder = getattr(sys.modules.get("torch._dynamo.variables.builder"), "VariableBuilder", None)
    if builder is None or not hasattr(builder, "wrap_module"):
        return False
    wrap_module = builder.wrap_module

    def wrap(self: Any, module: nn.Module) -> Any:
        if not hasattr(type(module), TRACEABLE):
            return wrap_module(self, module)
        with torch._dynamo.config.patch(allow_rnn=True):
            return wrap_module(self, module)

    builder.wrap_module = wrap
    return True


def uncompiled(function: Function) -> Function:
    return _disable_dynamo(function)  # type: ignore[no-any-return]


def vmap_through(library: torch.library.Library, name: str, body: Callable[..., Any]) -> None:
    """Lets vmap look inside an op that is made of other ops. No public call does this."""
    with suppress(RuntimeError):  # it has no such key, and vmap then loops over the op
        library.impl(name, body, "FuncTorchBatchedDecomposition")


# A module has no public way to tell of its hooks. If they cannot be seen, every layer is called.
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
missing |= {
    f"nn.Module.{name}": True
    for name in (*_HOOKS, "_modules", "_parameters")
    if name not in vars(nn.Module())
}
SEES_HOOKS = _all_found(
    *(f"{_module.__name__}:_global{name}" for name in (*_HOOKS, "_forward_hooks_with_kwargs")),
    needed=True,
) and not any(name.startswith("nn.Module.") for name in missing)


def pre_hooks(layer: nn.Module) -> Iterable[Callable[..., Any]]:
    return layer._forward_pre_hooks.values()


def has_later_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._backward_hooks or layer._backward_pre_hooks)


def children(module: nn.Module) -> Iterable[nn.Module | None]:
    """In a tenth of the time of the public method."""
    return module._modules.values()


def has_global_hooks() -> bool:
    return not SEES_HOOKS or bool(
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
    exact = type(module) is exact_type and SEES_HOOKS
    if exact and name not in module.__dict__ and name in module._modules:
        return module._modules[name]
    return getattr(module, name)


def parameters_if_bare(layer: nn.Module) -> dict[str, Any] | None:
    """Those of an nn.Linear that nothing has been done to, as most layers are."""
    if type(layer) is not nn.Linear or layer._forward_pre_hooks or layer._forward_hooks:
        return None
    if layer._backward_hooks or layer._backward_pre_hooks:
        return None
    own, parameters = layer.__dict__, layer._parameters
    changed = "forward" in own or "weight" in own or "bias" in own
    return None if changed or "weight" not in parameters or "bias" not in parameters else parameters
