"""The benchmark: python -m tools.bench. docs/benchmarks.md has its method and its figures."""
