"""Shapes for tracing the ops whose result sizes depend on data. Meta kernels cover the others."""

from typing import Any

import torch
from torch import Tensor

from recfuse._library import ops

_SEGMENTS = 1


def _fields(plan: str) -> list[int]:
    return [int(field) for field in plan.split()[1:]]


def _offsets(scan: list[int], lengths: Tensor) -> list[Tensor]:
    """`scan` is a plan's optional scan: a flag, and then the scan's own fields."""
    return list(ops.offsets(" ".join(["v1 1", *map(str, scan[1:])]), [lengths])) if scan[0] else []


def _permute_jagged(
    plan: str,
    order: Tensor,
    lengths: list[Tensor],
    values: list[Tensor],
    weights: list[Tensor],
    size: Any = None,
) -> list[Tensor]:
    layout, keys, flat, weighted, size_is_input_size, *scan = _fields(plan)
    unknown_size = torch.library.get_ctx().new_dynamic_size
    joined_lengths, joined_values = (torch.cat(parts) for parts in (lengths, values))
    shape: list[Any] = [order.numel()]
    if layout != _SEGMENTS:
        shape.append(joined_lengths.numel() // keys if keys else joined_lengths.size(1))
    permuted = joined_lengths.new_empty(shape)
    permuted = permuted.flatten().clone() if flat else permuted
    size = joined_values.numel() if size_is_input_size else unknown_size() if size is None else size
    moved = [joined_values, torch.cat(weights)] if weighted else [joined_values]
    return [permuted, *(each.new_empty([size]) for each in moved), *_offsets(scan, permuted)]


def _gather_ranges(plan: str, data: Tensor, ranges: Tensor, max_length: Any = None) -> list[Tensor]:
    cast, *scan = _fields(plan)
    lengths = ranges.new_empty([ranges.size(0)])
    values = data.new_empty([torch.library.get_ctx().new_dynamic_size()])
    return [
        values,
        lengths if cast < 0 else torch.ops.aten.to.dtype(lengths, cast),
        *_offsets(scan, lengths),
    ]


torch.library.register_fake("recfuse::permute_jagged", _permute_jagged)
torch.library.register_fake("recfuse::gather_ranges", _gather_ranges)
