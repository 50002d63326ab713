"""A Dynamo graph run on fake tensors, with the ATen operations under each node written down.

At this level Linear, matmul and einsum are the same few products and views.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from . import _torch
from ._torch import TorchDispatchMode, tree_leaves, tree_map_only
from .tidy import tidy

_DEVICES = ("cpu", "cuda")
_FIRST_OF_TWO = torch.ops.aten.native_dropout.default, torch.ops.aten.max.dim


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
    shape: tuple[Any, ...] = field(init=False)
    strides: tuple[Any, ...] = field(init=False)
    literal: float | None = field(init=False)

    def __post_init__(self) -> None:
        """Whatever a later step may change in the tensor is taken down now."""
        self.shape, self.literal = tuple(self.tensor.shape), _torch.literal(self.tensor)
        self.strides = self.tensor.stride() if self.tensor.layout == torch.strided else ()

    @property
    def inputs(self) -> list["Value"]:
        return [leaf for leaf in tree_leaves(self.args) if isinstance(leaf, Value)]

    @property
    def name(self) -> str:
        """Of the function or method that gave it, as the model calls it."""
        called = self.node is not None and self.node.op.startswith("call")
        return target_name(self.node) if self.node and called else ""

    def follows(self, ops: Collection[str], depth: int = 32) -> bool:
        level = {self}
        for _ in range(depth):
            level = {source for value in level for source in value.inputs}
            if any(value.op in ops for value in level):
                return True
        return False


def _modes() -> tuple[Any, ...]:
    casts = [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _DEVICES]
    return torch.is_grad_enabled(), *casts


class Tape(TorchDispatchMode):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__()
        tidy(module.graph)
        self.module, self.nodes = module, list(module.graph.nodes)
        self.parts: list[Tape] = []  # of the graphs under activation checkpointing
        self.numbers: dict[fx.Node, Any] = {}  # those that are symbolic, such as sqrt(n)
        self.writers: set[fx.Node] = set()
        self.values: list[Value] = []
        self.result: dict[fx.Node, Value] = {}
        self.modes: list[tuple[Any, ...]] = []  # grad mode and autocast, at each node
        self.opaque: list[int] = []  # nodes that could not be looked into
        self._writes: dict[int, list[int]] = defaultdict(list)
        self._current: dict[int, tuple[Value, int]] = {}
        self._step = 0

        examples = [t for node in self.nodes for t in tree_leaves(node.meta.get("example_value"))]
        fake = _torch.fake_mode_of(examples)
        if fake is None:
            return
        grad, *casts = _modes()
        torch.clear_autocast_cache()  # a cast kept from Dynamo's own run would not be on the tape
        try:
            with _torch.replaying(fake):
                self._run(fx.Interpreter(module, garbage_collect_values=False))
        finally:  # the graph may switch these and leave them so
            torch.set_grad_enabled(grad)
            for device, (enabled, dtype) in zip(_DEVICES, casts, strict=True):
                torch.set_autocast_enabled(device, enabled)
                torch.set_autocast_dtype(device, dtype)
            torch.clear_autocast_cache()

    @staticmethod
    def of(module: fx.GraphModule) -> Iterator["Tape"]:
        """The graph's own, and those of its parts."""
        tapes = [Tape(module)]
        for tape in tapes:
            tapes += tape.parts
            yield tape

    @property
    def sizes(self) -> dict[Any, fx.Node]:
        """The graph's inputs that give its symbolic sizes."""
        inputs = [node for node in self.numbers if node.op == "placeholder"]
        return {_torch.expression(self.numbers[node]): node for node in inputs}

    def writes(self, value: Value) -> list[int]:
        """The steps that write to its memory, through any alias."""
        return self._writes[_torch.storage_id(value.tensor)]

    def _run(self, interpreter: fx.Interpreter) -> None:
        for self._step, node in enumerate(self.nodes):  # noqa: B020
            self.modes.append(_modes())
            result = node.meta.get("example_value")
            if _torch.holds_a_graph(node.target):
                self.opaque.append(self._step)
                part = _torch.checkpointed_part(self.module, node)
                self.parts += [] if part is None else [Tape(part)]  # in this step's modes
            elif node.op.startswith("call") and not node.meta.get("unbacked_bindings"):
                try:
                    with self:
                        result = interpreter.run_node(node)
                except Exception:  # whatever it is, it is left as it is
                    self.opaque.append(self._step)
            interpreter.env[node] = result
            if isinstance(result, Tensor):
                value = self.result[node] = self._value(result)
                value.node = value.node or node
            elif isinstance(result, torch.SymInt | torch.SymFloat):
                self.numbers[node] = result
            elif isinstance(result, torch.return_types.max):  # it goes by its values
                self.result[node] = self._value(result[0])

    def _value(self, t: Tensor) -> Value:
        value, writes = self._current.get(id(t), (None, 0))
        if value is None or writes != len(self._writes[_torch.storage_id(t)]):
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
        schema = _torch.arguments_of(func)
        given = {a.name: a.default_value for a in schema}
        given |= dict(zip(given, args, strict=False)) | (kwargs or {})
        named = tree_map_only(Tensor, self._value, given)
        result = func(*args, **kwargs or {})
        for argument in schema:
            if argument.is_write:
                for t in tree_leaves(given[argument.name]):
                    if isinstance(t, Tensor):
                        self._writes[_torch.storage_id(t)].append(self._step)
                        self.writers.add(self.nodes[self._step])
        first = result[0] if func in _FIRST_OF_TWO else result
        if isinstance(first, Tensor) and func.namespace == "aten":
            self._record(Value(first, self._step, _torch.name_of(func), named))
        return result
