"""The measurements behind `scripts/benchmark`. Their methods are in docs/benchmarks.md."""
