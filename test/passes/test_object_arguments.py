"""A call from Python copies an object, so a scripted caller looks at what the model did to it."""

from typing import Optional

import pytest
import torch
from torch import Tensor, nn

import recfuse
from support.answers import assert_equal, reloaded
from support.box import Box
from support.rewriting import as_module, rewrite

X = torch.tensor([[1.0, -2.0], [0.5, 4.0]])


class Caller(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, one_object: bool, one_list: bool):
        first = Box(x)
        second = first if one_object else Box(-x)
        if one_list:
            second.keys = first.keys
        result = self.model(first, second)
        return result, [(box.values, box.cached, box.keys, box.widths) for box in [first, second]]


def caches(self, first: Box, second: Box):
    total = first.doubled()
    for key in first.keys:
        total = total + ord(key)
    first.values = total
    return second.doubled() + second.values


def changes_a_stored_list(self, first: Box, second: Box):
    widths = [3]
    first.widths = widths
    widths.append(4)
    return first.values * sum(second.widths)


def changes_the_keys(self, first: Box, second: Box):
    first.keys.reverse()
    return first.values * ord(second.keys[0])


def stores_in_a_branch(self, first: Box, second: Box):
    if bool(first.values.sum() > 0):
        first.keys = ["z"]
        second.doubled()
    return second.doubled() * len(second.keys)


def stores_in_a_loop(self, first: Box, second: Box):
    for i in range(first.values.size(0)):
        [first, second][i % 2].values = second.values + 1
    return first.values


@pytest.mark.parametrize("stock_ops", [False, True])
@pytest.mark.parametrize(
    "function",
    [caches, changes_a_stored_list, changes_the_keys, stores_in_a_branch, stores_in_a_loop],
)
def test_caller_sees_the_same_stores(function, stock_ops):
    model = as_module(function)
    module = recfuse.optimize(model, [(Box(X), Box(-X))], stock_ops=stock_ops)
    before, after = (reloaded(torch.jit.script(Caller(each))) for each in (model, module))
    for x in (X, -X):
        for sharing in [(False, False), (True, False), (False, True)]:
            assert_equal(after(x, *sharing), before(x, *sharing))


def test_fields_are_known_from_the_samples():
    filled = Box(X)
    filled.cached, filled.keys = X + 7, ["r"]
    result = rewrite(caches, [(Box(X), Box(-X))], [(filled, Box(X)), (Box(X), filled)])
    assert not result.ops["prim::Loop"] + result.ops["prim::If"]
    assert "first.cached is None" in result.report["guard"]


def test_optional_object_and_one_in_a_tuple():
    def model(self, pair: tuple[Box, Tensor], other: Optional[Box]):
        return pair[0].doubled() + (pair[1] if other is None else other.doubled())

    result = rewrite(model, [((Box(X), X), Box(-X))], [((Box(X), X), None)])
    assert not result.ops["prim::If"]


def test_store_before_an_error_is_kept():
    def stores_first(self, box: Box):
        return box.doubled().view(4)

    def stores_last(self, box: Box):
        box.values.view(4).add_(0)
        return box.doubled().view(4)

    model = as_module(stores_first)
    requests = [(Box(X),), (Box(X[0]),)]
    verdict = recfuse.verify(model, recfuse.optimize(model, requests[:1]), requests)
    assert (verdict["ok"], verdict["raised_in_both"]) == (True, 1)
    assert not recfuse.verify(model, as_module(stores_last), requests)["ok"]
