"""The tensors that the cases name. Each width of a case has its own."""

from dataclasses import dataclass
from functools import cache

import torch

ROWS = 20


@dataclass(frozen=True)
class Sizes:
    batch: int
    # None for a matrix.
    steps: int | None
    width: int
    depth: int

    @property
    def lengths(self):
        """The first history is full, and the second has one step or none."""
        most = self.steps or 0
        return (most - torch.arange(self.batch) * (most - 1 if most > 1 else 1)) % (most + 1)

    @property
    def items(self):
        return int(self.lengths.sum())

    def padded(self, draw, padding, width=None):
        if self.steps is None:
            return draw((self.batch, width or self.width))
        is_padding = torch.arange(self.steps) >= self.lengths[:, None]
        values = draw((self.batch, self.steps, width or self.width))
        return values.masked_fill(is_padding[:, :, None], padding)


def floats(s):
    # Far enough out to reach each branch of the activations.
    return s.padded(lambda shape: torch.randn(shape) * 2, 0)


def integers(s):
    return s.padded(lambda shape: torch.randint(-4, 9, shape), 0)


def mask(s):
    return s.padded(lambda shape: torch.rand(shape) < 0.6, False)


def ids(s):
    drawn = s.padded(lambda shape: torch.randint(ROWS, shape), 0, 3)
    return drawn if s.steps is None else drawn[:, :, 0].contiguous()


INPUTS = {
    "x": floats,
    "y": floats,
    "p": lambda s: s.padded(lambda shape: torch.rand(shape) * 3 + 0.2, 1),
    "i": integers,
    "j": integers,
    "i32": lambda s: integers(s).int(),
    "a": mask,
    "b": mask,
    "deep": lambda s: s.padded(torch.randn, 0, s.depth),
    "fields": lambda s: torch.randn(s.batch, 5, s.width),
    "item": lambda s: torch.randn(s.batch, s.width),
    "user": lambda s: torch.randn(1, s.width),
    "id": lambda s: torch.randint(ROWS, (s.batch,)),
    "ids": ids,
    "lengths": lambda s: s.lengths,
    "values": lambda s: torch.randint(ROWS, (s.items,)),
    "values32": lambda s: torch.randint(ROWS, (s.items,)).int(),
    "shares": lambda s: torch.randn(s.items),
    "jagged": lambda s: torch.randn(s.items, s.width),
}


def quantized(width, dtype):
    scales, zeros = torch.rand(ROWS) * 0.1 + 0.1, torch.rand(ROWS) * 4 + 6
    rows = torch.quantize_per_channel(torch.randn(ROWS, width), scales, zeros, 0, dtype)
    return torch.ops.quantized.embedding_bag_prepack(rows)


WEIGHTS = {
    "one": lambda s: torch.tensor([0.3]),
    "u": lambda s: torch.randn(s.width),
    "v": lambda s: torch.rand(s.width) + 0.5,
    "square": lambda s: torch.randn(s.width, s.width) * s.width**-0.5,
    "kernel": lambda s: torch.randn(s.width, s.width, 1) * s.width**-0.5,
    "layer": lambda s: torch.randn(s.width, s.depth) * s.depth**-0.5,
    "stacked": lambda s: torch.randn(5, s.width, 120) * s.width**-0.5,
    "gates": lambda s: torch.randn(4 * s.width, s.width) * s.width**-0.5,
    "shifts": lambda s: torch.randn(4 * s.width),
    "items": lambda s: torch.randn(300, s.width),
    "table": lambda s: torch.randn(ROWS, s.width),
    "halves": lambda s: torch.randn(ROWS, s.width).half(),
    "brains": lambda s: torch.randn(ROWS, s.width).bfloat16(),
    "bytes": lambda s: quantized(s.width, torch.quint8),
    # Two columns share a byte.
    "nibbles": lambda s: quantized(s.width + 1, torch.quint4x2),
    "packed": lambda s: torch.ops.quantized.linear_prepack_fp16(
        torch.randn(s.width, s.depth), torch.randn(s.width)
    ),
    # Any two bytes below 60 are a finite half.
    "fbgemms": lambda s: torch.randint(60, (ROWS, s.width + 4), dtype=torch.uint8),
    "slots": lambda s: torch.randperm(ROWS) - 4,
    "edges": lambda s: torch.randint(-8, 16, (s.width,)).sort()[0] * 0.5,
    "windows": lambda s: torch.tensor([1, 4, 0, 9]),
}


@cache
def operand(name, sizes):
    """The same in each process, whichever cases ran before."""
    kind = [*INPUTS, *WEIGHTS].index(name)
    torch.default_generator.manual_seed(hash((kind, sizes.batch, sizes.steps or 0, sizes.width)))
    return (INPUTS | WEIGHTS)[name](sizes)
