"""Histories that are cut off or filled up after some layers, and results that are only measured."""

import pytest
import torch
from torch import nn
from torch.nn.functional import pad

from support.answers import assert_equal
from support.rewriting import jagged, rewrite
from support.sequences import Served
from support.steps import in_steps

SIZE = 10


class Capsules(nn.Module):
    def __init__(self, resize):
        super().__init__()
        self.items, self.resize = nn.Embedding(10, 8), resize
        self.first, self.second = nn.Linear(8, 24), nn.Linear(24, 5)

    def forward(self, lengths, ids):
        ends = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
        past = torch.ops.fbgemm.jagged_to_padded_dense(
            self.items(ids), [ends], [int(lengths.max().item())], 0.0
        )
        return self.second(self.resize(self.first(past).relu())).tanh()


def cut_and_filled(x):
    rest = torch.zeros_like(x)[:, :1].tile([1, 10, 1])[:, x.size(1) :]
    return torch.cat([x[:, :10], rest], 1)


def padded(x):
    return pad(x, [0, 0, 0, 10 - x.size(1)], value=2.0)


def padded_in_front(x):
    return pad(x, [0, 0, 10 - x.size(1), 0])


def padded_after_a_sum(x):
    return pad(x - x.mean(1, keepdim=True), [0, 0, 0, 10 - x.size(1)])


def up_to(longest, batch=6):
    lengths = jagged(batch, longest=longest)[0]
    lengths[1] = longest
    return lengths, torch.randint(10, (int(lengths.sum()),))


@pytest.mark.parametrize(
    ("resize", "skips"),
    [(cut_and_filled, True), (padded, True), (padded_in_front, False), (padded_after_a_sum, False)],
)
@pytest.mark.parametrize("longest", [7, SIZE - 1, SIZE + 4])
def test_padding_is_skipped_on_both_sides_of_a_resize(resize, skips, longest):
    served = Served(Capsules(resize), [up_to(longest)], "script")
    if longest < SIZE:
        assert ("f32[t0, 1 x 24] = multiply" in served.programs) == skips
    for each in (1, 2, SIZE - 1, SIZE, SIZE + 1, 40):
        served.check(*up_to(each, 33))


def test_a_bad_id_that_is_cut_off_still_raises():
    lengths, ids = up_to(30)
    ids[lengths[0] + 29] = 10
    assert rewrite(Capsules(padded), [up_to(14)], [(lengths, ids)], exact=False).raised == 1


class Measured(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.first, self.second, self.draw = nn.Linear(8, 24), nn.Linear(24, 5), draw

    def forward(self, x):
        hidden = self.first(x).relu()
        return (self.second(hidden) + self.draw(hidden)).tanh() * hidden.size(0) + 1


def by_unpacked_sizes(x):
    batch, steps, _ = x.size()
    return torch.randn([batch, steps, 5], dtype=x.dtype, device=x.device)


def by_listed_sizes(x):
    return torch.randn([x.size()[0], x.shape[1], 1])


def by_a_size_from_the_end(x):
    return torch.randn([x.size(-2), 1])


def by_its_elements(x):
    return torch.normal(x)[:, :, :5]


@pytest.mark.parametrize(
    ("draw", "stands_in"),
    [
        (by_unpacked_sizes, True),
        (by_listed_sizes, True),
        (by_a_size_from_the_end, False),
        (by_its_elements, False),
    ],
)
def test_a_result_that_is_only_measured_is_not_written(draw, stands_in):
    served = Served(Measured(draw), [(torch.randn(3, 7, 8),)], "script")
    assert ("aten::zeros_like" in served.programs) == stands_in
    for sizes in [(1, 7), (40, 2), (2, 1)]:
        x = torch.randn(*sizes, 8)
        torch.manual_seed(0)
        expected = served.model(x)
        torch.manual_seed(0)
        assert_equal(in_steps(served.module, x), expected, rtol=1e-4, atol=1e-4)
