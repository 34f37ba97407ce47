"""A scripted class with a cached field and lists to change, as in KeyedJaggedTensor."""

from typing import Optional

import torch
from torch import Tensor


@torch.jit.script
class Box:
    def __init__(self, values: Tensor):
        self.values = values
        self.cached = torch.jit.annotate(Optional[Tensor], None)
        self.keys = ["p", "q"]
        self.widths: list[int] = [1]
        self.log = torch.jit.annotate(list[int], [])

    def doubled(self) -> Tensor:
        cached = self.cached
        if cached is None:
            cached = self.values * 2
            self.cached = cached
        return cached
