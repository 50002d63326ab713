"""The Python side of replay.cpp."""

import ctypes
import shlex
import struct
import subprocess

import torch


def runner(command):
    def run(backward, sizes, buffers):
        request = [struct.pack(f"{2 + len(sizes)}q", backward, torch.get_num_threads(), *sizes)]
        spans = []
        for t in buffers:
            storage = t.untyped_storage() if t is not None and t.numel() else None
            address, size = (0, 0) if storage is None else (storage.data_ptr(), storage.nbytes())
            offset = t.data_ptr() - address if size else 0
            request += [struct.pack("2q", size, offset), ctypes.string_at(address, size)]
            spans.append((address, size))
        reply = subprocess.check_output(shlex.split(command), input=b"".join(request))
        assert len(reply) == sum(size for _, size in spans)
        start = 0
        for address, size in spans:
            ctypes.memmove(address, reply[start : start + size], size)
            start += size

    return run
