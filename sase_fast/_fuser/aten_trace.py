"""A Dynamo graph run on fake tensors, with the ATen operations under each node written down.

At this level Linear, matmul and einsum are the same few products and views.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from . import torch_private
from .normalize import normalize
from .torch_private import TorchDispatchMode, tree_leaves, tree_map_only

_DEVICES = ("cpu", "cuda")
_FIRST_OF_TWO = torch.ops.aten.native_dropout.default, torch.ops.aten.max.dim
_AUTOGRAD_METHODS = {
    "detach_",
    "requires_grad_",
    "retain_grad",
    "register_hook",
    "grad",
    "backward",
}


def target_name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


@dataclass(eq=False)
class Value:
    """A tensor at one time: writing to it in place makes another."""

    tensor: Tensor
    step: int  # the position of the node under which it arose
    op: str = ""  # the ATen name, less a trailing underscore; empty if unknown
    args: dict[str, Any] = field(default_factory=dict)  # by ATen's names, with Values for tensors
    node: fx.Node | None = None  # the first that gives it
    users: list["Value"] = field(default_factory=list)
    requires_grad: bool = False  # at any time
    shape: tuple[Any, ...] = field(init=False)
    strides: tuple[Any, ...] = field(init=False)
    literal: float | None = field(init=False)

    def __post_init__(self) -> None:
        """Whatever a later step may change in the tensor is taken down now."""
        self.shape, self.literal = tuple(self.tensor.shape), torch_private.literal(self.tensor)
        self.strides = self.tensor.stride() if self.tensor.layout == torch.strided else ()

    @property
    def inputs(self) -> list["Value"]:
        return [leaf for leaf in tree_leaves(self.args) if isinstance(leaf, Value)]

    @property
    def name(self) -> str:
        """Of the function or method that gave it, as the model calls it."""
        called = self.node is not None and self.node.op.startswith("call")
        return target_name(self.node) if self.node and called else ""

    def depends_on(self, ops: Collection[str], depth: int = 32) -> bool:
        level = {self}
        for _ in range(depth):
            level = {source for value in level for source in value.inputs}
            if any(value.op in ops for value in level):
                return True
        return False


def _passes_tensors_out(node: fx.Node) -> bool:
    """To the caller, or to a graph of its own, as checkpointing and autograd.Function do."""
    inner = (
        torch_private.is_higher_order_op(node.target) and target_name(node) not in _AUTOGRAD_METHODS
    )
    return inner or node.op == "output"


def _modes() -> tuple[Any, ...]:
    casts = [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _DEVICES]
    return torch.is_grad_enabled(), *casts


@contextmanager
def restoring_modes() -> Iterator[None]:
    """A graph may switch grad mode and autocast, and leave them so."""
    grad, *casts = _modes()
    torch.clear_autocast_cache()  # a cast kept from Dynamo's own run would not be on the trace
    try:
        yield
    finally:
        torch.set_grad_enabled(grad)
        for device, (enabled, dtype) in zip(_DEVICES, casts, strict=True):
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.clear_autocast_cache()


class AtenTrace(TorchDispatchMode):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__()
        normalize(module.graph)
        self.module, self.nodes = module, list(module.graph.nodes)
        self.step_of = {node: step for step, node in enumerate(self.nodes)}
        self.subgraphs: list[AtenTrace] = []  # of the graphs under activation checkpointing
        self.numbers: dict[fx.Node, Any] = {}  # those that are symbolic, such as sqrt(n)
        self.writers: set[fx.Node] = set()
        self.values: list[Value] = []
        self.result: dict[fx.Node, Value] = {}
        self.modes: list[tuple[Any, ...]] = []  # grad mode and autocast, at each node
        self.opaque: list[int] = []  # nodes that could not be looked into
        # Nodes that hand a tensor to other code, or act on its place in the autograd graph.
        self.observers: dict[fx.Node, list[Tensor]] = {}
        self.saved: dict[int, set[int]] = defaultdict(set)  # the storages that each step saves
        self._differentiable: set[fx.Node] = set()
        self._writes: dict[int, list[int]] = defaultdict(list)
        self._current: dict[int, tuple[Value, int]] = {}
        self._step = 0

        examples = [t for node in self.nodes for t in tree_leaves(node.meta.get("example_value"))]
        fake = torch_private.fake_mode_of(examples)
        if fake is None:
            return
        with restoring_modes(), torch_private.replaying(fake):
            self._run(fx.Interpreter(module, garbage_collect_values=False))
        changed = {id(t) for node in self.autograd_mutators for t in self.observers[node]}
        for value in self.values:
            value.requires_grad = value.tensor.requires_grad or id(value.tensor) in changed

    def with_subgraphs(self) -> Iterator["AtenTrace"]:
        yield self
        for subgraph in self.subgraphs:
            yield from subgraph.with_subgraphs()

    @property
    def sizes(self) -> dict[Any, fx.Node]:
        """The graph's inputs that give its symbolic sizes."""
        inputs = [node for node in self.numbers if node.op == "placeholder"]
        return {torch_private.expression(self.numbers[node]): node for node in inputs}

    def writes(self, value: Value) -> list[int]:
        """The steps that write to its memory, through any alias."""
        return self._writes[torch_private.storage_id(value.tensor)]

    @property
    def autograd_mutators(self) -> list[fx.Node]:
        """The observers that hook a tensor, detach it or ask for its gradient."""
        return [node for node in self.observers if not _passes_tensors_out(node)]

    def observers_of(self, value: Value) -> list[fx.Node]:
        """The observers that get its memory."""
        own = torch_private.storage_id(value.tensor)
        return [
            node for node, ts in self.observers.items() if own in map(torch_private.storage_id, ts)
        ]

    def is_observed(self, value: Value, or_an_alias: bool = True) -> bool:
        """Whether an observer can tell its place in the autograd graph."""
        key = torch_private.storage_id if or_an_alias else id
        return any(
            key(t) == key(value.tensor) and (t.requires_grad or not _passes_tensors_out(node))
            for node, tensors in self.observers.items()
            for t in tensors
        )

    def is_differentiable(self, node: fx.Node) -> bool:
        """Whether a gradient may pass back through this call."""
        return node in self._differentiable

    def is_input(self, value: Value) -> bool:
        """Or a view of one."""
        inputs = [v.tensor for node, v in self.result.items() if not node.op.startswith("call")]
        return torch_private.storage_id(value.tensor) in map(torch_private.storage_id, inputs)

    def _call(self, interpreter: fx.Interpreter, node: fx.Node, given: list[Tensor]) -> Any:
        before = [torch_private.autograd_state(t) for t in given]
        with torch_private.recording_saved_tensors(node, self.saved[self._step]), self:
            result = interpreter.run_node(node)
        if node not in self.writers and before != [torch_private.autograd_state(t) for t in given]:
            self.observers[node] = given
        return result

    def _example_result(self, interpreter: fx.Interpreter, node: fx.Node) -> Any:
        """For a node that is not run. One that returns its argument gives an alias of it."""
        example = node.meta.get("example_value")
        for source in node.all_input_nodes:
            if isinstance(example, Tensor) and source.meta.get("example_value") is example:
                return interpreter.env[source].view_as(interpreter.env[source])
        return example

    def _run(self, interpreter: fx.Interpreter) -> None:
        for self._step, node in enumerate(self.nodes):  # noqa: B020
            self.modes.append(_modes())
            arguments = tree_leaves([interpreter.env[source] for source in node.all_input_nodes])
            given = [t for t in arguments if isinstance(t, Tensor)]
            if _passes_tensors_out(node) or target_name(node) in _AUTOGRAD_METHODS:
                self.observers[node] = given
            if torch_private.is_higher_order_op(node.target):
                self.opaque.append(self._step)
                subgraph = torch_private.checkpointed_subgraph(self.module, node)
                if subgraph is not None:  # it is traced now, in this step's modes
                    self.subgraphs.append(AtenTrace(subgraph))
                result = self._example_result(interpreter, node)
            elif node.op.startswith("call") and not node.meta.get("unbacked_bindings"):
                try:
                    result = self._call(interpreter, node, given)
                except Exception:  # whatever it is, it is left as it is
                    self.opaque.append(self._step)
                    self.observers[node], result = given, self._example_result(interpreter, node)
            else:
                result = node.meta.get("example_value")
            interpreter.env[node] = result
            made = [t for t in tree_leaves(result) if isinstance(t, Tensor)]
            if node.op != "output" and (node in self.writers or any(t.requires_grad for t in made)):
                self._differentiable.add(node)
            if isinstance(result, Tensor):
                value = self.result[node] = self._value(result)
                value.node = value.node or node
            elif isinstance(result, torch.SymInt | torch.SymFloat):
                self.numbers[node] = result
            elif isinstance(result, torch.return_types.max):  # it goes by its values
                self.result[node] = self._value(result[0])

    def _value(self, t: Tensor) -> Value:
        value, writes = self._current.get(id(t), (None, 0))
        if value is None or writes != len(self._writes[torch_private.storage_id(t)]):
            earlier = {"earlier": value}  # only so that a near miss can be traced through it
            value = self._record(Value(t, self._step, "", earlier, value.node if value else None))
        return value

    def _record(self, value: Value) -> Value:
        self.values.append(value)  # which also keeps the tensor, and so its id
        self._current[id(value.tensor)] = value, len(self.writes(value))
        for source in value.inputs:
            source.users.append(value)
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim":  # queries, such as the device
            return func(*args, **kwargs or {})
        schema = torch_private.arguments_of(func)
        given = {a.name: a.default_value for a in schema}
        given |= dict(zip(given, args, strict=False)) | (kwargs or {})
        named = tree_map_only(Tensor, self._value, given)
        result = func(*args, **kwargs or {})
        for argument in schema:
            if argument.is_write:
                for t in tree_leaves(given[argument.name]):
                    if isinstance(t, Tensor):
                        self._writes[torch_private.storage_id(t)].append(self._step)
                        self.writers.add(self.nodes[self._step])
        first = result[0] if func in _FIRST_OF_TWO else result
        if isinstance(first, Tensor) and func.namespace == "aten":
            self._record(Value(first, self._step, torch_private.name_of(func), named))
        return result
