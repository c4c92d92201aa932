"""The benchmarks, which run from a checkout. See docs/benchmarks.md."""
