"""The other ops: each small model as it is, against its own rewrite, both in the interpreter."""

import random
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor

import recfuse
from tools.bench.settings import Settings
from tools.bench.timing import heading, micros, race, ratio, row, served, stock
from tools.models.workloads import jagged, names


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


def small_ops(settings: Settings) -> None:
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
    for label, module, request in cases[::4] if settings.quick else cases:
        fused = recfuse.Predictor(torch.jit.script(module), [request], engine="interpreter")
        times = race(
            {"stock": served(stock(module), *request), "recfuse": served(fused, *request)},
            settings.seconds,
        )
        row(
            label,
            micros(times["stock"]),
            micros(times["recfuse"]),
            ratio(times["stock"], times["recfuse"]),
        )
