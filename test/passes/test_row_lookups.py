"""fuse_rows: lookups, however they are spelled."""

import pytest
import torch
from torch import Tensor, nn

import recfuse
from support.answers import assert_same_outcome, ops_run_by, run
from support.rewriting import jagged, rewrite

ROWS = 10
STOCK = {"aten::embedding", "aten::embedding_bag", "aten::segment_reduce"}
STOCK |= {"fbgemm::jagged_to_padded_dense", "quantized::embedding_bag_byte"}


def assert_fused(result, request):
    """In the graph, and in the kernel, which could still fall back on torch's ops."""
    assert not STOCK & set(result.ops)
    assert not STOCK & ops_run_by(result.module, *request)


class Fields(nn.Module):
    def __init__(self, spell, count=3, width=5, **options):
        super().__init__()
        self.spell = spell
        self.tables = nn.ModuleList(nn.Embedding(ROWS, width, **options) for _ in range(count))

    def forward(self, x):
        return self.spell(self.tables, x)


def traced(spell, request, **options):
    return torch.jit.trace(Fields(spell, **options).eval(), request, strict=False)


def by_columns(tables, x):
    return [table(x[:, i].long()) for i, table in enumerate(tables)]


SPELLINGS = {
    "select": lambda t, x: torch.cat(by_columns(t, x), 1),
    "stack": lambda t, x: torch.stack(by_columns(t, x), 2),
    "batch second": lambda t, x: torch.stack(by_columns(t, x)),
    "two cats": lambda t, x: (torch.cat(by_columns(t, x), 1), torch.cat(by_columns(t, x)[::-1], 1)),
    "slice": lambda t, x: torch.cat([e(x[:, i : i + 1].int()) for i, e in enumerate(t)], -1),
    "unbind": lambda t, x: torch.cat([e(i) for e, i in zip(t, x.long().unbind(1), strict=True)], 1),
    "offsets": lambda t, x: t[0](x.long() % 3 + torch.arange(len(t)) % 3 * 3).flatten(1),
    "rank 3": lambda t, x: t[0](x.long().unsqueeze(2).expand(-1, -1, 2)).squeeze(1),
    "beside dense": lambda t, x: torch.cat([x[:, 1:], *by_columns(t, x), x], 1),
    "indexing": lambda t, x: torch.cat([t[0].weight[x[:, 0].long()], x], 1),
    "maximum": lambda t, x: t[0](x.long()).max(1)[0],
}


def matrix(batch, count=3):
    return (torch.rand(batch, count) * ROWS,)


def with_first(value):
    (x,) = matrix(3)
    x[0, 0] = value
    return (x,)


@pytest.mark.parametrize("name", SPELLINGS)
def test_fields_are_copied_exactly_by_as_many_nodes_for_any_count(name):
    odd_ids = [with_first(each) for each in (-0.9, -1, ROWS, float("nan"), 1e30)]
    others = [(matrix(4)[0].long(),), (matrix(4)[0].double(),), (matrix(8, 6)[0][::2, ::2],)]
    unlike = [matrix(0), matrix(1), matrix(1200), matrix(2, 2), *odd_ids, *others]
    few = rewrite(traced(SPELLINGS[name], matrix(4), padding_idx=0), [matrix(4)], unlike)
    for request in (matrix(1), matrix(70), others[0], others[2]):
        assert_fused(few, request)
    many = rewrite(traced(SPELLINGS[name], matrix(4, 30), count=30), [matrix(4, 30)])
    assert many.ops.total() <= few.ops.total()


def named(batch, count=5):
    return ({f"f{i}": torch.randint(ROWS, (batch,), dtype=torch.int32) for i in range(count)},)


def from_dict(tables, x):
    return torch.cat([table(x[f"f{i}"].long()).unsqueeze(1) for i, table in enumerate(tables)], 1)


def test_dict_is_read_by_one_node_in_any_order():
    (request,) = named(3)
    turned = dict(reversed(request.items()))
    unlike = [(turned,), named(3, 4), named(3, 40), (request | {"f2": request["f2"][:2]},)]
    result = rewrite(traced(from_dict, named(4), count=5), [named(4)], unlike)
    assert (result.ops["recfuse::dict_values"], result.ops["aten::__getitem__"]) == (1, 0)
    assert result.raised == 2


def test_bad_id_names_its_feature():
    fast = recfuse.optimize(traced(from_dict, named(4), count=5), [named(4)])
    with pytest.raises(RuntimeError, match=r"feature 'f3', in tables.3.weight: index out of range"):
        fast(named(2)[0] | {"f3": torch.tensor([0, ROWS])})


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_narrow_tables(dtype):
    model = traced(SPELLINGS["stack"], matrix(4), width=21, dtype=dtype)
    assert_fused(rewrite(model, [matrix(4)], [matrix(1)]), matrix(9))


def masked_mean(tables, x):
    mask = (x.long() != 0).float()
    return torch.bmm(mask.unsqueeze(1), tables[0](x.long())).squeeze(1) / (mask.sum(1, True) + 1)


POOLINGS = {
    "sum": lambda t, x: t[0](x.long()).sum(1),
    "mean": lambda t, x: torch.stack(by_columns(t, x), 1).mean(1),
    "mask by mul": lambda t, x: (t[0](x.long()) * (x > 3).unsqueeze(2)).sum(1),
    "mask by bmm": masked_mean,
}


@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize("name", POOLINGS)
def test_pooling_by_hand(name, width):
    model = traced(POOLINGS[name], matrix(4), width=width)
    result = rewrite(model, [matrix(4)], [matrix(0), matrix(1), with_first(ROWS)], exact=False)
    assert_fused(result, matrix(40))
    assert not {"aten::sum", "aten::mean", "aten::bmm"} & set(result.ops)


class Bag(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.bag = nn.EmbeddingBag(ROWS, 19, **options)

    def forward(self, ids: Tensor, offsets: Tensor | None = None):
        return self.bag(ids, offsets)


def bags(count, last=False):
    lengths, ids = jagged(count)
    return ids, nn.functional.pad(lengths.cumsum(0), (1, 0))[: count + last]


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("mode, padding", [("max", None), ("max", 2), ("sum", -1), ("mean", 0)])
def test_bags_with_max_or_padding(mode, padding, last):
    model = Bag(mode=mode, padding_idx=padding, include_last_offset=last)
    ids, offsets = bags(9, last)
    unlike = [bags(1, last), bags(2, last), (ids + ROWS, offsets), (ids.int(), offsets.int())]
    assert_fused(rewrite(model, [bags(9, last)], unlike), bags(30, last))


@pytest.mark.parametrize("mode, padding", [("max", None), ("sum", 3), ("mean", 0)])
def test_bags_of_a_matrix(mode, padding):
    requests = [(torch.randint(ROWS, (batch, 4)), None) for batch in (5, 1, 30)]
    assert_fused(rewrite(Bag(mode=mode, padding_idx=padding), requests[:1], requests), requests[2])


@pytest.mark.parametrize("dtype", [torch.quint8, torch.quint4x2])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_quantized_bags_of_torch_ao(dtype):
    quantization = torch.ao.quantization
    model = Bag(mode="sum", include_last_offset=True)
    model.bag = nn.EmbeddingBag(ROWS, 20, mode="sum", include_last_offset=True)
    model.bag.qconfig = {
        torch.quint8: quantization.float_qparams_weight_only_qconfig,
        torch.quint4x2: quantization.float_qparams_weight_only_qconfig_4bit,
    }[dtype]
    quantization.convert(quantization.prepare(model, inplace=True), inplace=True)
    ids, offsets = bags(9, True)
    # torch cannot load a 4-bit table that it saved.
    original = torch.jit.script(model.eval())
    fast = recfuse.optimize(original, [(ids, offsets)])
    for request in (bags(1, True), bags(30, True), (ids + ROWS, offsets)):
        assert_same_outcome(run(fast, request), run(original, request), exact=False)
    assert not any(op.startswith("quantized::") for op in ops_run_by(fast, ids, offsets))


class Sequences(nn.Module):
    def __init__(self, pooling):
        super().__init__()
        self.pooling, self.first, self.second = (
            pooling,
            nn.Embedding(ROWS, 3),
            nn.Embedding(ROWS, 18),
        )

    def forward(self, lengths: Tensor, ids: Tensor, steps: int):
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
        rows = [self.first(ids), self.second(ids.long())]
        if self.pooling != "":
            return torch.cat(
                [torch.segment_reduce(x, self.pooling, lengths=lengths) for x in rows], 1
            )
        return torch.cat(
            [torch.ops.fbgemm.jagged_to_padded_dense(x, [offsets], [steps], 0.5) for x in rows], 2
        )


@pytest.mark.parametrize("pooling", ["", "sum", "mean", "max"])
def test_sequences(pooling):
    lengths, ids = jagged(6, longest=5)
    bad_past_the_end = (torch.tensor([3, 0]), torch.tensor([1, 2, ROWS]), 2)
    unlike = [(*jagged(count), steps) for count in (0, 1, 40) for steps in (0, 1, 2, 7)]
    unlike += [(lengths * 0, ids[:0], 3), (lengths.int(), ids.int(), 3), bad_past_the_end]
    if pooling:
        unlike += [(lengths + 1, ids, 3), (torch.tensor([-1, 3]), ids[:2], 3)]
    assert_fused(rewrite(Sequences(pooling), [(lengths, ids, 4)], unlike), (*jagged(50), 2))


def test_lookup_that_stays_says_why_and_where():
    result = rewrite(traced(SPELLINGS["maximum"], matrix(4), dtype=torch.double), [matrix(4)])
    assert result.ops["aten::embedding"] == 1
    assert "test_row_lookups.py:" in result.declined("its table is not float32")[0]["location"]


def test_in_place_activation_leaves_static_runtime_possible():
    model = torch.jit.script(nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True)).eval())
    for exact in (False, True):
        assert recfuse.Predictor(recfuse.optimize(model, exact=exact)).engine == "Static Runtime"


def writes_under_a_view(self, x: Tensor):
    y = x + 1
    view = y[:, :1]
    return y.relu_() * 2 + 1, view


def writes_to_the_request(self, x: Tensor):
    before = (x + 1) * 2 - 3
    return x.relu_() + before


@pytest.mark.parametrize("model", [writes_under_a_view, writes_to_the_request])
def test_write_that_can_be_seen_stays(model):
    assert rewrite(model, [(torch.randn(3, 4) - 1,)], static=False).ops["aten::relu_"] == 1


class Checked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x: Tensor, lengths: Tensor, values: Tensor):
        y = self.layer(x).relu()
        clipped = lengths.clamp(min=0)
        if int(clipped.sum()) != values.size(0):
            raise ValueError("bad lengths")
        return y + torch.segment_reduce(values, "sum", lengths=lengths, unsafe=True)


class Clipped(Checked):
    def forward(self, x: Tensor, lengths: Tensor, values: Tensor):
        clipped = lengths.clone()
        for i in range(lengths.size(0)):
            clipped[i] = min(int(lengths[i]), 2)
        return self.layer(x) + torch.segment_reduce(values, "sum", lengths=clipped, unsafe=True)


@pytest.mark.parametrize("model", [Checked, Clipped])
def test_op_that_trusts_its_lengths_stays_behind_what_makes_them_safe(model):
    good, huge = (
        (torch.randn(3, 2), torch.tensor([2, 0, last]), torch.randn(4, 2))
        for last in (2, 4 * 10**8)
    )
    samples = [good] if model is Checked else [huge]
    assert rewrite(model(), samples, [good, huge], exact=False, static=False).raised == (
        model is Checked
    )
