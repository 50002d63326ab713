"""What `sase-fast profile` and the benchmarks share: workloads, peers, timing and reports."""
