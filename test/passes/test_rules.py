"""The table of rules: what it says of our own ops, and of ops that it does not know."""

import pytest
import torch
from torch import Tensor

from support.rewriting import rewrite

LIBRARY = torch.library.Library("rules_test", "DEF")
LIBRARY.define("bump(Tensor x) -> Tensor")
LIBRARY.impl("bump", lambda x: x.add_(1).sum(), "CPU")


def writes_in_secret(self, x: Tensor):
    before = x.abs()
    first, second = torch.ops.rules_test.bump(x), torch.ops.rules_test.bump(x)
    return before + x.abs() + first + second


def test_op_without_a_rule_may_do_anything():
    result = rewrite(writes_in_secret, [(torch.randn(3),)], static=False)
    assert (result.ops["aten::abs"], result.ops["rules_test::bump"]) == (2, 2)


def after_regroup(self, x: Tensor):
    (y,) = torch.ops.recfuse.regroup("v1 5 0 1 4 1 1 0 -1 1 2 0 2 2 0 0 1", [x])
    return y if y.dtype == torch.half and y.size(1) == 3 and y.size(0) == x.size(0) else -y


def after_offsets(self, x: Tensor):
    (y,) = torch.ops.recfuse.offsets("v1 1 0 0 3 4", [x])
    return y if y.dtype == torch.int64 and y.size(1) == x.size(1) + 1 else -y


@pytest.mark.parametrize("model", [after_regroup, after_offsets])
def test_shapes_and_dtypes_are_known_through_our_ops(model):
    samples = [(torch.ones(rows, 4),) for rows in (2, 3)]
    result = rewrite(model, samples, [(torch.ones(2, 5),), (torch.ones(4),)])
    assert not result.ops["aten::neg"]
