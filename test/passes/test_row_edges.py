"""Sizes of 0 and 1, and negative ones, for which torch has rules of its own."""

import pytest
import torch
from torch import Tensor, nn

import recfuse
from support.answers import assert_same_outcome, run
from support.rewriting import without_methods
from support.steps import fallbacks_counted, in_steps


def floats(*sizes):
    return torch.randn(sizes)


def ids(*sizes):
    return torch.randint(9, sizes)


def compiled(parameters, body):
    host = nn.Module()
    host.w, host.picks = floats(8, 8), torch.tensor([7, 0, 3])
    module = without_methods(host.eval())
    module.define(f"def forward(self, {parameters}):\n  return {body}\n")
    return module


# The parameters, the result, a sample, other requests, and whether those stay in the steps.
CASES = {
    "cat of empty histories": (
        "x",
        "(torch.cat([x, x], 1).float().unsqueeze(2) * self.w[0]).matmul(self.w).sum(1)",
        (ids(2, 12),),
        [(ids(2, 0),), (ids(2, 1),)],
        True,
    ),
    "every other position": (
        "x",
        "x[:, 1::2].matmul(self.w).relu().sum(1)",
        (floats(2, 12, 8),),
        [(floats(3, length, 8),) for length in range(8)],
        True,
    ),
    "attention broadcasts nothing empty": (
        "u, x",
        "torch.ops.aten.scaled_dot_product_attention(u.matmul(self.w), x, x), x.matmul(self.w)",
        (floats(1, 1, 8), floats(4, 12, 8)),
        [(floats(1, 1, 8), floats(4, 0, 8)), (floats(1, 1, 8), floats(0, 12, 8))],
        False,
    ),
    "empty sum times NaN": (
        "x, y",
        'torch.einsum("bl,bl->b", [x, y.mean(1, True)])',
        (floats(4, 8), floats(4, 8)),
        [(floats(4, 0), floats(4, 0))],
        False,
    ),
    "negative factors of a count": (
        "x, n: int, m: int",
        "x.matmul(self.w).repeat(1, n * m).tanh()",
        (floats(4, 8), 2, 2),
        [(floats(4, 8), *factors) for factors in ((-1, -1), (0, -1), (2, -1))],
        False,
    ),
    "bad index into nothing": (
        "x",
        "x[:, self.picks].matmul(self.w)",
        (floats(4, 9, 8),),
        [(floats(0, 3, 8),), (floats(2, 3, 8),)],
        False,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_edge_answers_as_torch_does(name):
    parameters, body, sample, others, stays = CASES[name]
    model = compiled(parameters, body)
    assert recfuse.explain(model, [sample])["programs"]
    fast = recfuse.optimize(model, [sample])
    with fallbacks_counted() as reasons:
        for request in (sample, *others):
            assert_same_outcome(run(fast, request), run(model, request), exact=False)
    assert not (stays and reasons)


@pytest.mark.parametrize("factor", ["(x.mT + 1)", "(x.mT - x.mT)"])
def test_result_has_torchs_strides_where_a_size_of_1_changes_them(factor):
    outer = f'torch.einsum("blk,bjk->blkj", [{factor}, {factor}.repeat_interleave(2, 0)])'
    model = compiled("x", f"torch.embedding(self.w, x[0, 0].long() * 0), {outer}")
    fast = recfuse.optimize(model, [(floats(1, 9, 4),)], exact=True)

    def strides(result: Tensor):
        return [
            stride for stride, size in zip(result.stride(), result.shape, strict=True) if size > 1
        ]

    for x in (floats(1, 9, 4), floats(1, 1, 4), floats(1, 5, 4)):
        assert strides(fast(x)[1]) == strides(model(x)[1])


@pytest.mark.parametrize("width", [4, 64])
def test_a_layer_norm_that_overflows_gives_nan(width):
    model = compiled("x", f"torch.layer_norm(x * 2, [{width}]) + 1")
    fast = recfuse.optimize(model, [(floats(3, width),)])
    x = floats(2, width) * torch.tensor([[1e25], [1]])
    answer = in_steps(fast, x)
    assert answer[0].isnan().all()
    torch.testing.assert_close(answer, model(x), equal_nan=True)
