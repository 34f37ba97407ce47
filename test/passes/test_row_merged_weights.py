"""Weights that take in a later layer or an item's factors, and rows that are multiplied once."""

import pytest
import torch
from torch import nn

from support.answers import assert_equal
from support.sequences import ITEMS, Served, history
from support.steps import in_steps


class TwoLayers(nn.Module):
    def __init__(self, between=lambda x, mask: x, widths=(24, 40, 16)):
        super().__init__()
        self.first, self.second = nn.Linear(*widths[:2]), nn.Linear(*widths[1:])
        self.between = between

    def forward(self, x, mask):
        return self.second(self.between(self.first(x), mask)).relu()


def rows(batch):
    return torch.randn(batch, 5, 24), torch.rand(batch, 5, 1) < 0.6


@pytest.mark.parametrize(
    ("between", "merges"),
    [
        (lambda x, mask: x, True),
        (lambda x, mask: x.unsqueeze(1), True),
        (lambda x, mask: x * mask, True),
        (lambda x, mask: x.masked_fill(mask, 0.0), True),
        (lambda x, mask: x.masked_fill(mask, 1.0), False),
        (lambda x, mask: x.relu(), False),
        (lambda x, mask: x / mask, False),
        (lambda x, mask: x * (1 / mask), False),
        (lambda x, mask: x * torch.arange(40), False),
        (lambda x, mask: x.reshape(-1, 40, 5).transpose(1, 2), False),
    ],
)
def test_only_views_and_masks_may_lie_between_merged_layers(between, merges):
    served = Served(TwoLayers(between), [rows(3), rows(4)])
    assert served.says("times those before them") == merges
    for batch in (2, 70):
        served.check(*rows(batch))


def test_a_narrow_layer_in_between_stays():
    assert " times " not in Served(TwoLayers(widths=(24, 4, 24)), [rows(3)]).programs


@pytest.mark.parametrize(
    "options", [{"skip": ["compute_once"]}, {"precision": "bfloat16", "tolerance": 1.0}]
)
def test_layers_stay_apart_if_asked_or_rounded(options):
    assert " times " not in Served(TwoLayers(), [rows(3)], **options).programs


@pytest.mark.parametrize("name", ["first.weight", "first.bias", "second.weight", "second.bias"])
@pytest.mark.parametrize("value", [0.3, torch.nan])
def test_merged_layers_follow_an_update(name, value):
    served, request = Served(TwoLayers(), [rows(3)]), rows(6)
    before = served.check(*request)
    served.set_row(name, 1, value)
    assert not served.check(*request).equal(before)


@pytest.mark.parametrize("width", [1, 16])
def test_an_infinite_input_still_gives_nan(width):
    served, (x, mask) = Served(TwoLayers(widths=(24, 40, width)), [rows(3)]), rows(4)
    x[1, 2, 3] = torch.inf
    assert " times " in served.programs and served.check(x, mask)[1, 2].isnan().all()


def test_an_exact_difference_of_large_inputs_stays_exact():
    model = TwoLayers()
    weights = model.first.weight.data
    weights[0], weights[:, 0], weights[:, 1] = 0, torch.eye(40)[0], -torch.eye(40)[0]
    x, mask = rows(4)
    x[:, :, :2] += 1e7
    Served(model, [rows(3)]).check(x, mask)


def test_positive_weights_keep_an_infinity():
    model, (x, mask) = TwoLayers(), rows(4)
    for layer in (model.first, model.second):
        layer.weight.data.abs_()
    x[1, 2, 3] = -torch.inf
    assert not Served(model, [rows(3)]).check(x, mask)[1, 2].any()


def test_three_layers_become_one():
    model = nn.Sequential(nn.Linear(24, 40), nn.Linear(40, 32, bias=False), nn.Linear(32, 16))
    served = Served(model, [rows(3)[:1]])
    assert served.programs.count("= multiply") == 1
    served.check(rows(9)[0])


class Din(nn.Module):
    def __init__(self, join, width, outputs):
        super().__init__()
        self.items, self.join = nn.Embedding(ITEMS, width), join
        self.hidden = nn.Linear(len(join(*torch.ones(2, 1))) * width, outputs)

    def forward(self, item, ids):
        clicks = self.items(ids)
        joined = torch.cat(self.join(self.items(item).unsqueeze(1).expand_as(clicks), clicks), 2)
        return self.hidden(joined).relu().masked_fill((ids == 0).unsqueeze(2), 0.0).mean(1)


def clicks(*lengths):
    return torch.randint(ITEMS, (len(lengths),)), history(
        len(lengths), max(lengths), lengths=lengths
    )[0]


@pytest.mark.parametrize(("width", "outputs"), [(8, 8), (13, 36), (48, 200)])
@pytest.mark.parametrize(
    ("join", "folds"),
    [
        (lambda q, k: [q, k, q - k, q * k], True),
        (lambda q, k: [k * q, k.tanh(), k], True),
        (lambda q, k: [q * k, q * k, k], True),
        (lambda q, k: [q, q * k], False),
        (lambda q, k: [k, k * k], False),
        (lambda q, k: [k, q * k.tanh()], False),
    ],
)
def test_factors_go_into_the_weights(join, folds, width, outputs):
    served = Served(Din(join, width, outputs), [clicks(3, 12, 7), clicks(9, 2)])
    assert ("with factors" in served.programs) == folds
    # Short histories write their columns out, and a long one takes several blocks.
    item, ids = clicks(0, 1, 2, 5, 6, 7, 8, 13, 26, 450, *[3] * 40)
    ids[9, 20:30] = 0
    served.check(item, ids)


@pytest.mark.parametrize(("outputs", "precision"), [(64, "float32"), (65, "int8")])
def test_with_a_precision_only_a_narrow_layer_takes_in_factors(outputs, precision):
    model = Din(lambda q, k: [k, q * k], 48, outputs)
    served = Served(model, [clicks(*range(120))], precision="int8", tolerance=1.0)
    assert ("with factors" in served.programs) == (precision == "float32")
    assert [layer["precision"] for layer in served.report["layers"]] == [precision]
    for request in (clicks(0, 1, 7, 200), clicks(48)):
        served.check(*request, tolerance=2e-5 if precision == "float32" else 0.05)


def test_a_huge_factor_of_zeros_does_not_overflow():
    model, (item, ids) = Din(lambda q, k: [k, q * k], 16, 40), clicks(20, 30)
    model.items.weight.data[:, 0], model.hidden.weight.data[:, 16] = 0, 4
    served = Served(model, [clicks(3, 12, 7), clicks(9, 2)])
    served.set_row("items.weight", (1, 0), torch.finfo().max)
    assert "with factors" in served.programs
    assert served.check(torch.ones_like(item), ids.where(ids != 1, 2)).isfinite().all()


def test_a_history_gets_the_same_bits_beside_any_others():
    served = Served(Din(lambda q, k: [k, q * k], 16, 40), [clicks(3, 12, 7), clicks(9, 2)])
    item, ids = clicks(*range(30))
    alone = [in_steps(served.module, item[[i, i]], ids[[i, i]])[0] for i in range(30)]
    assert_equal(in_steps(served.module, item, ids), torch.stack(alone))


class WithAddend(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(96, 70)

    def forward(self, user, items):
        return self.layer(torch.cat([user.unsqueeze(1).expand(-1, items.size(1), -1), items], 2))


def test_rows_are_equal_only_if_all_their_columns_and_addends_are():
    served = Served(WithAddend(), [(torch.randn(3, 16), torch.randn(3, 5, 80))])
    assert served.says("the repeated columns")
    items = torch.randn(80).repeat(90, 5, 1)
    items[::4, 2, -1], items[7, 1:3, 40] = 3, torch.nan
    served.check(torch.randn(90, 16), items)


class MaskedInterests(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(48, 20)

    def forward(self, user, interests, mask):
        users = user.unsqueeze(1).expand(-1, interests.size(1), -1)
        return self.layer(torch.cat([users, interests], 2) * mask.unsqueeze(2).float()).relu()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_repeated_columns_under_a_mask_are_multiplied_once(dtype):
    def request(batch):
        return (
            torch.randn(batch, 40),
            torch.randn(batch, 6, 8),
            torch.randint(3, (batch, 6)).to(dtype),
        )

    model = MaskedInterests()
    model.layer.weight.data[:, :4] = 0.5
    served = Served(model, [request(3)])
    assert ("[0:40]" in served.programs) == (dtype != torch.float32)
    user, interests, mask = request(30)
    mask[:3] = 0
    user[0, :4], user[1, 5], user[2, 6] = torch.finfo().max, torch.nan, torch.inf
    assert served.check(user, interests, mask)[:3].isnan().all(2).all(1).tolist() == [
        False,
        True,
        True,
    ]
