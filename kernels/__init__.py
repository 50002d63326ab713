"""The Triton kernels and their launchers. Nothing in this package is public."""
