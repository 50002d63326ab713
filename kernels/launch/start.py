"""Starting a kernel with arguments that are given by name."""

from operator import itemgetter
from typing import Any

import triton
from torch import Tensor

from .. import maths
from .tape import Runner

Arguments = dict[str, Any]
_COMPILER_OPTIONS = ("num_warps", "num_stages", "maxnreg")
_INTERPRETED = bool(maths.INTERPRETED)


def current_stream(device: int) -> int | None:
    return None if _INTERPRETED else triton.runtime.driver.active.get_current_stream(device)


def watched() -> bool:
    """Whether a Triton profiler wants to hear of each launch, which a runner does not tell it."""
    return bool(triton.knobs.runtime.launch_enter_hook.calls)


def _runner(binary: Any, programs: int) -> Runner:
    """As Inductor starts a binary: a third quicker than by indexing it."""
    if _INTERPRETED:
        return lambda _stream, values: binary[(programs,)](*values)
    run, function, metadata = binary.run, binary.function, binary.packed_metadata
    return lambda stream, values: run(
        programs, 1, 1, stream, function, metadata, None, None, None, *values
    )


class Starter:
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
        values = self._in_order(arguments)
        if (binary := self._binaries.get(key)) is not None:
            binary[programs, 1, 1](*values, stream=current_stream(arguments["device"]))
        else:
            options = {name: arguments[name] for name in _COMPILER_OPTIONS}
            # Fusing products with sums is off by default from Triton 3.10.
            binary = self.kernel[(programs,)](*values, **options, enable_fp_fusion=True)
            binary = self.kernel if _INTERPRETED else self._binaries.setdefault(key, binary)
        if (recorder := arguments["recorder"]) is not None:
            recorder.launches.append((_runner(binary, programs), values))
