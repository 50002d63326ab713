"""Launching a kernel with arguments that are given by name."""

import copy
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import triton
from torch import Tensor

from .assembler import newer_ptxas
from .replay import INTERPRETED, StreamArg

Arguments = dict[str, Any]
_COMPILER_OPTIONS = ("num_warps", "num_stages", "maxnreg")


def current_stream(device: int) -> int:
    return 0 if INTERPRETED else triton.runtime.driver.active.get_current_stream(device)


def _is_set(hook: Any) -> bool:
    """A hook is a chain of functions, which may be empty, or one function, or None."""
    return bool(getattr(hook, "calls", hook is not None))


def has_launch_hooks() -> bool:
    """Whether a Triton profiler wants to hear of each launch, which a replay does not report."""
    runtime = triton.knobs.runtime
    return _is_set(runtime.launch_enter_hook) or _is_set(runtime.launch_exit_hook)


def _c_launcher(
    binary: Any, programs: int, stream: int, values: Sequence[Any]
) -> tuple[Callable[..., Any], Sequence[Any]]:
    """The C function that launches a binary, and its arguments. Its Python wrapper takes as long.

    Triton's releases order those arguments differently, so a copy of the wrapper is asked.
    """
    if INTERPRETED:
        return binary[(programs,)], values
    captured: list[Any] = []
    launch, wrapper = binary.run.launch, copy.copy(binary.run)
    wrapper.launch = lambda *arguments: captured.extend(arguments)
    grid, no_hooks = (programs, 1, 1), (None, None, None)
    wrapper(*grid, StreamArg(stream), binary.function, binary.packed_metadata, *no_hooks, *values)
    if not isinstance(captured[-1], tuple):
        return launch, captured
    own = len(captured) - 1  # after Triton 3.6 the kernel's arguments come as one tuple
    return lambda *flat: launch(*flat[:own], flat[own:]), (*captured[:own], *captured[own])


class CachedKernel:
    """Keeps a kernel's binaries, as Triton takes longer to find one than a short call runs.

    It tells them apart as Triton does, given that every pointer is aligned to 16 bytes, and that
    no integer is specialised. Constants are the arguments with capital names.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel, names = kernel, kernel.arg_names
        self._in_order = itemgetter(*names)
        self._constants = itemgetter(*filter(str.isupper, names), *_COMPILER_OPTIONS, "device")
        self._variables = itemgetter(*filter(str.islower, names))
        self._binaries: dict[Any, Any] = {}

    def __call__(self, programs: int, arguments: Arguments) -> None:
        types = [
            None if value is None else value.dtype if isinstance(value, Tensor) else value < 1 << 31
            for value in self._variables(arguments)
        ]
        key = self._constants(arguments), *types
        values, stream = self._in_order(arguments), current_stream(arguments["device"])
        if (binary := self._binaries.get(key)) is not None:
            binary[programs, 1, 1](*values, stream=stream)
        else:
            options = {name: arguments[name] for name in _COMPILER_OPTIONS}
            options["enable_fp_fusion"] = True  # which is off by default from Triton 3.10
            with newer_ptxas() as more:
                binary = self.kernel[(programs,)](*values, **options, **more)
            binary = self.kernel if INTERPRETED else self._binaries.setdefault(key, binary)
        if (recorder := arguments["recorder"]) is not None:
            recorder.launches.append(_c_launcher(binary, programs, stream, values))
