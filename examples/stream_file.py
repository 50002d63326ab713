"""Pools a [tokens, d] feature file from disk, in memory that does not grow with the file.

python examples/stream_file.py features.npy --out pooled.npy
"""

import argparse
import sys
import time

import numpy as np
import torch

from sase_fast import StreamingPool, StructuredSelfAttention


def chunks(file, shape, dtype, size):
    """One buffer, refilled. The pages of a memory map would count against the process."""
    buffer = np.empty((size, shape[1]), dtype)
    for start in range(0, shape[0], size):
        chunk = buffer[: shape[0] - start]
        if file.readinto(chunk) != chunk.nbytes:
            raise ValueError(f"it ends before its {shape[0]} tokens do")
        yield torch.from_numpy(chunk.astype(np.float32, copy=False))


def main(args):
    with open(args.features, "rb") as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = header(file)
        if len(shape) != 2 or by_column or dtype.kind != "f":
            order = "Fortran" if by_column else "C"
            raise ValueError(
                f"it is {dtype} {shape} in {order} order, expected floats [n, d] in C order"
            )

        torch.manual_seed(0)  # a real model would load its trained weights here
        stream = StreamingPool(StructuredSelfAttention(shape[1], args.attention_dim, args.hops))
        start = time.perf_counter()
        with torch.no_grad():
            for chunk in chunks(file, shape, dtype, args.chunk):
                stream.update(chunk)
            m = stream.result()
    print(f"pooled {shape[0]:,} tokens to {list(m.shape)} in {time.perf_counter() - start:.1f} s")
    if args.out:
        np.save(args.out, m.numpy())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features")
    parser.add_argument("--out")
    parser.add_argument("--chunk", type=int, default=8192)
    parser.add_argument("--attention-dim", type=int, default=128)
    parser.add_argument("--hops", type=int, default=4)
    args = parser.parse_args()
    try:
        main(args)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot pool {args.features}: {error}")
