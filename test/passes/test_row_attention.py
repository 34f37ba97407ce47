"""Attention as one op, the positions that are skipped, and those that must not be."""

import pytest
import torch
from torch import nn

import recfuse
from support.answers import run
from support.sequences import ITEMS, WIDTH, Served, at_last, history

LONGEST = 64


class Block(nn.Module):
    def __init__(self, fill, causal):
        super().__init__()
        self.fill, self.causal = fill, causal
        self.parts, self.norm = nn.Linear(WIDTH, 3 * WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x, real):
        q, k, v = (
            self.parts(x).view(x.size(0), x.size(1), 3, 2, -1).permute(2, 0, 3, 1, 4).unbind(0)
        )
        visible = real[:, None, None, :].expand(-1, -1, x.size(1), -1)
        if self.causal:
            visible = visible.tril()
        weights = (q @ k.transpose(2, 3) * 0.25 + torch.where(visible, 0.0, self.fill)).softmax(-1)
        return self.norm(x + (weights @ v).transpose(1, 2).flatten(2))


class Encoder(nn.Module):
    def __init__(self, fill=-1e4, causal=True, head="at length"):
        super().__init__()
        self.head = head
        self.items, self.places = nn.Embedding(ITEMS, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.blocks = nn.ModuleList(Block(fill, causal) for _ in range(2))

    def forward(self, ids, lengths):
        x = self.norm(self.items(ids) + self.places(torch.arange(ids.size(1))))
        for block in self.blocks:
            x = block(x, ids != 0)
        if self.head == "at length":
            return at_last(x, lengths)
        if self.head == "at end":
            return x[:, -1]
        return x.mean(1)


def samples(**options):
    return [history(5, **options), history(3, 9, **options)]


@pytest.mark.parametrize("route", ["trace", "script", "export"])
@pytest.mark.parametrize("left", [False, True])
def test_only_what_is_read_is_computed(route, left):
    served = Served(Encoder(head="at end" if left else "at length"), samples(left=left), route)
    assert served.programs.count("without later keys, within the window") == 2
    assert served.says("computed only for the positions that are read") and served.says(
        "only a window"
    )
    for batch, steps in [(2, 2), (5, 12), (70, 33), (2, LONGEST)]:
        served.check(*history(batch, steps, left))
    if route != "export":
        served.check(*history(1, 1, left))


@pytest.mark.parametrize("fill", [-1e4, -1e9, -torch.inf])
@pytest.mark.parametrize("causal", [False, True])
def test_requests_for_which_a_skip_would_be_wrong(fill, causal):
    served = Served(Encoder(fill, causal), samples())
    assert served.programs.count("within the window") == 2
    ids, lengths = history(4, lengths=[6, 12, 1, 9])
    holes, no_first, empty = ids.clone(), ids.clone(), ids.clone()
    holes[:, 2:4], no_first[:, 0], empty[1] = 0, 0, 0
    # A row that is wholly masked adds the fill to each score, and so rounds it.
    for each in (holes, no_first, empty):
        served.check(each, lengths, tolerance=3e-3)
    served.check(ids, torch.tensor([9, 12, 5, 2]))
    served.set_row("places.weight", 10, torch.nan)
    assert served.check(ids, lengths).isnan().all()
    served.set_row("places.weight", 10, 0.5)
    served.set_row("items.weight", 0, torch.nan)
    assert served.check(ids, lengths).isnan().any(1).tolist() == [True, False, True, True]


@pytest.mark.parametrize("fill", [-1e4, -(2.0**32), -1e30, torch.finfo().min])
def test_a_wholly_masked_softmax_weighs_all_positions(fill):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.items, self.places = nn.Embedding(ITEMS, WIDTH), nn.Embedding(12, WIDTH)
            self.mix, self.score = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)

        def forward(self, ids):
            x = self.mix(self.items(ids) + self.places(torch.arange(ids.size(1)))).tanh()
            weights = self.score(x).squeeze(2).masked_fill(ids == 0, fill).softmax(1)
            return (weights.unsqueeze(1) @ x).squeeze(1)

    served = Served(Pooled(), [history(5)[:1], history(3, 9)[:1]])
    assert "Its window" in served.programs
    served.check(history(3, lengths=[4, 0, 12])[0])


def test_scores_as_large_as_the_mask_are_not_hidden():
    model = Encoder()
    served = Served(model, samples())
    request = history(6, lengths=[3] * 6)
    served.check(*request)
    served.set_row(
        "blocks.1.parts.weight", slice(2 * WIDTH), model.blocks[1].parts.weight[: 2 * WIDTH] * 300
    )
    after = served.check(*request, tolerance=1e-2)
    assert not torch.allclose(after, model(request[0][:, :3], request[1]), atol=0.1)
    remarks = recfuse.explain(torch.jit.script(model), samples())["remarks"]
    assert any("no mask is proven" in each["message"] for each in remarks)


def test_hidden_positions_that_are_read_elsewhere_are_computed():
    served = Served(Encoder(head="mean"), samples())
    assert "Its window" not in served.programs and served.says("a sum or a softmax reads them all")
    served.check(*history(7, 20))


def test_bad_ids_and_positions_raise_though_nothing_reads_them():
    served = Served(Encoder(), samples())
    ids, lengths = history(3, lengths=[2, 2, 2])
    bad = ids.clone()
    bad[1, 9] = ITEMS
    for request in [
        (bad, lengths),
        (ids, lengths - 2),
        (ids, lengths + 11),
        history(2, LONGEST + 1, lengths=[1, 1]),
    ]:
        assert run(served.model, request).error and run(served.module, request).error


def test_nothing_is_skipped_if_that_is_turned_off():
    served = Served(Encoder(), samples(), skip=["skip_padding"])
    assert "= attend" in served.programs
    assert "window" not in served.programs and "later keys" not in served.programs
    served.check(*history(7, 20))


class WithLayers(nn.Module):
    """In torch's fused form, or if the batch is not first, in its parts."""

    def __init__(self, batch_first):
        super().__init__()
        self.batch_first, self.items = batch_first, nn.Embedding(ITEMS, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 48, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, ids, lengths):
        x = self.items(ids if self.batch_first else ids.t())
        x = self.encoder(x, src_key_padding_mask=ids == 0)
        return at_last(x if self.batch_first else x.transpose(0, 1), lengths)


@pytest.mark.parametrize("batch_first", [True, False])
def test_transformer_encoder(batch_first):
    served = Served(WithLayers(batch_first), samples())
    assert ("_transformer_encoder_layer_fwd" in served.programs) == batch_first
    assert served.programs.count("within the window") == 2
    for sizes in [(1, 1), (4, 30)]:
        served.check(*history(*sizes))


class WithMaskPerHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.keys = nn.Embedding(ITEMS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.attend = nn.MultiheadAttention(WIDTH, 4, batch_first=True)

    def forward(self, ids, lengths):
        x, real = self.items(ids), torch.arange(ids.size(1))[None] < lengths[:, None]
        hidden = ~(real[:, :, None] * real[:, None, :])
        mixed, _ = self.attend(
            x, self.keys(x), x.tanh(), attn_mask=hidden.repeat_interleave(4, dim=0)
        )
        return mixed.nan_to_num(0.0).sum(1)


def test_scripted_multihead_attention_loses_its_branches():
    served = Served(WithMaskPerHead(), samples(), "script")
    assert "= attend" in served.programs
    assert not {"aten::linear", "aten::bmm", "aten::baddbmm"} & served.report["fast_path"].keys()
    served.check(*history(6, 17))


class WithTimeBias(nn.Module):
    """As HSTU: no softmax, a mask that multiplies, and a bias by the time between two clicks."""

    def __init__(self):
        super().__init__()
        self.items, self.parts = nn.Embedding(ITEMS, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.by_gap = nn.Parameter(torch.randn(9))

    def forward(self, ids, times):
        q, k, v = nn.functional.silu(self.parts(self.items(ids))).chunk(3, -1)
        gaps = (times[:, :, None] - times[:, None, :]).abs().clamp(min=1).log().long().clamp(0, 8)
        weights = nn.functional.silu(q @ k.transpose(1, 2) + self.by_gap[gaps]) / 20
        visible = torch.ones(ids.size(1), ids.size(1)).tril() * (ids != 0)[:, None, :]
        return ((weights * visible) @ v)[:, -2:]


def test_weights_with_no_softmax():
    def request(batch, steps):
        return history(batch, steps, left=True)[0], torch.randint(900, (batch, steps)).cumsum(1)

    served = Served(WithTimeBias(), [request(5, 12), request(3, 9)])
    assert "within the window" in served.programs and "= lookup in" in served.programs
    served.check(*request(9, 40))
    served.set_row("by_gap", 8, torch.nan)
    assert served.check(*request(9, 40)).isnan().any()


class WithPlacesAndTarget(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.places = nn.Embedding(ITEMS, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.score = nn.Sequential(nn.Linear(WIDTH, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, ids, lengths):
        places = torch.arange(ids.size(1))
        x = self.items(ids) + self.places(places)
        scores = self.score(x).squeeze(2) - 1e9 * (places >= lengths[:, None])
        return (scores.softmax(1).unsqueeze(2) * x).sum(1)


def test_padding_is_skipped_in_spite_of_positional_embeddings():
    served = Served(WithPlacesAndTarget(), samples())
    assert "Its window: those before" in served.programs
    served.check(*history(4, 20, lengths=[0, 20, 1, 7]))


class WithSeenItems(Encoder):
    def forward(self, ids, lengths):
        scores = super().forward(ids, lengths) @ self.items.weight.T
        return scores.scatter(1, ids, -torch.inf).topk(5)[0]


def test_a_history_that_also_names_the_seen_items_keeps_its_window():
    served = Served(WithSeenItems(), samples())
    assert served.programs.count("within the window") == 2 and "who saw" in served.programs
    served.check(*history(9, 30))


class WithFloatPositions(WithPlacesAndTarget):
    """Past 2^24, neighbouring positions are one float, so a query sees a later key."""

    def forward(self, ids, lengths):
        x, places = self.items(ids) * 0.2, torch.arange(ids.size(1)).float()
        queries, keys = places[:, None], places[None]
        for _ in range(6):
            queries, keys = queries + 2**22, keys + 2**22
        return (x @ x.transpose(1, 2)).masked_fill(keys > queries, -1e9).softmax(-1) @ x


def test_mask_of_rounded_positions_is_not_taken_for_causal():
    served = Served(WithFloatPositions(), samples())
    assert "= attend" in served.programs and "later keys" not in served.programs
    served.check(*history(2, 60))


class WithOtherKeys(nn.Module):
    """torch splits the weights of its projection by a size of the query."""

    def __init__(self):
        super().__init__()
        self.items = nn.Parameter(torch.randn(ITEMS, WIDTH))
        self.attend = nn.MultiheadAttention(WIDTH, 2, batch_first=True)

    def forward(self, ids, lengths):
        x = self.items[ids]
        return self.attend(x.tanh(), x, x, key_padding_mask=ids == 0, need_weights=False)[0]


def test_weights_that_are_split_for_each_request_are_packed():
    served = Served(WithOtherKeys(), samples())
    assert "[outputs 32:96]" in served.programs
    served.check(*history(4, 19))


class WithGivenMask(WithMaskPerHead):
    def forward(self, ids, hidden):
        x = self.items(ids)
        return self.attend(x, self.keys(x), x.tanh(), attn_mask=hidden)[0][:, -1]


def test_mask_for_each_head_from_the_request():
    def request(batch, steps):
        return history(batch, steps)[0], torch.randn(batch * 4, steps, steps)

    served = Served(WithGivenMask(), [request(5, 12), request(3, 9)])
    assert len(served.report["programs"]) == 1 and served.says(
        "only for the positions that are read"
    )
    for sizes in [(1, 7), (4, 4), (30, 19)]:
        served.check(*request(*sizes))


def test_mask_for_each_head_in_a_program_for_one_row():
    """A result whose batch is not first in memory needs a program of its own at batch 1."""

    class Whole(WithMaskPerHead):
        def forward(self, ids, hidden):
            x = self.items(ids)
            return self.attend(x, self.keys(x), x.tanh(), attn_mask=hidden)[0] * 2

    served = Served(Whole(), [(history(3)[0], torch.randn(12, 12, 12))])
    served.check(history(1, 7)[0], torch.randn(4, 7, 7))
    # One mask for all heads is a view at batch 1, and a copy at any other.
    served.check(history(1, 7)[0], torch.randn(1, 7, 7).expand(4, -1, -1))


class PairMasked(nn.Module):
    """A query in the padding sees no key."""

    def __init__(self, attend, residual):
        super().__init__()
        self.items, self.parts = nn.Embedding(ITEMS, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out, self.attend, self.residual = nn.Linear(WIDTH, WIDTH), attend, residual

    def forward(self, ids, lengths):
        x = self.items(ids)
        real = (torch.arange(ids.size(1)) < lengths[:, None]).int()
        visible = (real[:, None] * real[:, :, None]).bool()
        y = self.out(self.attend(*self.parts(x).chunk(3, 2), visible))
        return (x + y if self.residual else y).nan_to_num(0.25).mean(1)


def filled(fill):
    return lambda q, k, v, visible: (q @ k.mT).masked_fill(~visible, fill).softmax(2) @ v


@pytest.mark.parametrize(
    ("attend", "residual", "skips"),
    [
        (filled(-torch.inf), False, True),
        (filled(-torch.inf), True, True),
        (nn.functional.scaled_dot_product_attention, False, True),
        # Such a query gives the mean of all values.
        (filled(-1e9), False, False),
    ],
)
def test_queries_that_see_nothing_are_not_computed(attend, residual, skips):
    served = Served(PairMasked(attend, residual), samples())
    assert served.says("only a window") == skips
    ids, lengths = history(5, 30, lengths=[0, 1, 17, 30, 5])
    served.check(ids, lengths)
    served.check(torch.randint_like(ids, ITEMS), lengths)
    if attend is not nn.functional.scaled_dot_product_attention:
        served.set_row("items.weight", 0, torch.nan)
        served.check(ids, lengths)
