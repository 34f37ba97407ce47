"""torch.compile with recfuse, against its default backend with freezing on."""

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from tools.bench.lineup import Lineup, print_failures
from tools.bench.settings import BATCHES, Settings
from tools.bench.timing import heading, micros, ratio, row
from tools.bench.torchscript import in_python
from tools.models.more_models import MORE_CASES
from tools.models.public_models import CASES, build

BACKENDS = ("recfuse", "inductor")


def compiled(model: nn.Module, backend: str) -> Callable[..., Any]:
    """Each backend has a function of its own, or Dynamo would try the other's guards first."""
    calls = {"recfuse": lambda request: model(request), "inductor": lambda request: model(request)}
    return torch.compile(calls[backend], backend=backend)


def seconds_to_compile(call: Callable[[], object], backend: str) -> float:
    start = time.perf_counter()
    with torch._inductor.config.patch(freezing=backend == "inductor"):
        call()
    return time.perf_counter() - start


@torch.no_grad()
def measure(name: str, settings: Settings) -> Lineup:
    """Each batch is compiled for its own sizes, which is the best case for Inductor."""
    case = build(name, CASES | MORE_CASES)
    lineup = Lineup(name, case.model, {})
    for batch in BATCHES[1:2] if settings.quick else BATCHES:
        torch.compiler.reset()
        request = case.request(batch)
        calls = {
            each: compiled(case.model, each) for each in BACKENDS[: 1 if settings.quick else 2]
        }
        first = {
            each: seconds_to_compile(partial(call, request), each) for each, call in calls.items()
        }
        lineup.ways = {each: in_python(call) for each, call in calls.items()}
        times = dict.fromkeys(BACKENDS, float("inf")) | lineup.race(
            batch, (request,), settings.seconds
        )
        ours, theirs = (times[each] for each in BACKENDS)
        starts = (f"{first[each]:.1f}" if each in first else "not run" for each in BACKENDS)
        row(name, batch, micros(ours), micros(theirs), ratio(theirs, ours), *starts)
    return lineup


def through_compile(settings: Settings) -> None:
    names = settings.choose(CASES | MORE_CASES if settings.models else CASES, ["rechub_dssm"])
    if not names:
        return
    firsts = (f"first answer of {each}, s" for each in BACKENDS)
    heading("torch.compile", "model", "batch", "recfuse µs", "Inductor µs", "speed-up", *firsts)
    with (
        tempfile.TemporaryDirectory() as cache,
        patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache),
    ):
        print_failures([measure(name, settings) for name in names])
