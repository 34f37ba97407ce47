"""The regroupings that the CPU and GPU benchmarks share. It needs no FBGEMM."""

import random
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor


@dataclass
class Layout:
    """Two inputs of equal features, shuffled into two groups."""

    features: int
    width: int
    duplicates: bool = False

    def __post_init__(self) -> None:
        half = self.features // 2
        self.order = random.Random(0).sample(range(self.features), self.features)
        if self.duplicates:
            self.order += self.order[: self.features // 10]
        self.keys = [[f"f{i}" for i in range(first, first + half)] for first in (0, half)]
        self.widths = [[self.width] * half] * 2
        self.groups = [[f"f{i}" for i in part] for part in (self.order[:half], self.order[half:])]
        self.group_widths = [len(group) * self.width for group in self.groups]

    def inputs(self, batch: int, device: str = "cpu") -> list[Tensor]:
        return [torch.randn(batch, sum(widths), device=device) for widths in self.widths]

    def plan(self) -> str:
        return str(torch.ops.recfuse.regroup_plan(self.keys, self.widths, self.groups))

    def permute_tables(self, device: str = "cpu") -> list[Tensor]:
        """The last four arguments of permute_pooled_embs."""
        offsets = [
            [0, *accumulate([self.width] * count)] for count in (self.features, len(self.order))
        ]
        inverse = [self.order.index(i) for i in range(self.features)]
        return [
            torch.tensor(each, device=device)
            for each in (offsets[0], self.order, offsets[1], inverse)
        ]
