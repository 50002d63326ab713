"""An eager run, with each ATen operation written down. No tensor is kept, and nothing changes."""

import inspect
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from .._core.arguments import input_size
from . import torch_private

MATRIX_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"}


class Frame(NamedTuple):
    code: CodeType
    line: int


@dataclass(eq=False)
class Step:
    number: int
    op: str  # the ATen name, less a trailing underscore
    sources: list["Step | None"]  # for each tensor that it takes, the last to write its memory
    sizes: list[int]  # the numbers that each of those holds, not counting an expanded axis
    size: int  # of its first result
    dtype: torch.dtype | None  # likewise
    on_cpu: bool  # likewise
    work: int  # multiply-adds, if it is a product
    frames: list[Frame]  # outermost first, as are the modules
    modules: list[nn.Module]
    written_inputs: list[nn.Module]  # those of the modules whose argument it changes in place
    seconds: float  # its backward's too, if the trace is still on then


def _tensors(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in torch_private.tree_leaves(trees) if isinstance(leaf, Tensor)]


def _storages(*trees: Any) -> set[int]:
    return set(map(torch_private.storage_id, _tensors(*trees)))


def _is_dense(t: Tensor) -> bool:
    return t.layout == torch.strided and not t.is_nested


def _held(t: Tensor) -> int:
    size = t.numel()
    for length, stride in zip(t.shape, t.stride(), strict=True) if _is_dense(t) and size else ():
        size //= 1 if stride else length
    return size


def _work(op: str, given: list[Tensor], size: int) -> int:
    if op == "convolution":
        return size * given[1].numel() // max(len(given[1]), 1)
    return size * given[-2].shape[-1] if op in MATRIX_PRODUCTS else 0


def call_as_module(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
    """A trace takes this for the module's outermost call, however its forward was reached."""
    return forward(module, *args, **kwargs)


class EagerTrace(torch_private.TorchDispatchMode):
    """`wait` returns once the device is idle."""

    supports_higher_order_operators = True

    def __init__(self, wait: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.input_sizes: dict[int, int] = {}  # by each module's id, at its first call
        self._wait = wait
        self._writers: dict[int, Step] = {}  # by storage
        self._storages: list[StorageWeakRef] = []  # so that no later storage gets the same id
        self._by_autograd_node: dict[int, Step] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch_private.is_higher_order_op(func):
            return func(*args, **kwargs)
        given = _tensors(args, kwargs)
        plain = all(_is_dense(t) and type(t) in (Tensor, nn.Parameter) for t in given)
        if plain and torch_private.is_composite(func):  # these arrive whole in inference mode
            with self:
                return torch_private.run_composite(func, *args, **kwargs)
        self._wait()
        start = time.perf_counter()
        result = func(*args, **kwargs)
        self._wait()
        seconds = time.perf_counter() - start
        if (node := torch_private.running_autograd_node()) is not None:
            if node in self._by_autograd_node:
                self._by_autograd_node[node].seconds += seconds
        else:
            with suppress(RuntimeError):  # a kind of tensor that has no storage or no sizes
                self._record(func, given, _tensors(result), seconds)
        return result

    def _record(self, func: Any, given: list[Tensor], made: list[Tensor], seconds: float) -> None:
        op, size = torch_private.name_of(func), made[0].numel() if made else 0
        writes = any(argument.is_write for argument in torch_private.arguments_of(func))
        step = Step(
            number=len(self.steps),
            op=op,
            sources=[self._writers.get(torch_private.storage_id(t)) for t in given],
            sizes=[_held(t) for t in given],
            size=size,
            dtype=made[0].dtype if made else None,
            on_cpu=not made or made[0].is_cpu,
            work=_work(op, given, size),
            frames=[],
            modules=[],
            written_inputs=[],
            seconds=seconds,
        )
        self._add_callers(step, inspect.currentframe(), made if writes else [])
        self.steps.append(step)
        self._storages += [StorageWeakRef(t.untyped_storage()) for t in made]
        self._writers |= {torch_private.storage_id(t): step for t in made}
        # Autograd makes a node before the operation gets here.
        self._by_autograd_node.setdefault(torch_private.next_sequence_number() - 1, step)

    def _add_callers(self, step: Step, frame: FrameType | None, written: list[Tensor]) -> None:
        while frame is not None:
            call, is_outermost = torch_private.module_call_of(frame), False
            if frame.f_code is call_as_module.__code__:
                variables, is_outermost = frame.f_locals, True
                call = variables["module"], variables["args"], variables["kwargs"]
            elif frame.f_code.co_filename != __file__:
                step.frames.insert(0, Frame(frame.f_code, frame.f_lineno))
            if call is not None:
                module, *given = call
                step.modules.insert(0, module)
                if written and _storages(written) & _storages(given):
                    step.written_inputs.append(module)
                if id(module) not in self.input_sizes:
                    self.input_sizes[id(module)] = input_size(given)
            frame = None if is_outermost else frame.f_back
