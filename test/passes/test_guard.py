"""What goes into the guard, and what must stay out of it."""

import pytest
import torch
from torch import Tensor

from support.rewriting import rewrite

CPU = torch.device("cpu")
IDS = torch.tensor([3, 1, 2])
either_guard = pytest.mark.parametrize("stock_ops", [False, True], ids=["our guard", "stock guard"])


def moves(self, x: Tensor, device: torch.device):
    moved = x.to(device)
    return moved + 1 if moved.device == device and device.type == "cpu" else moved - 1


@either_guard
def test_device_argument_is_settled(stock_ops):
    unlike = [(IDS, torch.device("cpu", 0))]
    result = rewrite(moves, [(IDS, CPU)], unlike, stock_ops=stock_ops)
    assert result.ops == {"aten::add": 1}
    assert result.module(IDS, torch.device("meta")).is_meta


def test_samples_on_another_device_are_not_overruled():
    result = rewrite(moves, [(IDS, torch.device("cpu", 0))], [(IDS, CPU)])
    assert result.ops["aten::to"] == 1


def tiles(self, user: Tensor, items: Tensor, rows: Tensor):
    tiled = user.tile(int(rows.item()))
    assert tiled.dim() == 1
    assert tiled.numel() == items.numel()
    return tiled + items.sum()


def rows_change(self, user: Tensor, items: Tensor, rows: Tensor):
    items[:1].add_(1)
    tiled = user.tile(int(rows.item()))
    assert tiled.numel() == items.numel()
    return tiled


def tiled_request(rows):
    return IDS, IDS.repeat(rows), torch.tensor(rows)


@either_guard
def test_sizes_are_known_through_a_tile(stock_ops):
    counts = [torch.tensor(each) for each in (3, 0, -2, 2.5, [2], [2, 2], True)]
    unlike = [(IDS, IDS.repeat(2), count) for count in counts]
    unlike += [(IDS[:0], IDS[:0], torch.tensor(-2)), (IDS[None], IDS, torch.tensor(1))]
    result = rewrite(tiles, [tiled_request(2), tiled_request(5)], unlike, stock_ops=stock_ops)
    assert not result.ops["prim::If"]
    assert [
        line
        for line in result.report["guard"]
        if "int(rows) * user.numel()" in line or "user.numel() * int(rows)" in line
    ]


def test_count_that_may_have_been_written_is_not_guarded():
    items = torch.tensor([2, 0, 0, 0, 0, 0])
    result = rewrite(rows_change, [tiled_request(2)], [(IDS, items, items[0])])
    assert result.raised == 1


def plain_cat(self, x: Tensor, y: Tensor):
    return torch.cat([torch.cat([x, y], -1).abs(), y], -1)[:, 1:]


def float_cumsum(self, x: Tensor, y: Tensor):
    return torch.cat([x.new_ones(1), x.cumsum(0)])


def lone_embedding(self, x: Tensor, y: Tensor):
    return torch.embedding(torch.ones(4, 2), x)


@pytest.mark.parametrize(
    ("model", "sample"),
    [(plain_cat, torch.ones(2, 3)), (float_cumsum, IDS), (lone_embedding, IDS)],
)
def test_declined_match_leaves_no_assumption(model, sample):
    samples = [(sample, sample)]
    result = rewrite(model, samples)
    assert not [kind for kind in result.ops if kind.startswith("recfuse::")]
    assert result.report["guard"] == rewrite(model, samples, passes=["specialize"]).report["guard"]
