"""Ops that do more than their schemas say, numbers that wrap, and constants that torch mistreats."""

import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn

import recfuse
from support.answers import assert_same_outcome, reloaded, run
from support.registry import secrets, whole
from support.rewriting import rewrite, without_methods

X = torch.arange(12.0).view(3, 4)
RULES = "".join(map(Path.read_text, (Path(__file__).parents[2] / "passes/rules").glob("*.cpp")))
# Each goes wrong if the rewrite takes the schema at its word.
PROGRAMS = {
    "aliases": "x = self.own\n  {call}{first}.add_(1)\n  return self.own * 2",
    "writes": "x = self.own\n  {call}\n  return self.own * 2",
    "varies": "x = self.own\n  return {call}{first} + 0, {call}{first} + 0",
    "reshapes": "x = a[:2, :2] + 1\n  before = x.size()\n  {call}\n  return before, x.size(), x.numel()",
    "reads layout": "x, y = torch.cat([a[:2, 2:], a[1:, :2]], 1).split([2, 2], 1)\n"
    "  return {call}{first} + 0, y + 0",
}


def is_trusted(name):
    """A private op without a rule is taken to do anything, and many crash on careless arguments."""
    return name.startswith("aten::") and (not name.startswith("aten::_") or f'"{name}"' in RULES)


def assert_keeps_its_secret(secret, schema, call):
    result = str(schema.returns[0].type) if schema.returns else ""
    first = "[0]" if len(schema.returns) > 1 or result.startswith("List") else ""
    body = PROGRAMS[secret].format(call=call, first=first)
    holder = nn.Module().eval()
    holder.own = whole()
    model = without_methods(holder)
    model.define(
        f"def forward(self, a: Tensor):\n  {body.replace(' + 0', ' + 0' * (result != 'bool'))}\n"
    )
    fast = reloaded(recfuse.optimize(model, [(X,)], check=False))
    for seed in range(3):
        outcomes = []
        for module in (fast, model):
            torch.manual_seed(seed)
            with torch.jit.optimized_execution(False):
                outcomes.append(run(module, (X,)))
        assert_same_outcome(*outcomes, exact=False)


def test_each_op_of_the_registry_that_does_more_than_its_schema_says():
    found, failures = secrets(is_trusted), []
    for secret, schema, call in found:
        try:
            assert_keeps_its_secret(secret, schema, call)
        except AssertionError as error:
            failures.append(f"{call} {secret}: {error}")
    assert not failures
    assert set(Counter(secret for secret, _, _ in found)) == set(PROGRAMS)


def test_private_op_without_a_rule():
    assert '"aten::_saturate_weight_to_fp16"' not in RULES
    (found,) = secrets(re.compile("aten::_saturate_weight_to_fp16").fullmatch)
    assert_keeps_its_secret(*found)


def test_tensor_that_takes_the_memory_of_a_weight():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(4))

        def forward(self, x: Tensor):
            alias = torch.empty_like(x)
            alias.set_(self.count)
            alias.add_(1)
            return self.count * 2 + x, alias * 1

    assert rewrite(Counts(), [(X,)], static=False).raised == 0


def successor(self, x: Tensor, n: int):
    return x if n + 1 > n else -x


def above_two(self, x: Tensor, n: int):
    return x if n > 2 else x.t(), [x, -x][int(n * 4 // 2 == n * 2)]


def successor_of_data(self, x: Tensor, n: int):
    count = int(torch.tensor([n]).sum())
    return x if count + 1 > count else -x


@pytest.mark.parametrize("stock_ops", [False, True])
@pytest.mark.parametrize("program", [successor, above_two, successor_of_data])
def test_integers_wrap(program, stock_ops):
    extremes = [(X, 2**63 - 1), (X, -(2**63)), (X, 2**62)]
    result = rewrite(program, [(X, 3), (X, 4)], extremes, stock_ops=stock_ops, static=False)
    assert result.raised == 0


@pytest.mark.parametrize("stock_ops", [False, True])
def test_zeros_keep_their_signs(stock_ops):
    class Divides(nn.Module):
        def __init__(self):
            super().__init__()
            self.minus, self.plus, self.under, self.over = (
                -0.0,
                0.0,
                complex(-1, -0.0),
                complex(-1, 0),
            )

        def forward(self, x: Tensor):
            angles = [
                torch.full([len(x)], each, dtype=torch.cfloat).angle()
                for each in [self.under, self.over]
            ]
            return [x / self.minus, x / self.plus, x / -self.plus], angles

    result = rewrite(Divides(), [(X + 1,)], stock_ops=stock_ops, static=False)
    assert [each.sign().mean().item() for each in result.module(X + 1)[0]] == [-1, 1, -1]


def test_index_outside_a_tuple():
    def steps(self, x: Tensor, count: Tensor):
        pair, index = (x + 1, x + 2), x.dim()
        for _ in range(int(count)):
            x = x + pair[index]
        return x

    result = rewrite(steps, [(X, torch.tensor(0))], [(X, torch.tensor(1)), (X[0], torch.tensor(1))])
    assert result.raised == 1


def test_float_of_a_trace_promotes_nothing_after_saving():
    class Masked(torch.nn.Module):
        def forward(self, x):
            return x - 1e9 * (x > 0)

    request = (torch.randn(3, 4),)
    result = rewrite(
        torch.jit.trace(Masked().eval(), request), [request], [(torch.randn(2, 3, 4),)]
    )
    assert result.module(*request).dtype == torch.float32
    assert result.module.recfuse_general_forward(*request).dtype == torch.float32
