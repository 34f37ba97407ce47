"""The small passes, each on a model that it rewrites and on a twin that it must leave alone."""

import pytest
import torch
from torch import Tensor, nn

from support.rewriting import rewrite

X = torch.randn(2, 4)
IDS = torch.tensor([1, 0])


class Twins(nn.Module):
    """`hazard` is a constant, so only one twin holds the line that rules the rewrite out."""

    hazard: torch.jit.Final[bool]

    def __init__(self, hazard):
        super().__init__()
        self.hazard = hazard
        self.table = torch.randn(3, 4)
        self.counter = torch.classes.fbgemm.AtomicCounter()


class Repeats(Twins):
    def forward(self, request: dict[str, Tensor], keys: list[list[str]]):
        x = request["x"]
        first = x.abs()
        if self.hazard:
            x.add_(1)
        return first + x.abs()


class StacksLookups(Twins):
    def forward(self, request: dict[str, Tensor], keys: list[list[str]]):
        ids = request["ids"]
        rows = [torch.embedding(self.table, ids), torch.embedding(self.table, ids + 1)]
        if self.hazard:
            return torch.stack(rows, 2)
        return torch.stack(rows, 1)


class RegroupsByKeys(Twins):
    def forward(self, request: dict[str, Tensor], keys: list[list[str]]):
        x = [request["x"]]
        plan, inputs, outputs, widths = torch.ops.fbgemm.kt_regroup_arguments(
            x[0], keys, [[1, 3]], [["b", "a"]]
        )
        if self.hazard:
            keys[0].reverse()
        return torch.ops.fbgemm.permute_multi_embedding(x, plan, inputs, outputs, widths)


class ReadsDict(Twins):
    def forward(self, request: dict[str, Tensor], keys: list[list[str]]):
        x, y = request["x"], request["y"]
        if self.hazard:
            request["x"] = y
        return torch.cat([x, y, x, y])


class CallsMethod(Twins):
    def forward(self, request: dict[str, Tensor], keys: list[list[str]]):
        if self.hazard:
            return self.scripted(request["x"])
        return request["x"] + self.counter.get()

    def scripted(self, x: Tensor):
        return x + 1


@pytest.mark.parametrize("hazard", [False, True], ids=["fires", "must not fire"])
@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("merge_duplicates", Repeats),
        ("expose_lookups", StacksLookups),
        ("cache_keyed_regroup", RegroupsByKeys),
        ("gather_dict_reads", ReadsDict),
        ("wrap_method_calls", CallsMethod),
    ],
)
def test_fires_on_the_safe_twin_only(name, model, hazard):
    samples = [({"x": X, "y": -X, "ids": IDS}, [["a", "b"]])]
    unlike = [
        ({"x": X.half(), "y": X[:1], "ids": IDS[:0]}, [["b", "a"]]),
        ({"x": X[:1], "ids": IDS + 5}, [["a", "b"]]),
    ]
    # With samples the keys are known, and fuse_regroup comes first.
    guide = name != "cache_keyed_regroup"
    assert rewrite(model(hazard), samples, unlike, guide=guide, static=False).fired(name) != hazard
