"""Every private torch name that the compile backend uses, each with its reason.

A new torch may move any of these; `make test-torch` shows whether it has.
"""

import inspect
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
import torch._inductor.config
from torch import Tensor, fx
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.misc import DelayGraphBreakVariable
from torch.fx._lazy_graph_module import _LazyGraphModule

# The only way to see the ATen operations under a call, and to walk their arguments.
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils.checkpoint import checkpoint

from .._core.torch_private import TRACEABLE, may_break_graph

_MODULE_CALL = torch.nn.Module._call_impl.__code__
_ENCODER_FORWARD = torch.nn.TransformerEncoder.forward.__code__


def inductor(module: fx.GraphModule, inputs: list[Any], mode: str | None, options: Any) -> Any:
    """What torch.compile does with its default backend, for a graph that is already captured."""
    settings = torch._inductor.list_mode_options(mode or "default") | (options or {})
    backend: Any = torch._dynamo.lookup_backend("inductor")
    return backend(module, inputs, config_patches=settings)


def as_fakes(inputs: list[Any]) -> tuple[Any, list[Any]]:
    """The compiler's fake mode, and a graph's example inputs in it, with their dynamic sizes."""
    context = torch._guards.TracingContext.get()
    mode: Any = context.fake_mode

    def fake(t: Tensor) -> Any:
        return t if hasattr(t, "fake_mode") else torch._dynamo.utils.to_fake_tensor(t, mode)

    return mode, [fake(t) if isinstance(t, Tensor) else t for t in inputs]


def fake_mode_of(examples: list[Any]) -> Any:
    return next((t.fake_mode for t in examples if hasattr(t, "fake_mode")), None)


@contextmanager
def replaying(fake_mode: Any) -> Iterator[None]:
    """Runs a captured graph again as Dynamo ran it, and leaves no new symbols behind."""
    shapes = fake_mode.shape_env
    fresh = shapes.ignore_fresh_unbacked_symbols() if shapes else nullcontext()
    with fake_mode, fresh, enable_python_dispatcher():
        yield


def recording_saved_tensors(node: fx.Node, storages: set[int]) -> AbstractContextManager[Any]:
    """Also keeps fake tensors from the caller's own hooks, such as those of a checkpoint."""

    def note(t: Tensor) -> Tensor:
        storages.add(storage_id(t))
        return t

    autograd: Any = torch._C._autograd
    switches_off = node.target is autograd._saved_tensors_hooks_disable  # as torch.func does
    if switches_off or not autograd._saved_tensors_hooks_is_enabled():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(note, lambda t: t)


def autograd_state(t: Tensor) -> tuple[Any, ...]:
    return t.requires_grad, t.is_leaf, t.retains_grad, len(t._backward_hooks or ())


def is_view(t: Tensor) -> bool:
    return t._is_view()


# The same memory, as a tensor that autograd does not take for a view.
unsafe_view = torch.ops.aten._unsafe_view.default


def literal(t: Tensor) -> float | None:
    """The number that a fake tensor holds just now, if it was made from one."""
    known = getattr(t, "constant", None)
    if known is None or known.numel() != 1 or known.is_complex():
        return None
    with _disable_current_modes():
        return float(known.detach())


def as_stored(number: float, dtype: torch.dtype) -> float:
    """Rounded as a tensor of that dtype would hold it, whatever is tracing."""
    with _disable_current_modes():
        return float(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype))


def storage_id(t: Tensor) -> int:
    """Fake tensors have no address by which to tell aliases."""
    while torch._C._functorch.is_functorch_wrapped_tensor(t):
        t = torch._C._functorch.get_unwrapped(t)
    return int(t.untyped_storage()._cdata) if t.layout == torch.strided else id(t)


def name_of(op: Any) -> str:
    """ATen's, less the underscore of a form that works in place."""
    return str(op.overloadpacket.__name__.rstrip("_"))


@cache
def is_composite(op: Any) -> bool:
    """Whether eager makes it of other operations, on every device."""
    if op.namespace != "aten" or not torch._C._dispatch_has_kernel(op.name()):
        return False
    keys = "CompositeImplicitAutograd", "CompositeExplicitAutograd", "CPU", "CUDA"
    has = [torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys]
    return has[0] and not any(has[1:])


def run_composite(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As eager does. `op.decompose` would prefer the compilers' own versions."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def module_call_of(frame: FrameType) -> tuple[torch.nn.Module, Any, Any] | None:
    """Its module, args and kwargs. A global hook would tell too, but changes what layers do."""
    if frame.f_code is not _MODULE_CALL:
        return None
    variables = frame.f_locals
    return variables["self"], variables["args"], variables["kwargs"]


def arguments_of(op: Any) -> Any:
    """Their names and defaults, and which of them are written to."""
    return op._schema.arguments


def is_higher_order_op(target: Any) -> bool:
    """Checkpointing, cond and their like."""
    return isinstance(target, torch._ops.HigherOrderOperator)


def checkpointed_subgraph(module: fx.GraphModule, node: fx.Node) -> fx.GraphModule | None:
    if not is_higher_order_op(node.target) or "activation_checkpoint" not in str(node.target):
        return None
    body: Any = node.args[0]
    subgraph: fx.GraphModule = getattr(module, body.target)
    return subgraph


def as_eager(module: fx.GraphModule) -> Any:
    """Dynamo's form of checkpointing is for a compiler: run as it is, it draws dropout anew."""
    for node in module.graph.nodes:
        if (subgraph := checkpointed_subgraph(module, node)) is not None:
            as_eager(subgraph)
            context = subgraph.meta.get("_checkpoint_context_fn")
            node.target = _checkpoint(context and {"context_fn": context})
    module.recompile()
    _LazyGraphModule.force_recompile(module)  # or each call would go through the module's hooks
    return module.forward


def _checkpoint(more: dict[str, Any] | None) -> Callable[..., Any]:
    def checkpointed(subgraph: fx.GraphModule, *args: Any, **options: Any) -> Any:
        options |= {"use_reentrant": False, **(more or {})}
        # Its arguments must not change before backward, as a BatchNorm's buffers do.
        free = [t for t in args if isinstance(t, Tensor) and t.requires_grad]
        return checkpoint(lambda *_: subgraph.forward(*args), *free, **options)

    return checkpointed


@contextmanager
def without_dropout() -> Iterator[None]:
    """Modules and functions alike end in these. Inductor must neither cache that nor draw anew."""
    with (
        mock.patch.multiple(torch._VF, dropout=lambda x, *_: x, dropout_=lambda x, *_: x),
        torch._functorch.config.patch(
            enable_autograd_cache=False, enable_remote_autograd_cache=False
        ),
        torch._inductor.config.patch(fallback_random=True),
    ):
        yield


# Autograd numbers its nodes as it makes them, which tells one call's from those of its inputs.
def next_sequence_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def running_autograd_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def autograd_nodes(results: Sequence[Tensor]) -> set[Any]:
    """All that backward would take from these results."""
    found: set[Any] = set()
    left: list[Any] = [t.grad_fn for t in results]
    while left:
        if (step := left.pop()) is not None and step not in found:
            found.add(step)
            left += [earlier for earlier, _ in step.next_functions]
    return found


def may_be_recomputed() -> bool:
    """Whether this may be under activation checkpointing, of either kind, or its second run."""
    in_a_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return in_a_function or hooks is not None or torch._C._current_graph_task_id() != -1


def version(value: Any) -> int | None:
    """A tensor's, which rises with each write in place."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


def changed_types() -> list[type]:
    """For a backend: those of the Python objects that outlive the graph and are changed."""
    tx: Any = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    found = []
    for variable in tx.output.side_effects._get_modified_vars():
        if type(variable.mutation_type).__name__.endswith("Existing"):
            with suppress(NotImplementedError):  # a cell or a global has no type
                found.append(variable.python_type())
    return found


def now_compiling() -> tuple[Any, CodeType]:
    """For a backend: the object that torch.compile made of it, and the function being traced."""
    tx: Any = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    made = [
        b for b in _backends(tx.output.compiler_fn) if isinstance(b, torch._TorchCompileWrapper)
    ]
    return made[0] if made else None, tx.f_code


_RUN_AS_IT_IS = ConvertFrameReturn(
    _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP), apply_to_code=False
)
_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "optimize_ddp": False,  # its buckets are for compilers that make one autograd node of a graph
    "trace_numpy": False,  # which turns NumPy's scalars into arrays
    "recompile_limit": 16,
    "record_runtime_overhead": False,  # two marks for profilers, which each call would pay for
}


@contextmanager
def _quiet() -> Iterator[None]:
    """Dynamo's advice is for those who called torch.compile. TORCH_LOGS still shows its logs."""
    before = logging.root.manager.disable
    logging.disable(before if os.environ.get("TORCH_LOGS") else logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def resumes(code: CodeType) -> bool:
    """Whether it is the rest of a function after a graph break."""
    return code.co_name.startswith("torch_dynamo_resume_in")


def compile_some_frames(
    function: Callable[..., Any],
    backend: Callable[..., Any],
    is_wanted: Callable[[CodeType], bool],
    on_error: Callable[[Exception], None],
) -> Callable[..., Any]:
    """torch.compile, but a function that is not wanted, or fails to compile, runs as it is."""
    context: Any = torch._dynamo.optimize(backend)
    if not hasattr(context, "callback"):  # Dynamo is switched off
        return function
    convert = context.callback

    def callback(frame: Any, *args: Any) -> Any:
        if not is_wanted(frame.f_code):
            return _RUN_AS_IT_IS
        try:
            with torch._dynamo.config.patch(_SETTINGS), _quiet():
                return convert(frame, *args)
        except Exception as error:
            on_error(error)
            return _RUN_AS_IT_IS

    callback._torchdynamo_orig_backend = convert  # type: ignore[attr-defined]
    context.callback = callback
    return context(function)  # type: ignore[no-any-return]


# A model that is compiled already. Nothing public tells by which backend, or undoes it.
def unwrapped(model: Any) -> Any:
    return model._orig_mod if isinstance(model, torch._dynamo.OptimizedModule) else model


def backends_in_place(model: Any) -> list[Any]:
    compiled = getattr(model, "_compiled_call_impl", None)
    callback = compiled and inspect.getclosurevars(compiled).nonlocals.get("callback")
    return list(_backends(callback))


@contextmanager
def not_compiled_in_place(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    compiled = {m: m._compiled_call_impl for m in modules if m._compiled_call_impl is not None}
    try:
        for module in compiled:
            module._compiled_call_impl = None
        yield
    finally:
        for module, call in compiled.items():
            module._compiled_call_impl = call


# Dynamo's records of where it stopped. Only its logs and `explain` show them.
def forget_graph_breaks() -> None:
    torch._dynamo.utils.graph_break_reasons.clear()
    torch._dynamo.utils.clear_compilation_metrics()


def graph_breaks_around(module: Any) -> tuple[Any, Any]:
    """The user's stack at the last break before this graph, and at the one that ends it."""
    own = module.compile_subgraph_reason
    earlier = [found for found in torch._dynamo.utils.graph_break_reasons if found is not own]
    return earlier[-1].user_stack if earlier else None, own.user_stack if own.graph_break else None


def skipped_frames() -> Iterator[tuple[str, str, int, str]]:
    """The file, name, line and cause of each that runs eagerly, as a whole or from that line on."""
    for stop in torch._dynamo.utils.graph_break_reasons:
        if stop.reason == "step_unsupported":
            frame = stop.user_stack[-1]
            yield frame.filename, frame.name, frame.lineno or 0, stop.reason
    for found in torch._dynamo.utils.get_compilation_metrics():
        if found.fail_reason and found.co_filename and found.co_name:
            name = re.sub(r"torch_dynamo_resume_in_|_at_\d+$", "", found.co_name)
            inside = found.fail_user_frame_filename == found.co_filename
            line = found.fail_user_frame_lineno if inside else found.co_firstlineno
            yield found.co_filename, name, line or 0, found.fail_reason


# A symbolic size can be compared and computed with, and adds no guard, only as an expression.
def expression(size: torch.SymInt | torch.SymFloat) -> Any:
    return size.node.expr


def example_size(size: torch.SymInt) -> Any:
    return size.node.hint


def evaluated(size: Any, symbols: dict[Any, Any]) -> Any:
    return sympy_interp(PythonReferenceAnalysis, symbols, size)


class _Deferred(DelayGraphBreakVariable):
    """Its attributes are read and guarded as usual. Calling it, or a method, breaks the graph."""

    _nonvar_fields = DelayGraphBreakVariable._nonvar_fields | {"module"}

    def __init__(self, module: torch.nn.Module, **options: Any) -> None:
        super().__init__(**options)
        self.module = module

    def python_type(self) -> type:
        return type(self.module)

    def attribute(self, tx: Any, name: str) -> Any:
        # Dynamo would take an attribute that it does not know for one that is not None.
        if not hasattr(self.module, name):
            return self.call_function(tx, [], {})  # breaks the graph, so that Python raises
        value = getattr(self.module, name)
        if self.source and not inspect.ismethod(value):
            return VariableBuilder(tx, AttrSource(self.source, name))(value)
        return getattr(super(), _GET_ATTRIBUTE)(tx, name)


# Dynamo's method for reading an attribute was renamed in torch 2.14.
_GET_ATTRIBUTE = "var_getattr" if hasattr(_Deferred, "var_getattr") else "tp_getattro_impl"
setattr(_Deferred, _GET_ATTRIBUTE, _Deferred.attribute)


def _backends(backend: Any) -> Iterator[Any]:
    """The backend that is compiling, and each one that it wraps."""
    while backend is not None:
        yield backend
        inner = getattr(backend, "_torchdynamo_orig_backend", None)
        backend = inner or getattr(backend, "compiler_fn", None)


def _zeroes_its_padding(builder: VariableBuilder, module: torch.nn.Module) -> bool:
    """In inference an encoder runs on nested tensors, but not while it is being traced."""
    if not isinstance(module, torch.nn.TransformerEncoder) or not may_break_graph():
        return False
    source = AttrSource(builder.source, "training")
    install_guard(source.make_guard(GuardBuilder.CONSTANT_MATCH))
    trains = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
    return not module.training and not trains and getattr(module, "use_nested_tensor", False)


def break_graph_at_unpacking() -> None:
    """As torch 2.13 does by itself. 2.11 tries to trace pad_packed_sequence, and fails."""
    rules, name = torch._dynamo.trace_rules, "torch.nn.utils.rnn.pad_packed_sequence"
    if name not in rules.manual_torch_name_rule_map:
        rules.manual_torch_name_rule_map[name] = torch._dynamo.variables.SkipFunctionVariable
        rules.clear_lru_cache()


def defer_layers(applies_to: Callable[[Any], bool]) -> None:
    """Under the chosen backends, Dynamo breaks the graph at the layer's call. It has no hook."""
    wrap_module = VariableBuilder.wrap_module

    def wrap(builder: VariableBuilder, module: torch.nn.Module) -> Any:
        if any(map(applies_to, _backends(builder.tx.output.compiler_fn))):
            recurrent = isinstance(module, torch.nn.RNNBase) and not torch._dynamo.config.allow_rnn
            recurrent = recurrent and not hasattr(type(module), TRACEABLE)
            if recurrent or _zeroes_its_padding(builder, module):
                if builder.tx.output.root_tx.f_code is _ENCODER_FORWARD:
                    raise torch._dynamo.exc.SkipFrame("an encoder runs eagerly in inference")
                builder.install_guards(GuardBuilder.TYPE_MATCH)  # another model may hold None there
                kind = "a recurrent layer" if recurrent else "an encoder in inference"
                return _Deferred(module, source=builder.source, msg=f"{kind} runs eagerly")
        return wrap_module(builder, module)

    VariableBuilder.wrap_module = wrap  # type: ignore[method-assign, assignment]
