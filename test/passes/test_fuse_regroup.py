from itertools import accumulate

import pytest
import torch
from torch import Tensor, nn
from torchrec import KeyedTensor
from torchrec.modules.regroup import KTRegroupAsDict

import recfuse
from support.rewriting import rewrite

KEYS, WIDTHS = [["a", "b"], ["c", "d"]], [[3, 8], [5, 1]]
SAMPLES = [(torch.randn(rows, 11), torch.randn(rows, 6)) for rows in (4, 1)]
A, B = SAMPLES[0]
UNLIKE = [
    (A[:0], B[:0]),
    (A.half(), B.half()),
    (A.half(), B.bfloat16()),
    ((A * 9).long(), (B * 9).int()),
    (A.double(), B.double()),
    (A, B[:3]),
    (A.t().contiguous().t(), torch.randn(5, 8)[1:, 1:7]),
    (A[:1].expand(4, 11), B),
    (torch.randn(4, 12), B),
    (torch.randn(70, 11), torch.randn(70, 6)),
]
# FBGEMM's newer op reads out of bounds on these.
OTHER_SHAPES = [
    (A[:, :10], B),
    (torch.randn(4, 6), torch.randn(4, 11)),
    (A[0], B[0]),
    (torch.randn(4, 11, 2), torch.randn(4, 6, 2)),
]
GUIDES = pytest.mark.parametrize("guide", [True, False], ids=["samples", "no samples"])
REGROUPING = (
    "aten::cat",
    "aten::concat",
    "aten::split",
    "aten::slice",
    "aten::narrow",
    "aten::to",
    "aten::tile",
    "aten::expand",
)


def assert_one_node(result, outputs):
    assert result.ops[f"recfuse::regroup_{outputs}"] == 1, result.report["remarks"]
    assert not [kind for kind in result.ops if kind in REGROUPING or kind.startswith("fbgemm::")]


def pooled_permute(name, order):
    class Permute(nn.Module):
        def __init__(self):
            super().__init__()
            widths = [3, 8, 5, 1]
            self.offsets = torch.tensor([0, *accumulate(widths)])
            self.order = torch.tensor(order)
            self.inverse_offsets = torch.tensor([0, *accumulate(widths[i] for i in order)])
            self.inverse = self.order.argsort()
            self.splits = [widths[order[0]], sum(widths[i] for i in order[1:])]

        def forward(self, a: Tensor, b: Tensor):
            return op(
                torch.cat([a, b], 1), self.offsets, self.order, self.inverse_offsets, self.inverse
            ).split(self.splits, 1)

    op = getattr(torch.ops.fbgemm, name)
    return Permute()


@GUIDES
@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("permute_pooled_embs", [2, 0, 3, 1]),
        ("permute_pooled_embs_auto_grad", [3, 2, 1, 0]),
        ("permute_pooled_embs_split", [1, 3, 0, 2]),
        ("permute_pooled_embs_auto_grad_split", [1, 3, 0, 2]),
        ("permute_duplicate_pooled_embs", [1, 0, 1]),
        ("permute_duplicate_pooled_embs_auto_grad_split", [3, 3, 0, 2, 1]),
    ],
)
def test_cat_permute_split(name, order, guide):
    assert_one_node(
        rewrite(pooled_permute(name, order), SAMPLES, UNLIKE + OTHER_SHAPES, guide=guide), 2
    )


class Keyed(nn.Module):
    def __init__(self, groups):
        super().__init__()
        self.keys, self.widths, self.groups = KEYS, WIDTHS, groups

    def keyed(self, a: Tensor, b: Tensor):
        return [
            KeyedTensor(self.keys[0], self.widths[0], a),
            KeyedTensor(self.keys[1], self.widths[1], b),
        ]


class Regroup(Keyed):
    def forward(self, a: Tensor, b: Tensor):
        return KeyedTensor.regroup(self.keyed(a, b), self.groups)


class RegroupAsDict(Keyed):
    def forward(self, a: Tensor, b: Tensor):
        return KeyedTensor.regroup_as_dict(self.keyed(a, b), self.groups, ["x", "y"])


class ToDictAndCat(Keyed):
    def forward(self, a: Tensor, b: Tensor):
        features: dict[str, Tensor] = {}
        for each in self.keyed(a, b):
            features.update(each.to_dict())
        return [torch.cat([features[key] for key in group], dim=1) for group in self.groups]


class RegroupKeyedTensor(Keyed):
    def forward(self, a: Tensor, b: Tensor):
        return torch.ops.fbgemm.regroup_keyed_tensor([a, b], self.keys, self.widths, self.groups)


class PlannedEachTime(Keyed):
    def forward(self, a: Tensor, b: Tensor):
        permutes, ins, outs, widths = torch.ops.fbgemm.kt_regroup_arguments(
            a, self.keys, self.widths, self.groups
        )
        return torch.ops.fbgemm.permute_multi_embedding([a, b], permutes, ins, outs, widths)


class Cached(Keyed):
    def __init__(self, groups):
        super().__init__(groups)
        self.regroup = KTRegroupAsDict(groups, ["x", "y"])
        self(A, B)

    def forward(self, a: Tensor, b: Tensor):
        return self.regroup(self.keyed(a, b))


@GUIDES
@pytest.mark.parametrize(
    "groups", [[["d", "a"], ["c", "b"]], [["b", "c", "b"], ["c", "a"]]], ids=["once", "repeats"]
)
@pytest.mark.parametrize(
    "model", [Regroup, RegroupAsDict, ToDictAndCat, RegroupKeyedTensor, PlannedEachTime, Cached]
)
def test_torchrec_spellings(model, groups, guide):
    unlike = UNLIKE + (
        OTHER_SHAPES if model in (Regroup, RegroupAsDict, ToDictAndCat) else [(A[:3], B)]
    )
    assert_one_node(rewrite(model(groups), SAMPLES, unlike, guide=guide), 2)


def test_regroup_module_scripted_before_its_first_call():
    model = Cached([["d", "a"], ["c", "b"]])
    model.regroup = KTRegroupAsDict(model.groups, ["x", "y"])
    original = torch.jit.script(model)
    for each in (original, recfuse.optimize(original)):
        with pytest.raises(RuntimeError):
            each(A, B)


def slices(self, a: Tensor, b: Tensor):
    return torch.cat([a[:, 3:11], b[:, :5], a.narrow(1, 0, 3), a[:, 1:2]], 1)


def casts_before(self, a: Tensor, b: Tensor):
    return torch.cat([a.half()[:, 2:4], b[:, 1:3].half()], 1)


def cast_after(self, a: Tensor, b: Tensor):
    return torch.cat([a[:, 2:9], b[:, 1:3]], -1).to(torch.bfloat16)


def chained(self, a: Tensor, b: Tensor):
    first = torch.cat([b[:, 2:6], a[:, 0:9]], 1)
    return torch.cat([first[:, 3:7], first[:, 0:2]], 1)


@GUIDES
@pytest.mark.parametrize("model", [slices, casts_before, cast_after, chained])
def test_slices_and_cat(model, guide):
    assert_one_node(rewrite(model, SAMPLES, UNLIKE + OTHER_SHAPES, guide=guide), 1)


def tiled(self, a: Tensor, b: Tensor):
    return torch.cat([a.tile(b.size(0), 1)[:, 2:5], b], 1)


def expanded(self, a: Tensor, b: Tensor):
    return torch.cat([b[:, 1:], a.expand(b.size(0), -1)], 1)


@pytest.mark.parametrize("model", [tiled, expanded])
def test_one_row_is_broadcast(model):
    result = rewrite(
        model,
        [(A[:1], B), (A[:1], B[:1])],
        [*UNLIKE, *OTHER_SHAPES, (A[:1], B[:0]), (A[:2], B[:1])],
    )
    assert_one_node(result, 1)


def test_identity_is_removed():
    def model(self, a: Tensor, b: Tensor):
        return torch.cat(a.split([3, 8], 1), 1) * 2

    ops = rewrite(model, SAMPLES, UNLIKE + OTHER_SHAPES).ops
    assert set(ops) == {"aten::mul"}


def test_identity_that_is_returned_or_written_stays_a_copy():
    def returned(self, a: Tensor, b: Tensor):
        return torch.cat(a.split([3, 8], 1), 1)

    def written(self, a: Tensor, b: Tensor):
        return torch.cat(a.split([3, 8], 1), 1).add_(1).sum(1)

    assert rewrite(returned, SAMPLES).module(A, B).data_ptr() != A.data_ptr()
    assert rewrite(written, SAMPLES).ops["recfuse::regroup_1"] == 1


def test_write_between_two_cats_is_not_crossed():
    def model(self, a: Tensor, b: Tensor):
        first = torch.cat([b[:, 2:6], a[:, 0:9]], 1)
        a.mul_(2)
        return torch.cat([first[:, 3:7], a[:, 0:2]], 1)

    assert rewrite(model, SAMPLES, UNLIKE[:7]).ops["recfuse::regroup_1"] == 2


def test_split_whose_strides_are_read_stays():
    def model(self, a: Tensor, b: Tensor):
        x, y = torch.cat([a[:, 1:3], b], 1).split([3, 5], 1)
        return x.stride(0), y

    assert rewrite(model, SAMPLES, UNLIKE).declined("strides are read")


def test_view_of_a_piece_still_refuses_its_strides():
    def model(self, a: Tensor, b: Tensor):
        x, y = torch.cat([a[:, 1:3], b], 1).split([3, 5], 1)
        return x.view(-1) if len(a) > 2 else x.view(-1, 3, 1), y

    result = rewrite(model, SAMPLES, UNLIKE)
    assert result.declined("viewed")
    assert result.raised > 0


def test_unknown_width_is_left_with_a_remark():
    def model(self, a: Tensor, b: Tensor):
        return torch.cat([a[:, 1:3], b @ b.t()], 1)

    result = rewrite(model, SAMPLES, UNLIKE)
    assert result.declined("width of piece 1")
    assert result.ops["aten::cat"] == 1


def by_request_keys(self, a: Tensor, b: Tensor, keys: list[list[str]]):
    return torch.ops.fbgemm.regroup_keyed_tensor(
        [a, b], keys, [[3, 8], [5, 1]], [["d", "a"], ["b"]]
    )


def test_keys_of_the_request_in_another_order():
    orders = [
        KEYS,
        [["b", "a"], ["c", "d"]],
        [["d", "c"], ["a", "b"]],
        [["a", "b"], ["c", "x"]],
        KEYS,
    ]
    requests = [(A, B, keys) for keys in orders]
    assert (
        rewrite(by_request_keys, requests[:1], requests, guide=False).ops[
            "recfuse::regroup_by_keys"
        ]
        == 1
    )
    guided = rewrite(by_request_keys, requests[:1], requests)
    assert guided.ops["recfuse::regroup_2"] == 1


def test_torchrec_regroup_with_keys_of_the_request():
    def model(self, a: Tensor, b: Tensor, first: list[str], second: list[str]):
        return KeyedTensor.regroup(
            [KeyedTensor(first, [3, 8], a), KeyedTensor(second, [5, 1], b)],
            [["d", "a"], ["c", "b"]],
        )

    assert_one_node(
        rewrite(
            model, [(A, B, *KEYS)], [(A, B, ["b", "c"], ["d", "a"]), (A, B, ["a"], ["c", "d"])]
        ),
        2,
    )
