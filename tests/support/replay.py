"""The Python side of replay.cpp: a stand-in for the extension's forward and backward."""

import ctypes
import shlex
import subprocess

import torch

from sase_fast._ops.pool.launchers import cpp


def _memory(value):
    """The address and size of all of a tensor's storage."""
    if not isinstance(value, torch.Tensor) or not value.numel():
        return 0, 0
    return value.untyped_storage().data_ptr(), value.untyped_storage().nbytes()


def _encoded(name, value):
    address, size = _memory(value)
    number, dtype, strides = value, 0, (0, 0, 0)
    if isinstance(value, torch.Tensor):
        number = value.data_ptr() - address if size else 0
        dtype = cpp.extension.DTYPES.get(str(value.dtype), 0)
        strides = value.stride() if value.dim() == 3 else strides
    line = " ".join(map(str, (name, int(number), size, dtype, *strides)))
    return f"{line}\n".encode() + ctypes.string_at(address, size)


def runner(command):
    def run(*arguments):
        *records, threads = arguments
        fields = {"threads": threads}
        for record in records:
            for name, value in record._asdict().items():
                if value is not None:
                    fields[f"{type(record).__name__}.{name}"] = value
        request = b"".join(_encoded(name, value) for name, value in fields.items())
        reply = subprocess.check_output(shlex.split(command), input=request)

        start = 0
        for address, size in map(_memory, fields.values()):
            ctypes.memmove(address, reply[start : start + size], size)
            start += size
        assert start == len(reply)

    return run
