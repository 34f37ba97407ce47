"""This build against that of another checkout. One process cannot load both, so each has a worker."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Protocol

import torch

from recfuse_command import native_root
from tools.bench.settings import BATCHES, Settings
from tools.bench.timing import heading, micros, race, ratio, row
from tools.models.more_models import MORE_CASES
from tools.models.public_models import CASES, build
from tools.models.rankers import RANKERS
from tools.models.trained import train
from tools.models.workloads import WORKLOADS, write

ROOT = Path(__file__).parents[2]
PUBLIC, OWN = CASES | MORE_CASES, RANKERS | WORKLOADS
# Only trained weights give as many zeros as a real model has.
TRAINED = ["torchrec_mlp"]


class Worker(Protocol):
    def __call__(self, method: str, /, *arguments: object) -> Any:
        """Calls a method of released_worker.Server."""


@contextmanager
def worker(checkout: Path, native: Path) -> Iterator[Worker]:
    ours, theirs = Pipe()
    paths = {"PYTHONPATH": str(checkout / "tools" / "python"), "RECFUSE_BUILD_DIR": str(native)}
    command = [sys.executable, "-m", "tools.bench.released_worker", str(theirs.fileno())]

    def ask(method: str, /, *arguments: object) -> Any:
        try:
            ours.send((method, arguments))
            return ours.recv()
        except (EOFError, ConnectionError):
            sys.exit(f"The build in {native} failed.")

    # Closing our end stops the worker, which Popen then waits for.
    with (
        subprocess.Popen(command, cwd=ROOT, env=os.environ | paths, pass_fds=[theirs.fileno()]),
        ours,
    ):
        theirs.close()
        # An installed recfuse would be compared with itself.
        if not (library := ask("library")).is_relative_to(native):
            sys.exit(f"The worker for {native} loaded {library}.")
        yield ask


def compare(name: str, workers: dict[str, Worker], seconds: float) -> dict[int, float]:
    """This build's time over the other's, for each batch."""
    chosen = OWN.get(name) or (train(name) if name in TRAINED else build(name, PUBLIC)).workload
    ratios = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write(name, chosen, folder)
        for ask in workers.values():
            ask("rewrite", folder / f"{name}.pt", folder / f"{name}.requests.pt")
        for batch in BATCHES:
            torch.manual_seed(batch)
            torch.save(chosen.arguments(batch), folder / "request.pt")
            for ask in workers.values():
                ask("check", folder / "request.pt")
            times = race({way: partial(ask, "time") for way, ask in workers.items()}, seconds)
            ours, theirs = times["ours"], times["theirs"]
            row(name, batch, micros(theirs), micros(ours), ratio(ours, theirs))
            ratios[batch] = ours / theirs
    return ratios


def released(settings: Settings) -> None:
    assert settings.against is not None
    other = settings.against.resolve()
    with worker(ROOT, native_root().resolve()) as ours, worker(other, other / "build") as theirs:
        columns = ("model", "batch", "other build µs", "this build µs", "time, this / other")
        heading(f"Predictor, against the build in {other}", *columns)
        workers = {"ours": ours, "theirs": theirs}
        worst, name, batch = max(
            (value, name, batch)
            for name in settings.choose([*PUBLIC, *OWN, *TRAINED], ["din"])
            for batch, value in compare(name, workers, settings.seconds).items()
        )
    print(f"\nThe worst is {name} at batch {batch}, with {worst:.2f}x the time.")
