"""What the command line asks of each section."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

BATCHES = (1, 32, 512)


@dataclass(frozen=True)
class Settings:
    seconds: float
    quick: bool
    models: Sequence[str]
    # Another checkout, with its own build/.
    against: Path | None = None

    def choose(self, names: Iterable[str], when_quick: Sequence[str]) -> list[str]:
        """Which of a section's models to run."""
        if self.models:
            return [name for name in names if name in self.models]
        return list(when_quick if self.quick else names)
