"""Predictor.update from Python. predictor_test.cpp has the same under load."""

import copy

import pytest
import torch
from torch import Tensor, nn

import recfuse
from support.answers import assert_equal

IDS = torch.arange(6).view(3, 2)


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.user = nn.EmbeddingBag(6, 4)
        self.items = nn.Parameter(torch.randn(6, 4))

    def forward(self, ids: Tensor):
        return self.user(ids) @ self.items.tanh().t()


@pytest.mark.parametrize("engine", ["auto", "interpreter"])
def test_whole_weights_and_some_rows(engine):
    predictor = recfuse.Predictor(torch.jit.script(Scorer().eval()), [(IDS,)], engine=engine)
    predictor(IDS)
    new = Scorer().requires_grad_(False)
    predictor.update(new.state_dict())
    assert_equal(predictor(IDS), new(IDS), exact=False)
    rows = torch.tensor([5, 1], dtype=torch.int32)
    new.items[rows], new.user.weight[:] = 0.5, 2
    values = {"items": new.items[rows].half(), "user.weight": new.user.weight}
    predictor.update(values, rows={"items": rows})
    assert_equal(predictor(IDS), new(IDS), exact=False)


def test_two_weights_can_trade_places():
    model = torch.jit.script(Scorer().eval())
    predictor, swapped = recfuse.Predictor(model), Scorer().requires_grad_(False)
    values = {"items": model.user.weight, "user.weight": model.items}
    swapped.load_state_dict(values)
    predictor.update(values)
    assert_equal(predictor(IDS), swapped(IDS), exact=False)


@pytest.mark.parametrize(
    ("name", "values", "rows", "message"),
    [
        ("user.wieght", torch.ones(6, 4), None, "no such tensor"),
        ("user", torch.ones(6, 4), None, "no such tensor"),
        ("user.weight", torch.ones(4), None, r"shape \[4\], not \[6, 4\]"),
        ("user.weight", torch.ones(6, 4).long(), None, "are Long, not Float"),
        ("user.weight", torch.ones(6, 4).to_sparse(), None, "not a dense tensor"),
        ("user.weight", torch.ones(2, 4), torch.tensor([0]), r"not \[1, 4\]"),
        ("user.weight", torch.ones(2, 4), torch.tensor([0, 6]), "row 6 is not among its 6"),
        ("user.weight", torch.ones(2, 4), torch.tensor([3, 3]), "row 3 is given twice"),
        ("user.weight", torch.ones(1, 4), torch.tensor([0.0]), "tensor of integers"),
        ("user.weight", [1.0], None, "pass a tensor"),
    ],
)
def test_bad_update_changes_nothing(name, values, rows, message):
    predictor = recfuse.Predictor(torch.jit.script(Scorer().eval()))
    before = predictor(IDS)
    with pytest.raises((RuntimeError, TypeError), match=message):
        predictor.update(
            {"items": torch.zeros(6, 4), name: values}, rows={} if rows is None else {name: rows}
        )
    assert_equal(predictor(IDS), before)


def test_step_of_a_fused_optimizer_is_followed():
    model, x = torch.jit.script(torch.nn.Linear(16, 32).eval()), torch.randn(8, 16)
    fast = recfuse.optimize(model, [(x,)])
    with torch.no_grad():
        fast(x)
    model(x).square().mean().backward()
    torch.optim.Adam(model.parameters(), lr=0.1, fused=True).step()
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x))


class Layers(nn.Module):
    """Its weights are packed, viewed, computed from, tied and read as they are."""

    def __init__(self):
        super().__init__()
        self.wide, self.norm = nn.Linear(64, 2048), nn.BatchNorm1d(2048)
        self.narrow, self.tied = nn.Linear(2048, 8), nn.Linear(8, 8)
        self.again = nn.Linear(8, 8)
        self.again.weight = self.tied.weight

    def forward(self, x: Tensor):
        x = self.again(self.tied(self.narrow(self.norm(self.wide(x)).relu())))
        return x @ self.tied.weight.tanh(), self.narrow.weight.t()[:8].cumsum(0) + x.sum()


def test_update_computes_and_packs_before_any_request():
    model, x = Layers().eval().requires_grad_(False), torch.randn(3, 64)
    shared = torch.jit.script(copy.deepcopy(model))
    predictor = recfuse.Predictor(shared, [(x,)])
    usual = predictor.allocations(x)
    for name, weight in model.state_dict().items():
        if weight.is_floating_point():
            predictor.update({name: weight.add_(torch.rand_like(weight) / 50)})
            assert predictor.allocations(x) == usual, name
            assert_equal(predictor(x), model(x), rtol=1e-4, atol=1e-4)
    # No view of a staged copy stays in use.
    for each in (model, shared):
        each.narrow.weight.mul_(0.5)
    assert_equal(predictor(x), model(x), rtol=1e-4, atol=1e-4)
    assert predictor.counters()["fallbacks"] == {}


def test_write_to_one_layer_packs_no_other():
    model, x = torch.jit.script(Layers().eval().requires_grad_(False)), torch.randn(3, 64)
    predictor = recfuse.Predictor(model, [(x,)])
    peaks = []
    for weight in (model.tied.weight, model.wide.weight):
        weight.mul_(0.5)
        peaks.append(predictor.allocations(x)[1])
        assert_equal(predictor(x), model(x), rtol=1e-4, atol=1e-4)
    assert peaks[0] < model.wide.weight.nbytes / 2 < peaks[1]
