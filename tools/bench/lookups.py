"""The grouped lookup in float32 tables, against FBGEMM's op and torch's. All run in the interpreter."""

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor

import recfuse
from tools.bench.layouts import Layout
from tools.bench.lineup import Lineup, print_failures
from tools.bench.settings import Settings
from tools.bench.table_batched import BareOps, empty_tables
from tools.bench.timing import fastest, heading, micros, ratio, row
from tools.bench.torchscript import frozen, in_cpp
from tools.models.workloads import names

STOCK_WAYS = ("table-batched + regroup", "frozen")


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
    """FBGEMM's bare op on a copy of the tables, without its bounds check, and then our regroup."""

    def __init__(self, layout: Layout, rows: int, bags: Bags) -> None:
        super().__init__()
        tables = empty_tables(
            layout.features,
            rows,
            layout.width,
            SparseType.FP32,
            bounds_check_mode=BoundsCheckMode.NONE,
        )
        tables.assign_embedding_weights(
            [(each.detach().view(torch.uint8), None) for each in bags.parameters()]
        )
        self.tables = BareOps(tables)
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


def random_requests(count: int, bags: int, longest: int, rows: int) -> list[tuple[Tensor, Tensor]]:
    lengths = [torch.randint(0, longest + 1, (bags,), dtype=torch.int32) for _ in range(count)]
    return [
        (each, torch.randint(0, rows, (int(each.sum()),), dtype=torch.int32)) for each in lengths
    ]


def measure(layout: Layout, rows: int, settings: Settings) -> Lineup:
    # A call serves several requests, whose rows do not all fit in the cache.
    count = 2 if settings.quick else 8
    bags = Bags(layout, rows)
    original, batched = torch.jit.script(bags), torch.jit.script(TableBatched(layout, rows, bags))
    samples = [(random_requests(count, layout.features * 2, 3, rows),)]
    megabytes = f"{layout.features * rows * layout.width * 4 / 1e6:,.0f}"
    makers = {
        STOCK_WAYS[0]: lambda: in_cpp(frozen(batched)),
        STOCK_WAYS[1]: lambda: in_cpp(frozen(original)),
        "recfuse": lambda: in_cpp(recfuse.optimize(original, samples, check=False)),
    }
    lineup = Lineup(f"{megabytes} MB", original, makers)
    for batch, longest in [(32, 3)] if settings.quick else [(32, 3), (512, 3), (32, 40), (512, 40)]:
        requests = random_requests(count, layout.features * batch, longest, rows)
        times = lineup.race(batch, (requests,), settings.seconds)
        (way, best), ours = fastest(times, STOCK_WAYS), times["recfuse"]
        cells = (way, micros(best / count), micros(ours / count), ratio(best, ours))
        row(megabytes, batch, f"0 to {longest}", *cells)
    return lineup


def lookups(settings: Settings) -> None:
    heading(
        "Grouped lookup, 40 tables of width 64",
        "tables, MB",
        "batch",
        "ids per bag",
        "fastest stock way",
        "µs",
        "recfuse µs",
        "speed-up",
    )
    sizes = [100] if settings.quick else [1000, 125_000]
    print_failures([measure(Layout(40, 64), rows, settings) for rows in sizes])
