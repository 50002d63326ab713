"""Measuring: what `sase-fast profile`, `compare` and the benchmarks share."""
