"""What the compiled CUDA kernels look like, which needs no GPU."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

import recfuse

TOOLS = Path(sysconfig.get_path("purelib")) / "nvidia" / "cu13" / "bin"
pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="without nvcc, no kernel is built")


def dump(*options):
    return subprocess.check_output(
        [TOOLS / "cuobjdump", *options, recfuse.serving_library_path()],
        env={**os.environ, "PATH": f"{TOOLS}:{os.environ['PATH']}"},
        text=True,
    )


def test_architectures_are_those_of_torch():
    ours = set(re.findall(r"sm_\d+", dump("-lelf")))
    assert ours == set(re.findall(r"sm_\d+", torch._C._cuda_getArchFlags()))
    assert "sm_75" in ours


def test_no_architecture_spills():
    assert set(re.findall(r"(?:STACK|LOCAL):(\d+)", dump("-res-usage"))) == {"0"}


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_kernels_move_128_bits_and_use_no_local_memory(architecture):
    kernels = dump("-sass", "-arch", architecture).split("Function : ")[1:]
    assert not [each.split()[0] for each in kernels if re.search(r"\b(LDL|STL)\b", each)]
    movers = [each for each in kernels if re.search("regroupColumns|lookUp", each.split()[0])]
    assert len(movers) == 12
    for kernel in movers:
        # One load for each row in flight.
        assert len(re.findall(r"LDG\.E\.128", kernel)) >= 4
        assert "STG.E.128" in kernel


def test_cmake_refuses_an_nvcc_of_another_major_version(tmp_path):
    torch_folder, libraries = Path(torch.__file__).parent, tmp_path / "torch" / "lib"
    libraries.mkdir(parents=True)
    (tmp_path / "torch" / "include").symlink_to(torch_folder / "include")
    (libraries / "libtorch_cpu.so").touch()
    (libraries / "libc10_cuda.so").write_bytes(b"\0libcudart.so.99\0")
    source = Path(__file__).parents[2]
    result = subprocess.run(
        ["cmake", "-S", source, "-B", tmp_path / "out", f"-DLibTorch_ROOT={libraries.parent}"],
        env={**os.environ, "CUDAARCHS": "80"},
        capture_output=True,
        text=True,
    )
    assert result.returncode != 0
    assert "torch was built with CUDA 99" in result.stderr
