"""Races contenders against each other in one interleaved run, and prints tables."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import recfuse

# Makes that many calls, and returns the microseconds of each.
Contender = Callable[[int], list[float]]

WARM_UP_CALLS = 4
MIN_ROUNDS = 3
TURN_MICROSECONDS = 4000


def race(contenders: Mapping[str, Contender], seconds: float) -> dict[str, float]:
    """The median time of each. They take short turns, so that noise hits them alike."""
    calls = {
        name: min(200, max(2, int(TURN_MICROSECONDS / run(WARM_UP_CALLS)[-1])))
        for name, run in contenders.items()
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    end = time.monotonic() + seconds
    rounds = 0
    while rounds < MIN_ROUNDS or time.monotonic() < end:
        rounds += 1
        for name, run in contenders.items():
            times[name] += run(calls[name])[1:]  # the first refills the caches
    return {name: statistics.median(each) for name, each in times.items()}


def served(predictor: recfuse.Predictor, *arguments: Any) -> Contender:
    return lambda calls: predictor.time(*arguments, calls=calls)


def stock(module: torch.nn.Module) -> recfuse.Predictor:
    """Frozen, in the interpreter."""
    return recfuse.Predictor(torch.jit.script(module.eval()), engine="interpreter", rewrite=False)


def from_python(call: Callable[[], object]) -> Contender:
    def run(calls: int) -> list[float]:
        times = []
        for _ in range(calls):
            start = time.perf_counter()
            call()
            times.append((time.perf_counter() - start) * 1e6)
        return times

    return run


def fastest(times: Mapping[str, float], names: Sequence[str]) -> tuple[str, float]:
    name = min((name for name in names if name in times), key=times.__getitem__)
    return name if math.isfinite(times[name]) else "none", times[name]


def micros(value: float) -> str:
    if math.isinf(value):
        return "fails"
    return f"{value:,.1f}" if value < 100 else f"{value:,.0f}"


def ratio(slow: float, fast: float) -> str:
    return f"{slow / fast:.2f}x" if math.isfinite(slow + fast) else "-"


def heading(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
