"""What the figures are measured on."""

import ctypes
import platform
from pathlib import Path

import fbgemm_gpu
import torch


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.split(": ")[1] for line in lines if "model name" in line), platform.machine())


def fbgemm_is_vectorized() -> bool:
    """Asks the wheel's library what it asks itself before it generates an x86 kernel."""
    library = ctypes.CDLL(str(Path(fbgemm_gpu.__file__).with_name("fbgemm.so")))

    def ask(function: str) -> bool:
        mangled = f"_ZN6fbgemm{len(function)}{function}Ev"
        return ctypes.CFUNCTYPE(ctypes.c_bool)((mangled, library))()

    library.cpuinfo_initialize()
    return ask("fbgemmHasAvx2Support") and not (
        ask("is_asmjit_disabled") or ask("is_autovec_forced")
    )


def description() -> str:
    """Exits rather than let FBGEMM race without the kernels that this processor allows it."""
    vectorized = fbgemm_is_vectorized()
    if not vectorized and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        raise SystemExit(
            "FBGEMM's vector kernels are off, so it would be an unfair peer. Import tools.bench "
            "before torch, and unset FBGEMM_NO_ASMJIT and FBGEMM_FORCE_AUTOVEC."
        )
    return (
        f"{processor()}, {torch.ops.recfuse.simd()} kernels, torch {torch.__version__}, "
        f"FBGEMM's x86 vector kernels {'on' if vectorized else 'off'}"
    )
