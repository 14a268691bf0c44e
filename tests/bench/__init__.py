"""The benchmark: gpuslice beside no limiter and a peer. `docs/benchmarks.md` gives the method."""
