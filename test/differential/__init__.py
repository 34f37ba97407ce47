"""Random programs, rewritten and compared with their originals. See docs/testing.md."""
