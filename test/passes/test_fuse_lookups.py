import pytest
import torch
from torch import Tensor, nn

import recfuse
from support.rewriting import jagged, rewrite

GUIDES = pytest.mark.parametrize("guide", [True, False], ids=["samples", "no samples"])
WIDTHS = (3, 16, 37, 200)


class Bags(nn.Module):
    def __init__(self, dtype=torch.float32, **options):
        super().__init__()
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(10, width, dtype=dtype, **options) for width in WIDTHS
        )
        self.tables.append(self.tables[1])

    def forward(self, ids: list[Tensor], offsets: list[Tensor]):
        return torch.cat([table(ids[i], offsets[i]) for i, table in enumerate(self.tables)], 1)


class WeightedBags(Bags):
    def forward(self, ids: list[Tensor], offsets: list[Tensor], weights: list[Tensor]):
        pooled = [table(ids[i], offsets[i], weights[i]) for i, table in enumerate(self.tables)]
        return torch.cat(pooled, 1).float()


def bags(batch, last, dtype=torch.int64, longest=3):
    features = [jagged(batch, dtype=dtype, longest=longest) for _ in range(len(WIDTHS) + 1)]
    offsets = [torch.cat([each.new_zeros(1), each.cumsum(0, dtype=dtype)]) for each, _ in features]
    return [ids for _, ids in features], [each if last else each[:-1] for each in offsets]


def odd_bags(last):
    ids, offsets = bags(6, last)
    return [
        bags(0, last),
        bags(9, last, torch.int32),
        bags(3, last, longest=400),
        ([each.int() for each in ids], offsets),
        ([each.short() for each in ids], offsets),
        ([each + 5 for each in ids], offsets),
        ([each - 1 for each in ids], offsets),
        ([each.repeat(2) for each in ids], offsets),
        ([each[1:] for each in ids], offsets),
        ([each.repeat_interleave(2)[::2] for each in ids], offsets),
        (ids, [each + 1 for each in offsets]),
        (ids, [offsets[0][:-1], *offsets[1:]]),
    ]


def assert_fused(result, outputs=1):
    assert result.ops[f"recfuse::pooled_lookup_{outputs}"] == 1, result.report["remarks"]
    assert not [kind for kind in result.ops if kind.startswith("aten::embedding")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_are_bit_exact(mode, last, dtype):
    assert_fused(
        rewrite(Bags(dtype, mode=mode, include_last_offset=last), [bags(5, last)], odd_bags(last))
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_weighted_bags_are_bit_exact(dtype):
    def weighted(ids, offsets, dtype=dtype):
        return (
            ids,
            offsets,
            [torch.randn(len(each), 2).to(dtype)[:, 0].contiguous() for each in ids],
        )

    ids, offsets, weights = weighted(*bags(20, False, longest=18))
    unlike = [weighted(*each) for each in odd_bags(False)]
    unlike += [
        weighted(ids, offsets, torch.float64),
        (ids, offsets, [each.repeat_interleave(2)[::2] for each in weights]),
    ]
    assert_fused(rewrite(WeightedBags(dtype, mode="sum"), [(ids, offsets, weights)], unlike))


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"mode": "max"}, "neither sum nor mean"), ({"padding_idx": 2}, "padding_idx")],
)
def test_what_the_op_cannot_do_is_left_with_a_remark(options, reason):
    result = rewrite(Bags(**options), [bags(5, False)], static=False, skip=["fuse_rows"])
    assert result.ops["aten::embedding_bag"] == 5
    assert len(result.declined("a lookup stays")) == 5
    assert result.declined(reason)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(10, 8) for _ in range(3))
        self.tables[0].weight.data[:, 0] = -0.0
        self.dense = nn.Linear(2, 4)

    def rows(self, ids: Tensor):
        return [table(ids[:, i]) for i, table in enumerate(self.tables)]


class Cat(Plain):
    def forward(self, ids: Tensor, dense: Tensor):
        return 1 / torch.cat(self.rows(ids), -1)


class Stack(Plain):
    def forward(self, ids: Tensor, dense: Tensor):
        return torch.stack(self.rows(ids), 1)


class BesideDense(Plain):
    def forward(self, ids: Tensor, dense: Tensor):
        return torch.cat([dense] + self.rows(ids) + [self.dense(dense).relu()], 1)  # noqa: RUF005


class BesideUnknown(Plain):
    def forward(self, ids: Tensor, dense: Tensor):
        return torch.cat([dense @ dense.t()] + self.rows(ids), 1)  # noqa: RUF005


@GUIDES
@pytest.mark.parametrize("model", [Cat, Stack, BesideDense, BesideUnknown])
def test_plain_embeddings(model, guide):
    ids, dense = torch.randint(0, 10, (5, 3)), torch.randn(5, 2)
    unlike = [
        (ids[:0], dense[:0]),
        (ids.int(), dense),
        (ids + 6, dense),
        (ids - 1, dense),
        (ids[:, :2], dense),
        (ids, dense[:4]),
        (ids.unsqueeze(2), dense),
        (ids.float(), dense),
    ]
    assert_fused(rewrite(model(), [(ids, dense)], unlike, guide=guide, skip=["fuse_rows"]))


def test_feature_in_two_groups_and_one_in_none():
    class Groups(Plain):
        def forward(self, ids: Tensor):
            a, b, _ = torch.cat(self.rows(ids), 1).split([8, 8, 8], 1)
            return torch.cat([a, b[:, 2:7]], 1), torch.cat([b, a, a], 1)

    ids = torch.randint(0, 10, (5, 3))
    result = rewrite(Groups(), [(ids,)], [(ids + torch.tensor([0, 0, 10]),)], skip=["fuse_rows"])
    assert_fused(result, 2)
    assert result.raised == 1


def test_used_extra_output_is_left_with_a_remark():
    class Extra(Plain):
        def forward(self, ids: Tensor, offsets: Tensor):
            pooled, _, sizes, _ = torch.embedding_bag(self.dense.weight, ids, offsets, False, 1)
            return torch.cat([pooled, pooled], 1), sizes

    assert rewrite(
        Extra(), [(torch.tensor([1, 3, 2]), torch.tensor([0, 1]))], static=False
    ).declined("extra outputs")


def test_ids_written_before_the_cat_are_not_read_late():
    class Written(Plain):
        def forward(self, ids: Tensor):
            rows = self.rows(ids)
            ids.zero_()
            return torch.cat(rows, 1)

    samples = [(torch.randint(1, 10, (5, 3)),)]
    assert rewrite(Written(), samples, skip=["fuse_rows"]).declined("something is written")
    assert rewrite(Written(), samples).ops["recfuse::row_program_3"] == 1


def test_bag_that_joins_no_cat_is_fused_alone():
    class Summed(Bags):
        def forward(self, ids: list[Tensor], offsets: list[Tensor]):
            return self.tables[1](ids[0], offsets[0]) + self.tables[4](ids[1], offsets[1])

    ops = rewrite(Summed(mode="mean"), [bags(5, False)], odd_bags(False)).ops
    assert (ops["recfuse::pooled_lookup_1"], ops["aten::embedding_bag"]) == (2, 0)


def test_tables_are_not_copied():
    model = torch.jit.script(Cat())
    pointers = {tensor.data_ptr() for tensor in recfuse.optimize(model).recfuse_constants}
    assert {table.weight.data_ptr() for table in model.tables.children()} <= pointers
