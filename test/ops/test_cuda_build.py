"""What the compiled CUDA kernels look like, which needs no GPU."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

import recfuse

TOOLS = Path(sysconfig.get_path("purelib")) / "nvidia" / "cu13" / "bin"


@pytest.mark.skipif(not shutil.which("nvcc"), reason="without nvcc, no CUDA kernel is built")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_regroup_moves_128_bits_and_uses_no_local_memory(architecture):
    listing = subprocess.check_output(
        [TOOLS / "cuobjdump", "-sass", "-arch", architecture, recfuse.serving_library_path()],
        env={**os.environ, "PATH": f"{TOOLS}:{os.environ['PATH']}"},
        text=True,
    )
    (kernel,) = [
        each for each in listing.split("Function : ") if "RegroupKernel" in each.split()[0]
    ]
    assert re.search(r"LDG?\.E\.128", kernel)
    assert re.search(r"STG?\.E\.128", kernel)
    assert not re.search(r"\b(LDL|STL)\b", kernel)
