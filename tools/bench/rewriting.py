"""The time and memory of `recfuse optimize`, and of loading what it wrote."""

import contextlib
import json
import re
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor

from recfuse_command import native_root
from tools.bench.settings import Settings
from tools.bench.timing import heading, row
from tools.models.workloads import ROWS, Request, names, packed_request, workload, write


class TwoGroups(nn.Module):
    def __init__(self, features: int, rows: int, width: int) -> None:
        super().__init__()
        self.keys = names(features)
        self.groups = [self.keys[0::2], self.keys[1::2]]
        self.tables = EmbeddingBagCollection(
            [EmbeddingBagConfig(rows, width, f"t_{key}", feature_names=[key]) for key in self.keys]
        )

    def forward(self, request: Request) -> list[Tensor]:
        ids = KeyedJaggedTensor(self.keys, request["values"], lengths=request["lengths"])
        groups: list[Tensor] = KeyedTensor.regroup([self.tables(ids)], self.groups)
        return groups


def seconds_and_peak_bytes(printed: Path, *command: object) -> tuple[float, int]:
    start, peak = time.monotonic(), 0
    with printed.open("w") as out, subprocess.Popen(list(map(str, command)), stdout=out) as process:
        # getrusage() would count the memory of this process too.
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            if found := re.search(r"VmHWM:\s*(\d+)", status):
                peak = int(found[1]) << 10
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.02)
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.monotonic() - start, peak


def load_seconds(path: Path) -> float:
    start = time.monotonic()
    torch.jit.load(path)
    return time.monotonic() - start


def measure(features: int, rows: int, width: int, folder: Path) -> None:
    chosen = workload(
        lambda: TwoGroups(features, rows, width), lambda batch: packed_request(features, batch)
    )
    write("model", chosen, folder)
    model, output = folder / "model.pt", folder / "fast.pt"
    command, inputs = native_root() / "bin" / "recfuse", ("--inputs", folder / "model.requests.pt")
    printed = folder / "report.json"
    seconds, peak = seconds_and_peak_bytes(
        printed, command, "optimize", model, "-o", output, *inputs, "--json"
    )
    nodes = json.loads(printed.read_text())["fast_path"]
    lookups = sum(count for kind, count in nodes.items() if "lookup" in kind or "embedding" in kind)
    times = (f"{each:.1f}" for each in (seconds, load_seconds(model), load_seconds(output)))
    sizes = (f"{each / 1e6:,.1f}" for each in (model.stat().st_size, output.stat().st_size, peak))
    row(features, lookups, *times, *sizes)


def rewriting(settings: Settings) -> None:
    heading(
        "Rewriting",
        "features",
        "lookup nodes",
        "optimize s",
        "load input s",
        "load output s",
        "input MB",
        "output MB",
        "peak MB",
    )
    for shape in (
        [(4, ROWS, 4)] if settings.quick else [(500, ROWS, 4), (5000, ROWS, 4), (8, 1 << 21, 64)]
    ):
        with tempfile.TemporaryDirectory() as folder:
            measure(*shape, Path(folder))
