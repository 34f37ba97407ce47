"""The module that generated programs live in, and the requests that they take."""

import copy
import random
import textwrap
from typing import Dict, List, Optional  # noqa: F401, UP035 - the programs' annotations

import torch
from torch import nn
from torch.autograd.profiler import record_function  # noqa: F401 - for the programs

from support.box import Box
from support.rewriting import without_methods

ROWS = 10
PARAMETERS = "r: Dict[str, Tensor], n: int, keys: List[List[str]], given: Box"


class Moody(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("lessons", torch.zeros(1))

    def forward(self, x):
        if self.training:
            self.lessons.add_(1)
        return nn.functional.dropout(x.float(), 0.5, self.training) + self.lessons


MOODY = torch.jit.script(Moody())


@torch.jit.script
def summed(x):
    return x.sum(0)


@torch.jit.script
def negated(x):
    return x.neg_()


class Host(nn.Module):
    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.table4 = torch.randn(ROWS, 4, generator=generator)
        self.table3 = torch.randn(ROWS, 3, generator=generator).half()
        self.order = torch.tensor([2, 0, 2, 1], dtype=torch.int32)
        self.items = torch.randn(5, 4, generator=generator)
        self.some_items = self.items[1:3]
        self.scale = 2.0
        self.resting = copy.deepcopy(MOODY).eval()
        self.learning = copy.deepcopy(MOODY)
        self.total = torch.zeros(4)
        self.head = self.total[:2]
        self.kept = torch.zeros(1)
        self.calls = 0
        self.history = [1]
        self.counter = torch.classes.fbgemm.AtomicCounter()
        # Three quantized tables, of int8, int4 and float16 rows. Bytes below 64 make no infinity.
        self.rows = torch.randint(64, (3 * 128,), generator=generator, dtype=torch.uint8)
        self.places = torch.full((3,), 3, dtype=torch.int32)
        self.starts = torch.tensor([128, 0, 256])
        self.row_types = torch.tensor([2, 3, 1], dtype=torch.uint8)
        self.columns = torch.tensor([0, 4, 8, 12], dtype=torch.int32)
        self.row_counts = torch.full((3,), ROWS)
        self.kept_rows = torch.arange(2 * ROWS) % 7 - 1
        self.kept_starts = torch.tensor([0, ROWS, ROWS, 2 * ROWS])
        self.warning = torch.zeros(1, dtype=torch.int64)


def source_of(body):
    return f"def forward(self, {PARAMETERS}) -> List[Tensor]:\n{textwrap.indent(body, '  ')}"


def compile_program(body, updates=()):
    module = without_methods(Host().eval())
    module.learning.train()
    module.define(source_of(body))
    if call_put in updates:
        module.define("def put(self):\n  self.table4[0].add_(1)\n  self.items.data.neg_()\n")
    return module


def call_put(module):
    module.put()


def write_unseen(module):
    module.items.data.add_(1)
    if hasattr(module, "recfuse_refresh"):
        module.recfuse_refresh()


def draw_updates(rng: random.Random, count, stock_ops):
    """What the host does to the module before each request."""
    in_place = [
        lambda module: None,
        lambda module: module.items.mul_(-1.5),
        lambda module: module.some_items.add_(1),
        lambda module: module.table4[2].fill_(3),
        lambda module: module.rows.bitwise_xor_(1),
        call_put,
        write_unseen,
    ]
    # A StaticModule has attributes of its own, and serves the first three requests.
    others = [
        lambda module: setattr(module, "items", module.items + 1),
        lambda module: setattr(module, "table3", module.table3.flip(0)),
        lambda module: module.order.copy_(module.order.roll(1)),
        lambda module: module.kept_rows.copy_(module.kept_rows.roll(1)),
    ]
    if not stock_ops:
        others += [
            lambda module: setattr(module, "scale", module.scale + 1),
            lambda module: setattr(module, "items", module.items.double()),
            lambda module: module.resting.train(),
        ]
    return [rng.choice(in_place if i < 3 else in_place + others) for i in range(count)]


def make_request(batch, floats=torch.float32, ints=torch.int32):
    request = {
        name: (torch.randn(rows, width) * 4).to(floats)
        for name, rows, width in (("a", batch, 6), ("b", batch, 4), ("u", 1, 3))
    }
    for name, bags in (("0", batch), ("1", batch), ("packed", 3 * batch)):
        lengths = torch.randint(0, 4, (bags,), dtype=ints)
        request[f"l{name}"] = lengths
        request[f"v{name}"] = torch.randint(0, ROWS - 1, (int(lengths.sum()),), dtype=ints)
    request["w0"] = torch.rand(len(request["v0"]))
    request["id"] = torch.randint(0, ROWS - 1, (batch,))
    request["data"] = torch.arange(12)
    request["ranges"] = torch.randint(0, 5, (batch, 2, 2), dtype=ints)
    return request, 2, [["p", "q"], ["s"]], Box(request["a"] - 1)


def other_arguments(n):
    request, _, _, box = make_request(2)
    box.doubled()
    box.keys = ["q"]
    return request, n, [["q", "p"], ["s"]], box


def swapped_keys():
    """Unlike the samples in its text alone."""
    request, n, _, box = make_request(3)
    return request, n, [["q", "p"], ["s"]], box


def edited(batch, **changes):
    request, *others = make_request(batch)
    for name, change in changes.items():
        value = change(request)
        if value is None:
            del request[name]
        else:
            request[name] = value
    return request, *others


def odd_requests(rng: random.Random, body):
    """A few requests unlike the samples."""
    makers = [
        lambda: make_request(0),
        lambda: make_request(3, torch.half, torch.int64),
        lambda: other_arguments(rng.choice([0, 1, 5])),
        swapped_keys,
        lambda: edited(3, b=lambda r: r["b"].half()),
        lambda: edited(3, a=lambda r: r["a"].long(), b=lambda r: r["b"].bfloat16()),
        lambda: edited(
            3,
            a=lambda r: r["a"].t().contiguous().t(),
            l0=lambda r: r["l0"].repeat_interleave(2)[::2],
        ),
        lambda: edited(3, b=lambda r: r["a"][:, 1:5]),
        lambda: edited(3, extra=lambda r: r["a"] + 1),
        lambda: edited(3, **{rng.choice(["a", "b", "l0", "v1", "u"]): lambda r: None}),
        lambda: edited(3, v0=lambda r: r["v0"] + 5, vpacked=lambda r: r["vpacked"] + 5),
        lambda: edited(3, l0=lambda r: r["l0"] + 0.5, l1=lambda r: r["l1"].short()),
        lambda: edited(3, v1=lambda r: r["v1"].repeat(2), vpacked=lambda r: r["vpacked"].repeat(2)),
        lambda: edited(3, u=lambda r: r["u"].repeat(3, 1)),
    ]
    # These ops of FBGEMM's read out of bounds on a bad shape.
    if not any(op in body for op in ("pooled_embs", "regroup_keyed_tensor", "permute_2D")):
        makers += [
            lambda: edited(3, a=lambda r: r["a"].repeat(1, 2)),
            lambda: edited(3, a=lambda r: r["a"][:, :4], b=lambda r: r["a"]),
            lambda: edited(3, b=lambda r: r["b"][:2], lpacked=lambda r: r["lpacked"][1:]),
            lambda: edited(3, a=lambda r: r["a"].unsqueeze(2), b=lambda r: r["b"].unsqueeze(2)),
            lambda: edited(3, l0=lambda r: r["l0"].view(1, 3), a=lambda r: r["a"][0]),
        ]
    return [make() for make in rng.sample(makers, 7)]
