"""The rewrite of FBGEMM's inference module, against its bare ops. All run in the interpreter."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from torch import Tensor, nn

import recfuse
from tools.bench.lineup import TOLERANCE
from tools.bench.settings import BATCHES, Settings
from tools.bench.table_batched import BareOps, empty_tables
from tools.bench.timing import Contender, fastest, heading, micros, race, ratio, row, served, stock
from tools.models.workloads import Arguments

# As TorchRec's quantize_inference_model lays rows out.
ROW_ALIGNMENT = 16
# The rows of this many ids are far more than a cache holds.
IDS_PER_CYCLE = 4_000_000
FBGEMM, PER_TABLE = "FBGEMM's ops", "byte_rowwise_offsets + cat"


@dataclass(frozen=True)
class Lookup:
    tables: int = 80
    width: int = 32
    rows: int = 1000
    fewest_ids: int = 0
    most_ids: int = 3
    row_type: SparseType = SparseType.INT8
    pooling: PoolingMode = PoolingMode.SUM
    weighted: bool = False
    batches: Sequence[int] = BATCHES
    out_of_cache: bool = False

    def request(self, batch: int) -> Arguments:
        lengths = torch.randint(self.fewest_ids, self.most_ids + 1, (self.tables * batch,))
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths.int())
        ids = torch.randint(0, self.rows, (int(offsets[-1]),), dtype=torch.int32)
        return (ids, offsets, torch.rand(len(ids))) if self.weighted else (ids, offsets)

    def requests(self, batch: int) -> list[Arguments]:
        first = self.request(batch)
        more = IDS_PER_CYCLE // len(first[0]) if self.out_of_cache else 0
        return [first, *(self.request(batch) for _ in range(more))]

    def cells(self) -> tuple[str, ...]:
        return (
            self.row_type.value,
            "weighted sum" if self.weighted else self.pooling.name.lower(),
            f"{self.tables} x {self.width} x {self.rows:,}",
            " to ".join(map(str, sorted({self.fewest_ids, self.most_ids}))),
        )


LOOKUPS = [
    Lookup(),
    Lookup(tables=26, width=16, fewest_ids=1, most_ids=1),
    *(
        Lookup(row_type=each)
        for each in (SparseType.INT4, SparseType.INT2, SparseType.FP16, SparseType.FP32)
    ),
    Lookup(weighted=True),
    Lookup(pooling=PoolingMode.MEAN),
    Lookup(pooling=PoolingMode.NONE),
    Lookup(tables=26, width=64, rows=500_000, most_ids=40, batches=(32, 512), out_of_cache=True),
]


def random_tables(lookup: Lookup) -> Any:
    tables = empty_tables(
        lookup.tables,
        lookup.rows,
        lookup.width,
        lookup.row_type,
        pooling_mode=lookup.pooling,
        row_alignment=ROW_ALIGNMENT,
    )
    for values, header in tables.split_embedding_weights():
        if header is None:
            values.view(lookup.row_type.as_dtype()).normal_(0, 0.1)
        else:
            values.random_()
            span = torch.empty(lookup.rows, 1).uniform_(0.2, 1)
            scale, bias = span / (2 ** lookup.row_type.bit_rate() - 1), -span / 2
            header.copy_(torch.cat([scale, bias], 1).half().view(torch.uint8))
    return tables


class Unweighted(nn.Module):
    def __init__(self, tables: Any) -> None:
        super().__init__()
        self.tables = tables

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        return self.tables(ids, offsets)


class Weighted(nn.Module):
    def __init__(self, tables: Any) -> None:
        super().__init__()
        self.tables = tables

    def forward(self, ids: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
        return self.tables(ids, offsets, weights)


class PerTable(nn.Module):
    """torch's own int8 op, on the same numbers. Its rows end with a float32 scale and bias."""

    def __init__(self, tables: Any) -> None:
        super().__init__()
        self.tables = [
            torch.cat([values, header.view(torch.half).float().view(torch.uint8)], 1)
            for values, header in tables.split_embedding_weights()
        ]

    def forward(self, ids: list[Tensor], offsets: list[Tensor]) -> Tensor:
        pooled = [
            torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
                table, ids[i], offsets[i], include_last_offset=True
            )
            for i, table in enumerate(self.tables)
        ]
        return torch.cat(pooled, 1)


def split_by_table(batch: int, ids: Tensor, offsets: Tensor) -> Arguments:
    bounds = offsets.unfold(0, batch + 1, batch)
    return [ids[each[0] : each[-1]] for each in bounds], [each - each[0] for each in bounds]


def cycling(
    predictor: recfuse.Predictor, requests: list[Arguments], turns: Iterator[int]
) -> Contender:
    """Contenders share `turns`, so that none is given the rows that another has just read."""
    if len(requests) == 1:
        return served(predictor, *requests[0])
    return lambda calls: [
        predictor.time(*requests[next(turns) % len(requests)], calls=1)[0] for _ in range(calls)
    ]


def measure(lookup: Lookup, seconds: float) -> None:
    torch.manual_seed(0)
    tables = random_tables(lookup)
    original = torch.jit.script((Weighted if lookup.weighted else Unweighted)(tables).eval())
    samples = [lookup.request(batch) for batch in (32, 1, 7)]
    predictors = {
        FBGEMM: stock(BareOps(tables)),
        "recfuse": recfuse.Predictor(original, samples, engine="interpreter"),
    }
    if lookup.out_of_cache:
        predictors[PER_TABLE] = stock(PerTable(tables))
    for batch in lookup.batches:
        requests, turns = lookup.requests(batch), itertools.count()
        expected = original(*requests[0])
        contenders = {}
        for way, predictor in predictors.items():
            own, tolerance = requests, 0.0
            if way == PER_TABLE:
                own, tolerance = [split_by_table(batch, *each) for each in requests], TOLERANCE
            require_answer(way, predictor(*own[0]), expected, tolerance)
            contenders[way] = cycling(predictor, own, turns)
        times = race(contenders, seconds)
        way, best = fastest(times, [FBGEMM, PER_TABLE])
        ours = times["recfuse"]
        row(*lookup.cells(), batch, way, micros(best), micros(ours), ratio(best, ours))


def require_answer(way: str, answer: Tensor, expected: Tensor, tolerance: float) -> None:
    """With no tolerance it compares bits, which tell the two zeros apart."""
    if not tolerance:
        answer, expected = answer.view(torch.int32), expected.view(torch.int32)
    torch.testing.assert_close(
        answer, expected, rtol=0, atol=tolerance, msg=lambda text: f"{way} is wrong. {text}"
    )


def quantized(settings: Settings) -> None:
    heading(
        "Quantized lookup",
        "rows",
        "pooling",
        "tables x width x rows",
        "ids per bag",
        "batch",
        "fastest stock way",
        "µs",
        "recfuse µs",
        "speed-up",
    )
    # Small, but it takes the path that has every contender.
    small = replace(LOOKUPS[-1], rows=100, batches=(512,))
    for lookup in [small] if settings.quick else LOOKUPS:
        measure(lookup, settings.seconds)
