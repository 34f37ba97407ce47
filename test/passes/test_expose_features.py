"""Quantized sequences and tiled features, as TorchRec and FBGEMM's own modules spell them."""

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from torch import Tensor, nn

import recfuse
from support.answers import assert_equal, ops_run_by
from support.quantized import ROWS, fbgemm_calls, quantized_tables
from support.rewriting import jagged, rewrite
from support.steps import no_fallback

ROW_TYPES = [SparseType[name] for name in ("INT8", "INT4", "INT2", "FP16", "FP32")]


class Histories(nn.Module):
    def __init__(self, row_type=SparseType.INT8, kind="sum", flips=False, by_sizes=False):
        super().__init__()
        width = 24 if row_type == SparseType.INT2 else 20
        self.tables = quantized_tables([(width, row_type)] * 2, pooling_mode=PoolingMode.NONE)
        self.kind, self.flips, self.by_sizes = kind, flips, by_sizes

    def forward(self, item_n: Tensor, item: Tensor, clicks_n: Tensor, clicks: Tensor):
        counts = torch.cat([item_n, clicks_n])
        ends = torch.ops.fbgemm.asynchronous_complete_cumsum(counts)
        rows = self.tables(torch.cat([item, clicks]).int(), ends.int())
        grid = counts.view(2, -1)
        totals: list[int] = (grid.flip(0) if self.flips else grid).sum(1).tolist()
        if self.by_sizes:
            totals = [item.numel(), clicks.size()[0]]
        parts, each = rows.split(totals), grid.unbind(0)
        query = torch.segment_reduce(parts[0], self.kind, lengths=each[0])
        ends = torch.ops.fbgemm.asynchronous_complete_cumsum(each[1])
        past = torch.ops.fbgemm.jagged_to_padded_dense(
            parts[1], [ends], [int(each[1].max().item())], 0.5
        )
        return past * query.unsqueeze(1), self.tables.bounds_check_warning.clone()


def histories(batch):
    return (*jagged(batch), *jagged(batch, longest=9))


def with_last_id(request, value):
    return (*request[:3], torch.cat([request[3][:-1], torch.tensor([value])]))


@pytest.mark.parametrize("row_type", ROW_TYPES)
@pytest.mark.parametrize("kind", ["sum", "mean", "max"])
def test_sequences_go_from_their_table_into_the_program(row_type, kind):
    samples = [histories(5), histories(9)]
    odd = [with_last_id(samples[1], value) for value in (ROWS, -1, 2**32, -7)]
    result = rewrite(Histories(row_type, kind=kind), samples, [histories(70), *odd], exact=False)
    assert result.fired("expose_features") and len(result.report["programs"]) == 1
    assert not result.ops["recfuse::table_rows"] and not result.ops["prim::tolist"]
    with no_fallback(), fbgemm_calls() as calls:
        result.module(*histories(33))
    assert calls == []


def test_rows_may_be_split_by_the_sizes_of_their_ids():
    result = rewrite(
        Histories(by_sizes=True), [histories(5), histories(9)], [histories(70)], exact=False
    )
    assert result.fired("expose_features")
    with no_fallback(), fbgemm_calls() as calls:
        result.module(*histories(33))
    assert calls == []


@pytest.mark.parametrize("engine", ["static", "interpreter"])
def test_count_of_repairs_goes_back_to_zero(engine):
    model, good = torch.jit.script(Histories().eval()), histories(9)
    served = recfuse.Predictor(model, [histories(5), good], engine=engine)
    assert [int(served(*each)[1]) for each in (with_last_id(good, ROWS), good)] == [1, 0]


def test_lengths_that_leave_ids_over_go_to_the_general_path():
    item_n, item, clicks_n, clicks = good = histories(6)
    moved = (item_n, torch.cat([item, clicks[:2]]), clicks_n, clicks[2:])
    result = rewrite(Histories(), [good, histories(4)], [moved], exact=False)
    with fbgemm_calls() as calls:
        result.module(*moved)
    assert calls


def test_rows_that_are_split_elsewhere_stay_together_but_keep_their_shape():
    lengths = torch.tensor([2, 1, 3])
    samples = [(lengths, torch.randint(ROWS, (6,)), lengths.flip(0), torch.randint(ROWS, (6,)))]
    result = rewrite(Histories(flips=True), samples, [histories(4)], exact=False)
    assert not result.fired("expose_features") and result.ops["prim::tolist"]
    assert "fbgemm::jagged_to_padded_dense" not in ops_run_by(result.module, *samples[0])


def test_updated_rows_reach_a_sequence():
    model, request = torch.jit.script(Histories().eval()), histories(9)
    fast = recfuse.optimize(model, [histories(5), request])
    before = fast(*request)[0]
    for each in (model, fast):
        each.tables.weights_host.fill_(56)
    assert_equal(fast(*request), model(*request), exact=False)
    assert not before.equal(fast(*request)[0])


@pytest.mark.parametrize(
    ("rows", "ids", "width", "message"),
    [
        (torch.zeros(3, 8, dtype=torch.uint8), torch.tensor([3]), 4, "not in its table"),
        (torch.zeros(3, 8, dtype=torch.uint8), torch.tensor([0]), 5, "no matrix of bytes"),
        (torch.zeros(3, 8, dtype=torch.uint8), torch.tensor([0.0]), 4, "no vector of int32"),
    ],
)
def test_table_rows_refuses_bad_arguments(rows, ids, width, message):
    with pytest.raises((RuntimeError, IndexError), match=message):
        torch.ops.recfuse.table_rows(rows, ids, width, 2)


class Tiled(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = quantized_tables([(16, SparseType.INT8), (8, SparseType.INT4)] * 2)
        self.experts = nn.ModuleList(nn.Linear(48, 24) for _ in range(3))

    def forward(self, n: int, user_n: Tensor, user: Tensor, item_n: Tensor, item: Tensor):
        ids = torch.cat([user.tile(n), item, user.tile(n), item])
        counts = torch.cat([user_n.tile(n), item_n, user_n.tile(n), item_n])
        ends = torch.ops.fbgemm.asynchronous_complete_cumsum(counts)
        joined = self.tables(ids.int(), ends.int())
        return torch.stack([expert(joined).tanh() for expert in self.experts], 1).sum(1)


def tiled(batch, users=1):
    return batch, *jagged(users), *jagged(batch * users)


def test_tiled_features_are_looked_up_and_multiplied_once():
    unlike = [tiled(1), tiled(0), tiled(3, users=2), with_last_id(tiled(5)[1:], ROWS)]
    unlike[-1] = (5, *unlike[-1])
    result = rewrite(Tiled(), [tiled(4), tiled(9)], unlike, exact=False)
    assert "aten::tile" not in ops_run_by(result.module, *tiled(20))
    assert any("repeated columns" in each["message"] for each in result.report["remarks"])


class Permuted(nn.Module):
    def __init__(self, reshapes):
        super().__init__()
        self.register_buffer("order", torch.tensor([1, 0], dtype=torch.int32))
        self.reshapes = reshapes

    def forward(self, a_n: Tensor, a: Tensor, b_n: Tensor, b: Tensor):
        lengths, ids = torch.cat([a_n, b_n]).view(2, -1), torch.cat([a, b])
        grid, ids, _ = torch.ops.fbgemm.permute_2D_sparse_data(self.order, lengths, ids)
        first, second = grid.view(-1), grid.view(-1)
        if self.reshapes:
            first.unsqueeze_(0)
        return first + 1, second + 1, ids[0 : b.numel()] + 1


@pytest.mark.parametrize("reshapes", [False, True])
def test_permute_becomes_a_cat_unless_its_lengths_are_reshaped(reshapes):
    result = rewrite(Permuted(reshapes), [histories(5), histories(3)], static=False)
    assert result.fired("expose_features") != reshapes
