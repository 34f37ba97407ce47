"""Autocast and training mode: in the model, around the rewrite, and around a request."""

import pytest
import torch
from torch import Tensor, nn

import recfuse
from support.answers import assert_equal, reloaded
from support.rewriting import rewrite

X = torch.arange(32.0).view(4, 8) / 7


def autocast():
    return torch.autocast("cpu", dtype=torch.bfloat16)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.project = nn.Parameter(torch.randn(20, 32)), nn.Linear(32, 8)

    def forward(self, x: Tensor):
        return x.unsqueeze(1) * self.project(self.items), self.project(self.items).relu()


class Mixed(Plain):
    def forward(self, x: Tensor):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            low = self.project(self.items)
            with torch.autocast("cpu", enabled=False):
                kept = self.project(self.items)
        return x.to(low.dtype).unsqueeze(1) * low, low + 1, kept + 1, self.project(self.items) + 1


def nested():
    return nn.Sequential(Mixed())


@pytest.mark.parametrize("stock_ops", [False, True])
@pytest.mark.parametrize("make", [Mixed, nested])
def test_autocast_block(make, stock_ops):
    result = rewrite(make(), [(X,)], [(X[0],)], stock_ops=stock_ops, static=not stock_ops)
    assert [each.dtype for each in result.module(X)[1:3]] == [torch.bfloat16, torch.float32]
    assert bool(result.declined("autocast block")) == stock_ops


@pytest.mark.parametrize("make", [Mixed, nested])
def test_checking_leaves_the_block_working_in_both(make):
    model = torch.jit.script(make().eval())
    fast = recfuse.optimize(model, [(X,)])
    assert model(X)[1].dtype == fast(X)[1].dtype == torch.bfloat16


def test_verify_sees_a_lost_block():
    class Low(Plain):
        def forward(self, x: Tensor):
            with torch.autocast("cpu", dtype=torch.bfloat16):
                return x.unsqueeze(1) * self.project(self.items), self.project(self.items).relu()

    low, plain = torch.jit.script(Low().eval()), torch.jit.script(Plain().eval())
    plain.load_state_dict(low.state_dict())
    assert "dtypes" in recfuse.verify(low, plain, [(X,)])["differences"][-1]


@pytest.mark.parametrize("stock_ops", [False, True])
def test_autocast_around_the_rewrite_or_a_request(stock_ops):
    model = torch.jit.script(Plain().eval())
    with autocast():
        fast = reloaded(recfuse.optimize(model, [(X,)], stock_ops=stock_ops))
    original = reloaded(model)
    with torch.no_grad():
        assert_equal(fast(X), original(X))
        with autocast():
            assert original(X)[1].dtype == torch.bfloat16
            assert_equal(fast(X), original(X))
        assert_equal(fast(X), model(X))


class Explores(nn.Module):
    def __init__(self):
        super().__init__()
        self.explore, self.regularize = nn.Dropout(0.5), nn.Dropout(0.5)

    def forward(self, x: Tensor):
        return self.explore(x), self.regularize(x)


def seeded(model):
    torch.manual_seed(1)
    return model(X)


def test_submodule_that_was_left_training():
    model = torch.jit.script(Explores().eval())
    resting = reloaded(model)
    model.explore.train()
    fast = reloaded(recfuse.optimize(model, [(X,)]))
    for served in (fast, recfuse.Predictor(model), recfuse.Predictor(model, rewrite=False)):
        assert_equal(seeded(served), seeded(model))
    assert not recfuse.verify(model, resting, [(X,)])["ok"]
    assert (model.explore.training, fast.explore.training) == (True, True)
    assert_equal(seeded(fast.train()), seeded(model.train()))


def test_root_in_training_mode_is_rewritten_for_eval_and_stays_as_it_is():
    model = torch.jit.script(Explores())
    assert_equal(seeded(recfuse.optimize(model, [(X,)])), (X, X))
    assert_equal(seeded(recfuse.Predictor(model, rewrite=False)), (X, X))
    assert all(each.training for each in model.modules())
