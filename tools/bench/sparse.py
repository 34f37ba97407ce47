"""The other ops: each small model as it is, against its own rewrite, both in the interpreter."""

import random
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor

import recfuse
from tools.bench.layouts import Layout
from tools.bench.timing import heading, micros, race, ratio, row, served, stock
from tools.workloads import jagged, names


class CastAndScan(nn.Module):
    def forward(self, lengths: Tensor) -> Any:
        return torch.ops.fbgemm.asynchronous_complete_cumsum(lengths.to(torch.int64))


class PermuteKeys(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.keys, self.order = names(count), random.Random(0).sample(range(count), count)

    def forward(self, lengths: Tensor, values: Tensor) -> Any:
        result = KeyedJaggedTensor(self.keys, values, lengths=lengths).permute(self.order)
        return result.lengths(), result.values()


class PermuteKernel(nn.Module):
    def forward(self, order: Tensor, lengths: Tensor, values: Tensor) -> Any:
        return torch.ops.fbgemm.permute_2D_sparse_data(order, lengths, values)


class RangeChain(nn.Module):
    def forward(self, data: Tensor, ranges: Tensor) -> Any:
        values, lengths = torch.ops.fb.gather_ranges(data, torch.ops.fb.clip_ranges(ranges, 6))
        return values, torch.ops.fb.lengths_to_offsets(lengths.to(torch.int64), True)


def ranges_request(rows: int) -> tuple[Tensor, Tensor]:
    ranges = torch.stack([torch.randint(0, 9990, (rows, 1)), torch.randint(0, 10, (rows, 1))], 2)
    return torch.arange(10_000), ranges.int()


def small_ops(seconds: float, quick: bool) -> None:
    torch.ops.load_library(str(recfuse.fb_library_path()))
    lengths, values = jagged(500 * 32, torch.int32)
    cases: list[tuple[str, nn.Module, tuple[Tensor, ...]]] = [
        *(
            (
                f"int32 lengths to int64 offsets, {count:,}",
                CastAndScan(),
                (jagged(count, torch.int32)[0],),
            )
            for count in (32, 4096, 65_536, 1 << 20)
        ),
        ("KeyedJaggedTensor.permute, 500 keys, batch 32", PermuteKeys(500), (lengths, values)),
        (
            "permute_2D_sparse_data, the same",
            PermuteKernel(),
            (torch.randperm(500).int(), lengths.view(500, 32), values),
        ),
        *(
            (f"clip, gather, cast and scan, {rows:,} ranges", RangeChain(), ranges_request(rows))
            for rows in (32, 512, 4096)
        ),
    ]
    heading("Offsets, jagged permutes and ranges", "case", "stock µs", "recfuse µs", "speed-up")
    for label, module, request in cases[::4] if quick else cases:
        fused = recfuse.Predictor(torch.jit.script(module), [request], engine="interpreter")
        times = race(
            {"stock": served(stock(module), *request), "recfuse": served(fused, *request)}, seconds
        )
        row(
            label,
            micros(times["stock"]),
            micros(times["recfuse"]),
            ratio(times["stock"], times["recfuse"]),
        )


class Bags(nn.Module):
    def __init__(self, layout: Layout, rows: int) -> None:
        super().__init__()
        self.keys, self.groups = names(layout.features), layout.groups
        self.tables = EmbeddingBagCollection(
            [
                EmbeddingBagConfig(rows, layout.width, f"t_{key}", feature_names=[key])
                for key in self.keys
            ]
        )

    def forward(self, requests: list[tuple[Tensor, Tensor]]) -> list[list[Tensor]]:
        return [
            KeyedTensor.regroup(
                [self.tables(KeyedJaggedTensor(self.keys, values, lengths=lengths))], self.groups
            )
            for lengths, values in requests
        ]


class TableBatched(nn.Module):
    """FBGEMM's inference op on float32 tables, without its bounds check, and then our regroup."""

    def __init__(self, layout: Layout, rows: int) -> None:
        super().__init__()
        specs = [
            ("", rows, layout.width, SparseType.FP32, EmbeddingLocation.HOST)
        ] * layout.features
        self.tables = IntNBitTableBatchedEmbeddingBagsCodegen(
            specs,
            device="cpu",
            output_dtype=SparseType.FP32,
            bounds_check_mode=BoundsCheckMode.NONE,
        )
        self.tables.initialize_weights()
        self.tables.weights_host.fill_(60)  # touches each page, and makes a normal float
        self.plan = torch.ops.recfuse.regroup_plan(
            [names(layout.features)], [[layout.width] * layout.features], layout.groups
        )

    def forward(self, requests: list[tuple[Tensor, Tensor]]) -> list[list[Tensor]]:
        return [
            torch.ops.recfuse.regroup(
                self.plan,
                [self.tables(values, torch.ops.fbgemm.asynchronous_complete_cumsum(lengths))],
            )
            for lengths, values in requests
        ]


def lookups(seconds: float, quick: bool) -> None:
    heading(
        "Grouped lookup, 40 tables of width 64",
        "tables, MB",
        "batch",
        "ids per bag",
        "table-batched + regroup µs",
        "recfuse µs",
        "speed-up",
    )
    layout = Layout(40, 64)
    for rows in [100] if quick else [1000, 125_000]:
        # A call serves several requests, whose rows do not all fit in the cache.
        count = 2 if quick else 8

        def requests(
            batch: int, longest: int, rows: int = rows, count: int = count
        ) -> list[tuple[Tensor, Tensor]]:
            lengths = [
                torch.randint(0, longest + 1, (layout.features * batch,), dtype=torch.int32)
                for _ in range(count)
            ]
            return [
                (each, torch.randint(0, rows, (int(each.sum()),), dtype=torch.int32))
                for each in lengths
            ]

        fused = recfuse.Predictor(
            torch.jit.script(Bags(layout, rows)), [(requests(2, 3),)], engine="interpreter"
        )
        batched = stock(TableBatched(layout, rows))
        for batch, longest in [(32, 3)] if quick else [(32, 3), (512, 3), (32, 40), (512, 40)]:
            request = requests(batch, longest)
            times = race(
                {"stock": served(batched, request), "recfuse": served(fused, request)}, seconds
            )
            row(
                f"{40 * rows * 64 * 4 / 1e6:,.0f}",
                batch,
                f"0 to {longest}",
                micros(times["stock"] / count),
                micros(times["recfuse"] / count),
                ratio(times["stock"], times["recfuse"]),
            )
