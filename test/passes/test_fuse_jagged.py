"""Jagged permutes and ranges."""

import pytest
import torch
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor

from support.rewriting import jagged, rewrite

KEYS = ["a", "b", "c", "d"]


class Permute(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.keys, self.order = KEYS, order

    def forward(self, lengths: Tensor, values: Tensor):
        result = KeyedJaggedTensor(self.keys, values, lengths=lengths).permute(self.order)
        return result.keys(), result.values(), result.lengths(), result.offsets()


class Weighted(Permute):
    def forward(self, lengths: Tensor, values: Tensor, weights: Tensor):
        result = KeyedJaggedTensor(self.keys, values, weights, lengths).permute(self.order)
        return result.values(), result.weights(), result.offsets().long()


def requests():
    lengths, values = jagged(12, dtype=torch.int32)
    odd = [
        jagged(0),
        jagged(400),
        jagged(7),
        (lengths, values.half()),
        (lengths, values.double()),
        (lengths.float(), values),
        (lengths.view(4, 3), values),
    ]
    return [(lengths, values), jagged(4, dtype=torch.int32)], odd


@pytest.mark.parametrize("guide", [True, False], ids=["samples", "no samples"])
@pytest.mark.parametrize("order", [[2, 0, 3, 1], [3, 3, 0], [1], [0, 1, 2, 3]])
def test_permute_is_one_node(order, guide):
    ops = rewrite(Permute(order), *requests(), guide=guide).ops
    assert ops["recfuse::permute_jagged_3"] == 1
    assert not [
        kind
        for kind in ops
        if kind in ("prim::tolist", "prim::Loop", "aten::sum") or "fbgemm" in kind
    ]


def test_weights_move_with_their_values():
    samples, unlike = (
        [(*each, torch.rand(each[1].shape)) for each in group] for group in requests()
    )
    unlike += [(*samples[0][:2], samples[0][2].to(dtype)) for dtype in (torch.half, torch.bfloat16)]
    assert rewrite(Weighted([2, 2, 0]), samples, unlike).ops["recfuse::permute_jagged_4"] == 1


def test_variable_batch_per_key():
    class Variable(Permute):
        def forward(self, lengths: Tensor, values: Tensor, batches: list[list[int]]):
            ids = KeyedJaggedTensor(
                self.keys, values, lengths=lengths, stride_per_key_per_rank=batches
            )
            result = ids.permute(self.order)
            return result.values(), result.lengths(), result.offsets(), result.stride_per_key()

    samples = [(*jagged(6), [[1], [3], [0], [2]]), (*jagged(9), [[4], [1], [2], [2]])]
    result = rewrite(
        Variable([3, 1, 1, 0]), samples, [(*jagged(5), [[1, 1], [0, 1], [0, 0], [2, 0]])]
    )
    assert not [kind for kind in result.ops if "permute_1D" in kind]
    assert sum(count for kind, count in result.ops.items() if "permute_jagged" in kind) == 2


def test_cat_before_a_permute_is_a_gather():
    def model(self, lengths: list[Tensor], values: list[Tensor]):
        ids = KeyedJaggedTensor(["a", "b", "c"], torch.cat(values), lengths=torch.cat(lengths))
        result = ids.permute([2, 0, 1])
        return result.values(), result.lengths()

    def request(*batches, dtype=torch.int64):
        lengths, values = zip(*(jagged(batch) for batch in batches), strict=True)
        return list(lengths), [values[0].to(dtype), *values[1:]]

    unlike = [
        request(1, 2, 3),
        request(0, 0, 0),
        request(2, 2),
        request(3, 3, 3, dtype=torch.int32),
        request(1, 1, 2),
    ]
    ops = rewrite(model, [request(4, 4, 4)], unlike).ops
    assert (ops["recfuse::permute_jagged_2"], ops["aten::cat"]) == (1, 0)


def test_bounds_check_after_an_identity_permute_leaves_the_request_alone():
    def model(self, lengths: Tensor, values: Tensor):
        ids = KeyedJaggedTensor(["a", "b"], values, lengths=lengths).permute([0, 1])
        warning = torch.zeros(1, dtype=torch.int64)
        torch.ops.fbgemm.bounds_check_indices(
            torch.tensor([3, 3]), ids.values(), ids.offsets(), 2, warning
        )
        return ids.values()

    request = (torch.tensor([1, 2]), torch.tensor([7, 1, 9]))
    result = rewrite(model, [request])
    assert result.module(*request).tolist() == [0, 1, 0]
    assert request[1].tolist() == [7, 1, 9]


def test_weights_that_may_be_none_are_left_with_a_remark():
    def model(self, order: Tensor, lengths: Tensor, values: Tensor, weights: Tensor | None):
        return torch.ops.fbgemm.permute_2D_sparse_data(order, lengths, values, weights)

    request = (torch.tensor([1, 0], dtype=torch.int32), torch.tensor([[1], [2]]), torch.arange(3))
    result = rewrite(model, [(*request, None), (*request, torch.rand(3))])
    assert result.declined("its weights")


def clip_gather_cast_scan(self, data: Tensor, ranges: Tensor):
    values, lengths = torch.ops.fb.gather_ranges(data, torch.ops.fb.clip_ranges(ranges, 2))
    return values, torch.ops.fb.lengths_to_offsets(lengths.to(torch.int64), True)


def clip_gather_cast(self, data: Tensor, ranges: Tensor):
    values, lengths = torch.ops.fb.gather_ranges(
        data, torch.ops.fb.clip_ranges(ranges, data.size(0) // 9)
    )
    return values, lengths.to(torch.int64)


def gather_scan(self, data: Tensor, ranges: Tensor):
    values, lengths = torch.ops.fb.gather_ranges(data, ranges)
    return values, lengths, torch.ops.fb.lengths_to_offsets(lengths, False)


DATA = torch.arange(100, 130)
RANGES = torch.tensor([[[0, 3], [7, 1]], [[29, 1], [4, 0]], [[10, 20], [3, 2]]], dtype=torch.int32)


@pytest.mark.parametrize("model", [clip_gather_cast_scan, clip_gather_cast, gather_scan])
def test_range_chain_is_one_node(model):
    unlike = [
        (DATA.half(), RANGES.long()),
        (DATA, RANGES[:0]),
        (DATA, RANGES[:, :0]),
        (DATA[:20], RANGES),
        (DATA, -RANGES),
        (DATA, RANGES.float()),
        (DATA, RANGES[0]),
        (DATA.repeat(2)[::2], RANGES.transpose(0, 1)),
    ]
    result = rewrite(model, [(DATA, RANGES)], unlike)
    assert sum(count for kind, count in result.ops.items() if "recfuse::" in kind) == 1
    assert not [kind for kind in result.ops if kind.startswith("fb::") or kind == "aten::to"]


def test_empty_range_is_skipped_wherever_it_starts():
    ranges = torch.tensor([[[99, 0], [1, 2]], [[-7, 0], [30, 0]]])
    fused = rewrite(gather_scan, [(DATA, ranges)]).module
    strided = DATA.repeat_interleave(2)[::2]
    unfused = [torch.ops.fb.gather_ranges(data, ranges) for data in (DATA, strided)]
    for values, lengths, *_ in (fused(DATA, ranges), *unfused):
        assert (values.tolist(), lengths.tolist()) == ([101, 102], [2, 0])


def test_unfused_range_ops_by_hand():
    values, offsets = clip_gather_cast_scan(None, DATA, RANGES)
    assert values.tolist() == [100, 101, 107, 129, 110, 111, 103, 104]
    assert offsets.tolist() == [0, 3, 4, 8]
    with pytest.raises(RuntimeError, match="1 values from 29 lies outside the 20 values"):
        gather_scan(None, DATA[:20], RANGES)


def test_clip_before_a_write_stays():
    def model(self, data: Tensor, ranges: Tensor):
        clipped = torch.ops.fb.clip_ranges(ranges, 2)
        ranges.zero_()
        return torch.ops.fb.gather_ranges(data, clipped)

    assert rewrite(model, [(DATA, RANGES)]).declined("a clip stays")
