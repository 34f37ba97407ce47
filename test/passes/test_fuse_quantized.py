"""The quantized lookup, against FBGEMM's own module and ops."""

import os
import subprocess
import sys

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, PoolingMode
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

import recfuse
from support.answers import assert_same_outcome, reloaded, run
from support.quantized import ROWS, fbgemm_calls, pruned, quantized_tables
from support.rewriting import jagged, rewrite

INT8, INT4, INT2 = SparseType.INT8, SparseType.INT4, SparseType.INT2
FP32, FP16, BF16 = SparseType.FP32, SparseType.FP16, SparseType.BF16
OP = "recfuse::quantized_lookup_1"


class Lookup(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, ids: Tensor, offsets: Tensor, weights: Tensor | None):
        return self.tables(ids, offsets, weights), self.tables.bounds_check_warning.clone()


def request(features, batch, dtype=torch.int32, weighted=False, longest=3):
    lengths, ids = jagged(features * batch, ROWS, dtype, longest)
    offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
    return ids, offsets, torch.randn(len(ids)) if weighted else None


def with_item(tensor, index, value):
    changed = tensor.clone()
    changed[index] = value
    return changed


def assert_fused(result, outputs=1):
    assert result.ops[f"recfuse::quantized_lookup_{outputs}"] == 1, result.report["remarks"]
    assert not [kind for kind in result.ops if kind.startswith(("fbgemm::", "prim::If"))]


def assert_kernel_gives_the_same_bits(model, requests):
    """Equal numbers would hide the sign of a zero, and FBGEMM's own op would prove nothing."""
    original = torch.jit.script(model.eval())
    module = recfuse.optimize(original, requests, check=False)
    for each in requests:
        expected = original(*each)[0]
        with fbgemm_calls() as calls:
            actual = module(*each)[0]
        assert not calls
        assert actual.dtype == expected.dtype
        known = ~expected.isnan()
        assert torch.equal(actual.isnan(), ~known)
        assert torch.equal(actual[known].view(torch.uint8), expected[known].view(torch.uint8))


@pytest.mark.parametrize("output", [FP32, FP16, BF16], ids=lambda each: f"to {each.value}")
@pytest.mark.parametrize("pooling", list(PoolingMode), ids=lambda each: each.name)
@pytest.mark.parametrize("row_type", [FP32, FP16, INT8, INT4, INT2], ids=lambda each: each.value)
def test_arithmetic(row_type, pooling, output):
    # Between them, these take every width of strip.
    step = row_type.align_size()
    widths = [256 - step] * 2 if pooling == PoolingMode.NONE else [step, 256 - step, 272]
    for dtype, alignment, weighted in ((torch.int32, 1, True), (torch.int64, 16, False)):
        tables = quantized_tables(
            [(width, row_type) for width in widths],
            pooling_mode=pooling,
            output_dtype=output,
            row_alignment=alignment,
        )
        requests = [request(len(widths), batch, dtype, weighted, 20) for batch in (5, 1)]
        requests[0][0][::4] = -1
        assert_kernel_gives_the_same_bits(Lookup(tables), requests)


@pytest.mark.parametrize("simd", ["portable", "avx2"])
def test_arithmetic_of_narrower_instruction_sets(simd):
    if simd == "avx2" and torch.ops.recfuse.simd() == "portable":
        pytest.skip("this processor lacks AVX2")
    chosen = "(test_arithmetic and not narrower and not fp16) or test_odd_numbers"
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", chosen]
    # With this, the oracle is FBGEMM's vector kernels too.
    environment = os.environ | {"RECFUSE_SIMD": simd, "TORCH_USE_RTLD_GLOBAL": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("output", [FP32, FP16], ids=lambda each: each.value)
def test_odd_numbers(output):
    tables = quantized_tables([(8, FP32), (8, FP16), (8, INT8), (16, INT4)], output_dtype=output)
    odd = torch.tensor([float("inf"), -float("inf"), float("nan"), -0.0, 6e4, 6e-8, 0.0, -6e4])
    for values, header in tables.split_embedding_weights():
        floats = values if header is None else header
        floats = floats.view(torch.float32 if floats.size(1) == 32 else torch.half)
        floats.copy_(odd[torch.randint(len(odd), floats.shape)])
    requests = [request(4, batch, weighted=True) for batch in (40, 3)]
    assert_kernel_gives_the_same_bits(Lookup(tables), requests)


def test_nan_as_bfloat16_is_what_fbgemm_makes_of_it():
    tables = quantized_tables([(8, FP16), (8, INT8)], output_dtype=BF16)
    for values, header in tables.split_embedding_weights():
        (values if header is None else header).view(torch.half)[::2, 0] = float("nan")
    assert_fused(rewrite(Lookup(tables), [request(2, 40)]))


def test_no_offsets_at_all_give_no_rows():
    class RefusesEmpty(Lookup):
        def forward(self, ids: Tensor, offsets: Tensor):
            pooled = self.tables(ids, offsets)
            if pooled.size(0) == 0:
                raise ValueError("an empty batch")
            return pooled

    tables = quantized_tables([(8, INT8), (8, INT8)], bounds_check_mode=BoundsCheckMode.NONE)
    nothing = torch.zeros(0, dtype=torch.int32)
    assert rewrite(RefusesEmpty(tables), [request(2, 3)[:2]], [(nothing, nothing)]).raised == 1


@pytest.mark.parametrize(
    "pooling", [PoolingMode.MEAN, PoolingMode.NONE], ids=lambda each: each.name
)
def test_threads_share_out_a_few_features(pooling):
    tables = quantized_tables([(64, INT8), (64, INT4)], pooling_mode=pooling)
    torch.set_num_threads(3)
    try:
        requests = [request(2, batch, weighted=True) for batch in (2001, 1)]
        assert_kernel_gives_the_same_bits(Lookup(tables), requests)
    finally:
        torch.set_num_threads(1)


def test_features_share_tables_in_any_order():
    tables = quantized_tables([(8, INT8), (16, INT4), (4, FP16)], feature_table_map=[2, 0, 1, 0])
    assert_kernel_gives_the_same_bits(Lookup(tables), [request(4, 6), request(4, 1)])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("by_array", [True, False], ids=["array", "hash"])
def test_pruned_ids(by_array, dtype):
    model = Lookup(pruned([(8, INT8), (8, INT4), (4, FP32)], by_array, dtype))
    samples = [request(3, batch, dtype) for batch in (9, 2)]
    assert_kernel_gives_the_same_bits(model, samples)
    ids, offsets, _ = samples[0]
    unlike = [
        (with_item(ids, 0, ROWS + 3), offsets, None),
        (with_item(ids, -1, -7), offsets, None),
        (ids, with_item(offsets, 4, 99), None),
        (ids.long(), offsets.int(), None),
        request(3, 0, dtype),
    ]
    assert_fused(rewrite(model, samples, unlike))


@pytest.mark.parametrize("pooling", [PoolingMode.SUM, PoolingMode.NONE], ids=lambda each: each.name)
@pytest.mark.parametrize("mode", ["FATAL", "WARNING", "IGNORE"])
def test_bad_requests_are_repaired_counted_or_refused_as_before(mode, pooling):
    tables = quantized_tables(
        [(8, INT8), (8, INT4)], bounds_check_mode=BoundsCheckMode[mode], pooling_mode=pooling
    )
    good = torch.tensor([1, 9, 0, 2, 3, 4]), torch.tensor([0, 2, 3, 3, 6]), torch.rand(6)
    ids, offsets, weights = good
    bad = [
        *((with_item(ids, 4, id), offsets, weights) for id in (ROWS, -2, 2**32 + 1, -(2**63))),
        *((ids, with_item(offsets, 2, offset), weights) for offset in (1, -1, 7)),
        (ids, with_item(offsets, 4, 5), weights),
        (ids.int() + 5, offsets, weights),
        (ids, offsets[:4], weights),
        (ids, offsets, weights[:5]),
        (ids, offsets, weights.half()),
        (ids.float(), offsets, weights),
        (ids.view(2, 3), offsets, weights),
        (ids[:0], offsets[:1], weights[:0]),
        (ids, offsets, None),
    ]
    # Each good request must also set the counter back.
    unlike = [each for one in bad for each in (one, good)]
    assert_fused(rewrite(Lookup(tables), [good], unlike))


def test_without_a_check_a_bad_id_raises():
    tables = quantized_tables([(8, INT8)] * 2, bounds_check_mode=BoundsCheckMode.NONE)
    ids, offsets, _ = good = request(2, 8)
    unlike = [(with_item(ids, place, id), offsets, None) for place in (0, -1) for id in (999, -2)]
    result = rewrite(Lookup(tables), [good], unlike)
    assert_fused(result)
    assert result.raised == len(unlike)


class Joined(nn.Module):
    """Two tensors for each key, as TorchRec's quantized collections take them."""

    between: torch.jit.Final[str]

    def __init__(self, between=""):
        super().__init__()
        self.between = between
        self.user = quantized_tables([(8, INT8), (8, INT4)])
        self.item = quantized_tables([(4, INT8), (8, FP16), (16, INT2)], output_dtype=FP16)
        self.order = torch.tensor([1, 0, 1], dtype=torch.int32)

    def forward(self, r: dict[str, Tensor]):
        dense = r["dense"]
        lengths = torch.cat([r["u0.lengths"], r["u1.lengths"]]).view(-1)
        ids = torch.cat([r["u0.ids"], r["u1.ids"]])
        user = self.user(ids, torch.ops.fbgemm.asynchronous_complete_cumsum(lengths).long())
        seen = dense
        if self.between == "raises":
            seen = dense @ dense.t()
        lengths, values, _ = torch.ops.fbgemm.permute_2D_sparse_data(
            self.order,
            torch.cat([r["i0.lengths"], r["i1.lengths"]]).view(2, -1),
            torch.cat([r["i0.ids"], r["i1.ids"]]),
        )
        item = self.item(values, torch.ops.fbgemm.asynchronous_complete_cumsum(lengths.view(-1)))
        if self.between == "reads":
            seen = self.item.bounds_check_warning.sum()
        if self.between == "writes":
            r["i0.ids"].zero_()
        both = torch.cat([dense, user.tile(dense.size(0), 1), item], 1)
        first = torch.cat([both[:, :19], both[:, 23:31]], 1)
        second = torch.cat([both[:, 31:], both[:, 5:9]], 1)
        warnings = [self.user.bounds_check_warning + 0, self.item.bounds_check_warning + 0]
        return first, second, seen, warnings, ids + 0 if self.between == "keeps ids" else None


def joined_request(batch, **changes):
    r = {"dense": torch.randn(batch, 3)}
    for key, bags in (("u0", 1), ("u1", 1), ("i0", batch), ("i1", batch)):
        r[f"{key}.lengths"] = torch.randint(1, 4, (bags,))
        r[f"{key}.ids"] = torch.randint(ROWS, (int(r[f"{key}.lengths"].sum()),))
    for name, change in changes.items():
        r[name.replace("_", ".")] = change(r)
    return (r,)


def odd_joined_requests():
    (straddling,) = joined_request(3)
    straddling["i1.ids"] = torch.cat([straddling["i0.ids"][-1:], straddling["i1.ids"]])
    straddling["i0.ids"] = straddling["i0.ids"][:-1]
    return [
        joined_request(0),
        (straddling,),
        joined_request(3, u1_ids=lambda r: r["u1.ids"] + ROWS),
        joined_request(3, i0_ids=lambda r: r["i0.ids"] + ROWS),
        joined_request(3, u0_ids=lambda r: r["u0.ids"] - 99, dense=lambda r: r["dense"].long()),
        joined_request(3, u0_ids=lambda r: r["u0.ids"] - 99, dense=lambda r: r["dense"][:2]),
        joined_request(3, u0_ids=lambda r: r["u0.ids"].repeat(2)),
        joined_request(3, i1_ids=lambda r: r["i1.ids"].repeat(2)),
        joined_request(3, i1_ids=lambda r: r["i1.ids"].repeat_interleave(2)[::2]),
        joined_request(3, i0_ids=lambda r: r["i0.ids"].int()),
        joined_request(3, i0_lengths=lambda r: r["i0.lengths"].int()),
        joined_request(3, dense=lambda r: r["dense"].double()),
    ]


def test_cats_permute_scans_and_regrouping_become_one_node():
    samples = [joined_request(4), joined_request(2)]
    result = rewrite(Joined(), samples, odd_joined_requests())
    assert_fused(result, outputs=2)
    assert not [kind for kind in result.ops if kind in ("aten::cat", "aten::tile", "aten::view")]
    assert_kernel_gives_the_same_bits(Joined(), samples)


@pytest.mark.parametrize(
    ("between", "nodes", "obstacle"),
    [("raises", 2, "aten::t"), ("reads", 2, "aten::sum"), ("writes", 2, "aten::zero_")],
)
def test_check_does_not_move_past_what_could_tell(between, nodes, obstacle):
    result = rewrite(Joined(between), [joined_request(4), joined_request(2)], odd_joined_requests())
    assert sum(count for kind, count in result.ops.items() if "quantized_lookup" in kind) == nodes
    assert result.declined(obstacle)


def test_cat_whose_repairs_are_read_stays():
    samples = [joined_request(4), joined_request(2)]
    result = rewrite(Joined("keeps ids"), samples, odd_joined_requests())
    assert_fused(result, outputs=2)
    assert result.ops["aten::cat"] == 1


class OneColumn(Lookup):
    def forward(self, ids: Tensor, offsets: Tensor, weights: Tensor | None):
        rows = self.tables(torch.cat([ids]), offsets, weights)
        return torch.cat([rows[:, :8], rows[:, :8]], 1)


@pytest.mark.parametrize("mode", ["FATAL", "WARNING"])
def test_unread_feature_is_still_checked_and_a_copy_takes_the_repairs(mode):
    tables = quantized_tables([(8, INT8)] * 2, bounds_check_mode=BoundsCheckMode[mode])
    ids, offsets, _ = good = request(2, 8)
    result = rewrite(OneColumn(tables), [good], [(with_item(ids, -1, ROWS), offsets, None)])
    assert_fused(result)
    assert result.raised == (mode == "FATAL")


class Unread(Lookup):
    def forward(self, ids: Tensor, offsets: Tensor, weights: Tensor | None):
        return [ids, self.tables(ids, offsets, weights)][0] + 1


def test_unread_result_still_repairs():
    ids, offsets, _ = good = request(2, 8)
    bad = with_item(ids, -1, 999), offsets, None
    assert rewrite(Unread(quantized_tables([(8, INT8)] * 2)), [good], [bad]).ops[OP] == 1


@pytest.mark.parametrize(
    ("specs", "options", "reason"),
    [
        ([(8, SparseType.FP8)], {}, "its rows are not"),
        ([(1, FP32)], {}, "one column"),
        (
            [(8, INT8)],
            {"output_dtype": INT8, "pooling_mode": PoolingMode.NONE},
            "its result is not",
        ),
    ],
)
def test_what_the_kernel_lacks_stays(specs, options, reason):
    result = rewrite(Lookup(quantized_tables(specs, **options)), [request(1, 4)], [request(1, 0)])
    assert not result.fired("fuse_quantized_lookups")
    assert result.declined(reason)
    assert result.declined("a bounds check stays")


def test_tables_are_read_in_place_and_other_paths_keep_fbgemm():
    model = torch.jit.script(Lookup(quantized_tables([(8, INT8)])).eval())
    sample = request(1, 4)
    module = recfuse.optimize(model, [sample])
    assert str(module.inlined_graph).count("fbgemm::int_nbit_split") == 2  # a GPU, any request
    model.tables.weights_host.copy_(quantized_tables([(8, INT8)]).weights_host)
    assert_same_outcome(run(module, sample), run(model, sample))


def test_op_is_planned_and_can_be_traced():
    model = torch.jit.script(Lookup(quantized_tables([(8, INT8), (8, INT4)])).eval())
    ids, offsets, _ = sample = request(2, 5)
    module = reloaded(recfuse.optimize(model, [sample]))
    ops = recfuse.profile(module, module, inputs=[sample], engine="static", seconds=0)["models"][1][
        "ops"
    ]
    assert [op["mode"] for op in ops if op["kind"] == OP] == ["out variant"]
    plan = module.graph.findNode(OP).inputsAt(0).toIValue()
    real = [model.tables.weights_host], [ids, offsets], [model.tables.bounds_check_warning]
    with FakeTensorMode() as fake:
        lists = [[fake.from_tensor(tensor) for tensor in each] for each in real]
        (result,) = torch.ops.recfuse.quantized_lookup(plan, *lists, [])
    assert (result.shape, result.dtype) == ((5, 16), torch.float32)
