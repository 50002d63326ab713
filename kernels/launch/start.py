"""Starting a kernel with arguments that are given by name."""

from operator import itemgetter
from typing import Any

import triton
from torch import Tensor

from .. import maths

Arguments = dict[str, Any]
_COMPILER_OPTIONS = ("num_warps", "num_stages", "maxnreg")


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
        if (binary := self._binaries.get(key)) is not None:
            stream = triton.runtime.driver.active.get_current_stream(arguments["device"])
            binary[programs, 1, 1](*self._in_order(arguments), stream=stream)
            return
        named = {name: arguments[name] for name in (*self.kernel.arg_names, *_COMPILER_OPTIONS)}
        # Fusing products with sums is off by default from Triton 3.10.
        binary = self.kernel[(programs,)](**named, enable_fp_fusion=True)
        if not maths.INTERPRETED:
            self._binaries[key] = binary
