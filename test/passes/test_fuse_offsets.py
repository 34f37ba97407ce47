import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from support.rewriting import rewrite

LENGTHS = torch.tensor([2, 0, 3, 1, 9, 4, 0, 0, 7, 5, 1], dtype=torch.int32)
SAMPLES = [(LENGTHS,), (LENGTHS[:1],)]
UNLIKE = [
    (each,)
    for each in (
        LENGTHS[:0],
        LENGTHS.long(),
        LENGTHS[::2],
        LENGTHS * 0.7,
        LENGTHS.half() * 333,
        LENGTHS.double(),
        LENGTHS.to(torch.uint8),
        LENGTHS > 1,
        LENGTHS[:10].view(2, 5),
        LENGTHS[:10].view(2, 5).t(),
        LENGTHS[:8].view(2, 2, 2),
        LENGTHS[0],
        torch.zeros(2, 0, dtype=torch.int32),
        torch.full((9,), 2**30, dtype=torch.int32),
        torch.full((9,), 2**33 + 2**30),
    )
]


def to_dtype(self, x: Tensor):
    return torch.ops.fbgemm.asynchronous_complete_cumsum(x.to(torch.int64))


def to_keyword(self, x: Tensor):
    return torch.ops.fbgemm.asynchronous_exclusive_cumsum(x.to(dtype=torch.int32, copy=True))


def to_device_and_dtype(self, x: Tensor):
    return torch.ops.fbgemm.asynchronous_inclusive_cumsum(x.to(x.device, torch.int64))


def to_other(self, x: Tensor):
    return torch.ops.fbgemm.asynchronous_complete_cumsum(x.to(torch.zeros(1, dtype=torch.int64)))


def to_layout(self, x: Tensor):
    return torch.ops.fbgemm.asynchronous_complete_cumsum(x.to(dtype=torch.int64, device=x.device))


def to_float(self, x: Tensor):
    return torch.ops.fbgemm.asynchronous_complete_cumsum(x.half())


def cast_after(self, x: Tensor):
    return torch.ops.fbgemm.asynchronous_complete_cumsum(x).long()


def both_casts(self, x: Tensor):
    return torch.ops.fbgemm.asynchronous_exclusive_cumsum(x.int()).long()


def scan_alone(self, x: Tensor):
    return torch.ops.fbgemm.asynchronous_inclusive_cumsum(x)


def fb_with_last(self, x: Tensor):
    return torch.ops.fb.lengths_to_offsets(x.long(), True)


def fb_without_last(self, x: Tensor):
    return torch.ops.fb.lengths_to_offsets(x, False)


def cat_of_zero(self, x: Tensor):
    return torch.cat([x.new_zeros([1]), x.cumsum(0)])


def cat_of_constant_zero(self, x: Tensor):
    return torch.cat([torch.zeros(1, dtype=torch.int32), torch.cumsum(x, 0, dtype=torch.int32)])


def cat_without_last(self, x: Tensor):
    return torch.cat([x.new_zeros([1]), x.cumsum(0)[:-1]])


def padded(self, x: Tensor):
    return F.pad(x.cumsum(-1), [1, 0])


def padded_first(self, x: Tensor):
    return F.pad(x, [1, 0]).cumsum(0)


def minus_itself(self, x: Tensor):
    return x.cumsum(0) - x


@pytest.mark.parametrize("guide", [True, False], ids=["samples", "no samples"])
@pytest.mark.parametrize(
    "model",
    [
        to_dtype,
        to_keyword,
        to_device_and_dtype,
        to_other,
        to_layout,
        to_float,
        cast_after,
        both_casts,
        scan_alone,
        fb_with_last,
        fb_without_last,
        cat_of_zero,
        cat_of_constant_zero,
        cat_without_last,
        padded,
        padded_first,
        minus_itself,
    ],
)
def test_each_spelling_is_one_node(model, guide):
    ops = rewrite(model, SAMPLES, UNLIKE, guide=guide).ops
    assert ops["recfuse::offsets_1"] == 1
    assert not [kind for kind in ops if "cumsum" in kind or kind in ("aten::to", "aten::cat")]


def test_rows_of_a_matrix():
    def model(self, x: Tensor):
        return torch.cat([x.new_zeros([x.size(0), 1]), x.cumsum(1).to(x.dtype)], 1)

    assert rewrite(model, [(LENGTHS[:10].view(2, 5),)], UNLIKE).ops["recfuse::offsets_1"] == 1


def test_cast_with_another_user_stays():
    def model(self, x: Tensor):
        wide = x.long()
        return wide * 2, torch.ops.fbgemm.asynchronous_complete_cumsum(wide)

    ops = rewrite(model, SAMPLES, UNLIKE).ops
    assert (ops["aten::to"], ops["recfuse::offsets_1"]) == (1, 1)


def test_write_between_cast_and_scan_is_not_crossed():
    def model(self, x: Tensor):
        wide = x.long()
        x.add_(1)
        return torch.ops.fbgemm.asynchronous_complete_cumsum(wide)

    assert rewrite(model, SAMPLES, UNLIKE).ops["aten::to"] == 1


def test_cumsum_of_floats_is_left_with_a_remark():
    def model(self, x: Tensor):
        return torch.cat([x.new_zeros([1]), x.cumsum(0)])

    result = rewrite(model, [(torch.rand(99),)], SAMPLES)
    assert result.ops["aten::cumsum"] == 1
    (remark,) = result.declined("not known to be int32 or int64")
    assert "test_fuse_offsets.py" in remark["location"]
    assert "torch.cat" in remark["source"]


def test_independent_scans_are_grouped():
    def model(self, request: dict[str, Tensor]):
        a = torch.ops.fbgemm.asynchronous_complete_cumsum(request["a"].long()) * 2
        b = torch.ops.fbgemm.asynchronous_exclusive_cumsum(request["b"]) * 3
        return a, b, torch.ops.fbgemm.asynchronous_inclusive_cumsum(a)

    unlike = [({"a": LENGTHS, "b": each},) for (each,) in UNLIKE] + [({"a": LENGTHS},)]
    ops = rewrite(model, [({"a": LENGTHS, "b": LENGTHS[:3]},)], unlike).ops
    assert (ops["recfuse::offsets_2"], ops["recfuse::offsets_1"]) == (1, 1)


def test_scans_on_either_side_of_a_write_are_not_grouped():
    def model(self, x: Tensor):
        before = torch.ops.fbgemm.asynchronous_complete_cumsum(x)
        x.mul_(2)
        return before, torch.ops.fbgemm.asynchronous_complete_cumsum(x)

    assert rewrite(model, SAMPLES, UNLIKE).ops["recfuse::offsets_1"] == 2


def test_twin_of_offsets_tail_on_fb_ops():
    class Twin(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = torch.nn.ModuleList(
                torch.nn.EmbeddingBag(9, 4, mode="sum", include_last_offset=True) for _ in range(43)
            )

        def forward(self, lengths: list[Tensor], ids: Tensor):
            pooled = []
            for i, table in enumerate(self.tables):
                pooled.append(
                    table(ids, torch.ops.fb.lengths_to_offsets(lengths[i].to(torch.int64), True))
                )
            return torch.cat(pooled, 1)

    samples = [([torch.tensor([1, 2], dtype=torch.int32)] * 43, torch.tensor([3, 8, 0]))]
    assert (
        rewrite(Twin(), samples, skip=["fuse_lookups", "group_offsets"]).ops["recfuse::offsets_1"]
        == 43
    )
    ops = rewrite(Twin(), samples).ops
    assert (ops["recfuse::pooled_lookup_1"], ops["recfuse::offsets_1"], ops["aten::to"]) == (
        1,
        0,
        0,
    )
