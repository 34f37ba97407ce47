"""The benchmark: python -m tools.bench. docs/benchmarks.md has its method and its figures."""

import os

# Both are read on import, so they are set before any module of the benchmark loads.
# Without the first, FBGEMM sees no AVX2 and runs its scalar kernels.
os.environ["TORCH_USE_RTLD_GLOBAL"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
