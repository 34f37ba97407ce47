"""The models of the benchmark, the demo and the tests."""
