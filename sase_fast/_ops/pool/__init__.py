"""Structured self-attention pooling, from the public module down to the kernels' launchers."""
