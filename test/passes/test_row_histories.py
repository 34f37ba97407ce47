"""compute_once, skip_padding and undo_joins, on the rankers and on other spellings of attention."""

import functools

import pytest
import torch
from torch import Tensor, nn

import recfuse
from support.answers import ops_run_by
from support.rewriting import rewrite
from tools.models.rankers import CLICKS, RANKERS, mlp

STOCK = {"aten::embedding", "aten::embedding_bag", "aten::segment_reduce", "aten::linear"}
STOCK |= {"fbgemm::jagged_to_padded_dense", "aten::tile", "aten::cat"}
STEPS, WIDTH = 12, 8


def edited(name, changes, batch=3):
    data, device = RANKERS[name].arguments(batch)
    return data | {key: change(data[key]) for key, change in changes.items() if key in data}, device


def with_clicks(name, *lengths):
    data, device = RANKERS[name].arguments(len(lengths))
    for key in CLICKS if f"{CLICKS[0]}.lengths" in data else ():
        data[f"{key}.lengths"] = own = torch.tensor(lengths[: len(data[f"{key}.lengths"])])
        data[f"{key}.values"] = torch.randint(100, (int(own.sum()),))
    return data, device


@pytest.mark.parametrize("name", RANKERS)
def test_ranker_is_one_program_and_a_few_nodes(name):
    ranker = RANKERS[name]
    unlike = [ranker.arguments(batch) for batch in (0, 2, 100)]
    unlike += [with_clicks(name, *each) for each in ((0, 0), (0, 5), (7, 7), (1, 1), (400, 3))]
    unlike += [
        edited(name, {f"{key}.values": lambda ids: ids + 10**6})
        for key in ("user1", "item0", "item5", "clicks1")
    ]
    unlike += [edited(name, {"user1.lengths": lambda x: x * 0, "user2.lengths": lambda x: x * 2})]
    result = rewrite(ranker.model(), ranker.samples(), unlike, exact=False, static=False)
    assert result.ops.total() < 50
    assert not STOCK - {"aten::cat"} & set(result.ops)
    assert not STOCK - {"aten::cat"} & ops_run_by(result.module, *ranker.arguments(20))
    assert result.fired("skip_padding") == (name.startswith("din") or name == "user_tower")


@pytest.mark.parametrize("name", ["din_tiled_ids", "din_one_user"])
def test_exact_keeps_what_is_bit_exact(name):
    result = rewrite(RANKERS[name].model(), RANKERS[name].samples(), static=False)
    assert result.fired("compute_once")
    assert not {"aten::embedding", "fbgemm::jagged_to_padded_dense"} & set(result.ops)


class Attends(nn.Module):
    """`spell` pools the clicks by their scores."""

    def __init__(self, spell, repeat):
        super().__init__()
        self.spell, self.repeat = spell, repeat
        self.items, self.clicks = nn.Embedding(20, WIDTH), nn.Embedding(20, WIDTH)
        self.score = nn.Sequential(mlp(3 * WIDTH, 20), nn.Linear(20, 1))

    def forward(self, item: Tensor, ids: Tensor, lengths: Tensor):
        ids, lengths = (self.repeat(each, item.size(0)) for each in (ids, lengths))
        clicks = self.clicks(ids)
        query = self.items(item).unsqueeze(1).expand_as(clicks)
        scores = self.score(torch.cat([query, clicks, query - clicks], -1)).squeeze(2)
        return self.spell(scores, clicks, ids, torch.arange(STEPS) < lengths.unsqueeze(1))


def by_lengths(scores, clicks, ids, real):
    return torch.einsum("bt,btd->bd", scores.masked_fill(~real, -1e9).softmax(1), clicks)


def by_padding_id(scores, clicks, ids, real):
    return (torch.where(ids != 0, scores.sigmoid(), 0.0).unsqueeze(2) * clicks).mean(1)


def by_product(scores, clicks, ids, real):
    return torch.bmm((scores * real).unsqueeze(1), clicks)


def also_read(scores, clicks, ids, real):
    return by_lengths(scores, clicks, ids, real), scores


def mixes_steps(scores, clicks, ids, real):
    return by_lengths(scores - scores.roll(1, 1), clicks, ids, real)


def own(tensor, count):
    return tensor


def histories(batch, users=None, turn=False, junk=False):
    lengths = torch.randint(STEPS + 3, (users or batch,))
    ids = torch.randint(1, 20, (len(lengths), STEPS))
    ids = ids if junk else ids * (torch.arange(STEPS) < lengths[:, None])
    return torch.randint(20, (batch,)), ids.flip(1) if turn else ids, lengths


def attended(spell, repeat=own, users=None, prepare=None):
    model, make = Attends(spell, repeat).eval(), functools.partial(histories, users=users)
    if prepare:
        prepare(model)
    unlike = [make(1), make(2), make(150), make(40, turn=True), make(40, junk=True)]
    return rewrite(torch.jit.trace(model, make(5)), [make(5)], unlike, exact=False, static=False)


def says(result, text):
    return any(text in each["message"] for each in result.report["remarks"] if each["applied"])


@pytest.mark.parametrize(
    "spell, masks",
    [(by_lengths, True), (by_padding_id, True), (by_product, False), (also_read, False)],
)
def test_padding_is_computed_once_and_skipped_only_if_nothing_reads_it(spell, masks):
    result = attended(spell)
    assert says(result, "skipped padding")
    assert says(result, "skip the rows that a mask replaces") == masks
    assert not STOCK & ops_run_by(result.module, *histories(9))


@pytest.mark.parametrize("spell", [by_lengths, by_padding_id, by_product])
def test_nan_in_the_padding_arrives_as_before(spell):
    attended(spell, prepare=lambda model: model.clicks.weight.data[0, 3].fill_(float("nan")))


def test_step_that_mixes_the_history_stays():
    assert attended(mixes_steps).ops["aten::roll"] == 1


REPEATS = {
    "expand": lambda x, count: x.expand(count, *x.shape[1:]),
    "repeat": lambda x, count: x.repeat(count, *[1] * (x.dim() - 1)),
    "tile": lambda x, count: x.tile(count, *[1] * (x.dim() - 1)),
}


@pytest.mark.parametrize("name", REPEATS)
def test_one_user_is_computed_once(name):
    result = attended(by_lengths, REPEATS[name], users=1)
    assert result.fired("compute_once")
    assert not (STOCK | {"aten::repeat"}) & ops_run_by(result.module, *histories(9, users=1))


def writes_to_a_repeat(self, user: Tensor, items: Tensor):
    both = user.repeat(items.size(0), 1)
    both[0].zero_()
    return ((both + items) * 2).relu()


def test_repeat_that_is_written_to_stays():
    result = rewrite(writes_to_a_repeat, [(torch.randn(1, 4), torch.randn(3, 4))], static=False)
    assert result.ops["aten::repeat"] == 1


def test_peak_memory_is_under_a_tenth():
    model, request = RANKERS["din"].model(), RANKERS["din"].arguments(512)
    before, after = recfuse.Predictor(model, rewrite=False), recfuse.Predictor(model, [request])
    assert after.allocations(*request)[1] * 10 < before.allocations(*request)[1]


def joins_and_splits(self, a: Tensor, b: Tensor):
    x, y = torch.cat([a, b]).split([a.numel(), b.numel()])
    return x.sum() * y


def returns_a_piece(self, a: Tensor, b: Tensor):
    return torch.cat([a, b]).split([a.numel(), b.numel()])[0]


def writes_to_a_piece(self, a: Tensor, b: Tensor):
    x, y = torch.cat([a, b]).split([a.numel(), b.numel()])
    return x.neg_().sum() * y


def cuts_elsewhere(self, a: Tensor, b: Tensor):
    x, y = torch.cat([a, b]).split([b.numel(), a.numel()])
    return x.sum() * y


@pytest.mark.parametrize(
    "model", [joins_and_splits, returns_a_piece, writes_to_a_piece, cuts_elsewhere]
)
def test_cat_is_undone_only_where_its_pieces_would_do(model):
    a, b = torch.arange(3), torch.arange(5)
    result = rewrite(model, [(a, b)], [(b, a), (a.int(), b), (a[:0], b[::2])], static=False)
    assert result.fired("undo_joins") == (model is joins_and_splits)
