"""How far one request raises the memory of a process, whoever allocates it."""

import ctypes
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import recfuse  # noqa: F401  Its ops are in the saved model.


def kilobytes(name: str) -> int:
    found = re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1])


def added_megabytes(model: torch.jit.ScriptModule, warm_up: object, request: object) -> str:
    """In a new process, since this one would reuse its workspaces and what it has freed."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.pt")
        torch.save((warm_up, request), f"{folder}/requests.pt")
        command = [sys.executable, "-m", "tools.bench.memory", folder]
        return subprocess.check_output(command, text=True).strip()


@torch.no_grad()
def main(folder: str) -> None:
    torch.set_num_threads(1)
    model = torch.jit.load(f"{folder}/model.pt")
    warm_up, request = torch.load(f"{folder}/requests.pt")
    for _ in range(3):
        model(warm_up)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = kilobytes("VmRSS")
    model(request)
    print(f"{(kilobytes('VmHWM') - before) / 1e3:.1f}")


if __name__ == "__main__":
    main(sys.argv[1])
