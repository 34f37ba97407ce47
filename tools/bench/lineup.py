"""The ways to run one model. Only those that give the original's answers are timed."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tools.bench.timing import WARM_UP_CALLS, Contender, race
from tools.models.workloads import Arguments

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Entry:
    """A way that has been given its request."""

    answer: Callable[[], object]
    contender: Contender


Way = Callable[[Arguments], Entry]
# Making a way can fail, so the lineup does it.
Makers = dict[str, Callable[[], Way]]


def brief(error: Exception) -> str:
    """On one line. TorchScript puts the cause after its traceback, and the others put it first."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    chosen = lines[-1:] if "Traceback of TorchScript" in str(error) else lines[:3]
    return (" ".join(chosen) or type(error).__name__)[:240]


def assert_close(answer: Any, expected: Any) -> None:
    torch.testing.assert_close(answer, expected, rtol=TOLERANCE, atol=TOLERANCE)


class Lineup:
    def __init__(
        self,
        name: str,
        original: Callable[..., object],
        makers: Makers,
        check: Callable[[Any, Any], None] = assert_close,
    ) -> None:
        self.check = check
        self.name, self.original, self.entrants = name, original, list(makers)
        self.ways: dict[str, Way] = {}
        self.failures: list[tuple[str, str]] = []
        for way, make in makers.items():
            try:
                self.ways[way] = make()
            except Exception as error:
                self.failures.append((way, f"cannot run it: {brief(error)}"))

    def contenders(self, batch: int, arguments: Arguments) -> dict[str, Contender]:
        with torch.no_grad():
            expected = self.original(*arguments)
        right = {}
        for name, way in self.ways.items():
            try:
                entry = way(arguments)
                # Engines optimize and plan memory after their first calls.
                answers = [entry.answer() for _ in range(WARM_UP_CALLS)]
            except Exception as error:
                self.failures.append((name, f"cannot run batch {batch}: {brief(error)}"))
                continue
            try:
                for answer in answers:
                    self.check(answer, expected)
            except (AssertionError, TypeError) as error:
                self.failures.append((name, f"is wrong at batch {batch}: {brief(error)}"))
            else:
                right[name] = entry.contender
        return right

    def race(self, batch: int, arguments: Arguments, seconds: float) -> dict[str, float]:
        """A way that fails takes for ever."""
        times = race(self.contenders(batch, arguments), seconds)
        return dict.fromkeys(self.entrants, math.inf) | times


def print_failures(lineups: Iterable[Lineup]) -> None:
    """Lists what was left out of a table, and why. Exits if recfuse is among it."""
    models: Mapping[tuple[str, str], list[str]] = defaultdict(list)
    for lineup in lineups:
        for failure in dict.fromkeys(lineup.failures):
            models[failure].append(lineup.name)
    if models:
        print()
    for (way, reason), names in models.items():
        print(f"- {', '.join(names)}: {way} {reason}")
    if any(way.startswith("recfuse") for way, _ in models):
        sys.exit("recfuse failed on a model.")
