"""What the GPU benchmark times: each kernel, beside torch's own ops and FBGEMM's."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tools.bench.layouts import Layout

Way = Callable[[], list[Tensor]]
IDS_PER_BAG = 10


@dataclass
class Task:
    name: str
    # What must be read and written.
    moved_bytes: int
    # The first is recfuse's, and the second gives the right answer.
    ways: dict[str, Way]
    # A CUDA graph cannot hold it.
    reads_back: bool = False


def bytes_of(*tensors: Tensor) -> int:
    return sum(each.nbytes for each in tensors)


def fbgemm_for(device: str) -> Any:
    """Its ops, if it is installed and runs there."""
    if not find_spec("fbgemm_gpu"):
        return None
    is_cpu_only = import_module("fbgemm_gpu").__variant__ == "cpu"
    return None if is_cpu_only and device != "cpu" else torch.ops.fbgemm


def regroup(batch: int, layout: Layout, device: str) -> Task:
    inputs = layout.inputs(batch, device)
    plan, half = layout.plan(), layout.features // 2
    columns = (
        torch.arange(layout.features * layout.width)
        .view(-1, layout.width)[layout.order]
        .flatten()
        .to(inputs[0].device)
    )

    def split_and_cat() -> list[Tensor]:
        pieces = [piece for each in inputs for piece in torch.split(each, layout.width, 1)]
        return [
            torch.cat([pieces[i] for i in group], 1)
            for group in (layout.order[:half], layout.order[half:])
        ]

    ways: dict[str, Way] = {
        "recfuse": lambda: torch.ops.recfuse.regroup.default(plan, inputs),
        "split + cat": split_and_cat,
        "cat, index_select, split": lambda: list(
            torch.split(torch.cat(inputs, 1).index_select(1, columns), layout.group_widths, 1)
        ),
    }
    if fbgemm := fbgemm_for(device):
        tables = layout.permute_tables(device)
        arguments = fbgemm.kt_regroup_arguments(
            inputs[0], layout.keys, layout.widths, layout.groups
        )
        ways["permute_multi_embedding"] = lambda: fbgemm.permute_multi_embedding(inputs, *arguments)
        ways["cat, permute, split"] = lambda: list(
            fbgemm.permute_pooled_embs(torch.cat(inputs, 1), *tables).split(layout.group_widths, 1)
        )
    return Task(f"regroup, {layout.features} features", 2 * bytes_of(*inputs), ways)


def table_batched(tables: list[Tensor], ids: Tensor, offsets: Tensor) -> Way:
    library = import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    lookup = library.DenseTableBatchedEmbeddingBagsCodegen(
        [tuple(table.shape) for table in tables], use_cpu=ids.is_cpu
    )
    return lambda: [lookup(ids, offsets)]


def lookup(batch: int, features: int, width: int, rows: int, device: str) -> Task:
    tables = [torch.randn(rows, width, device=device) for _ in range(features)]
    ids = torch.randint(rows, (features, batch * IDS_PER_BAG), device=device)
    lengths = torch.full((features, batch), IDS_PER_BAG, device=device)
    starts = torch.arange(features * batch + 1, device=device) * IDS_PER_BAG
    each = range(features)
    plan = " ".join(
        [
            f"v1 1 0 0 0 -1 -1 {features} 0 0 {features}",
            *(f"0 {i} {i} 0 0 1:f" for i in each),
            f"-1 0 {features}",
            *(f"{width} 1 1 0 -1" for _ in each),
            f"1 {features}",
            *(f"{i} 0 {width}" for i in each),
        ]
    )

    def bags_and_cat() -> list[Tensor]:
        pool = functional.embedding_bag
        return [torch.cat([pool(ids[i], tables[i], starts[:batch], mode="sum") for i in each], 1)]

    ways: dict[str, Way] = {
        "recfuse": lambda: torch.ops.recfuse.pooled_lookup(plan, tables, [ids.view(-1), lengths]),
        "embedding_bag, cat": bags_and_cat,
    }
    if fbgemm_for(device):
        ways["FBGEMM's table-batched bags"] = table_batched(tables, ids.view(-1), starts)
    rows_moved = ids.numel() + features * batch
    name = f"lookup, {features} features of width {width}"
    return Task(name, rows_moved * width * 4 + bytes_of(ids, lengths), ways)


def scan(count: int, device: str) -> Task:
    lengths = torch.randint(4, (count,), device=device)
    ways: dict[str, Way] = {
        "recfuse": lambda: torch.ops.recfuse.offsets("v1 1 0 0 -1 -1", [lengths]),
        "cumsum, pad": lambda: [functional.pad(lengths.cumsum(0), [1, 0])],
    }
    if fbgemm := fbgemm_for(device):
        ways["asynchronous_complete_cumsum"] = lambda: [
            fbgemm.asynchronous_complete_cumsum(lengths)
        ]
    return Task("scan", 2 * bytes_of(lengths), ways)


def permute(batch: int, keys: int, device: str) -> Task:
    lengths = torch.full((keys, batch), IDS_PER_BAG, device=device)
    values = torch.arange(keys * batch * IDS_PER_BAG, device=device)
    order = torch.randperm(keys, device=device).int()
    ways: dict[str, Way] = {
        "recfuse": lambda: torch.ops.recfuse.permute_jagged(
            "v1 0 0 0 0 1 0", order, [lengths], [values], []
        ),
        # It may take the keys to be equally long, which the others may not.
        "index_select": lambda: [
            lengths.index_select(0, order),
            values.view(keys, -1).index_select(0, order).view(-1),
        ],
    }
    if fbgemm := fbgemm_for(device):
        ways["permute_2D_sparse_data"] = lambda: fbgemm.permute_2D_sparse_data(
            order, lengths, values, None, len(values)
        )[:2]
    return Task(f"jagged permute, {keys} keys", 2 * bytes_of(lengths, values), ways)


def ranges(count: int, device: str) -> Task:
    data = torch.arange(count * IDS_PER_BAG, device=device)
    starts = torch.randperm(count, device=device) * IDS_PER_BAG
    pairs = torch.stack([starts, torch.full_like(starts, IDS_PER_BAG)], 1).view(count, 1, 2)

    def by_positions() -> list[Tensor]:
        lengths = pairs[:, 0, 1]
        shifts = (starts + lengths - lengths.cumsum(0)).repeat_interleave(lengths)
        return [data[shifts + torch.arange(len(shifts), device=device)], lengths]

    ways: dict[str, Way] = {
        "recfuse": lambda: torch.ops.recfuse.gather_ranges("v1 -1 0", data, pairs),
        "repeat_interleave, index": by_positions,
    }
    return Task("ranges", 2 * bytes_of(data) + bytes_of(pairs), ways, reads_back=True)
