"""Requests of one row, or with a history of one, made from a larger one."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

Sample = tuple[Any, ...]


def _are_integers(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.dtype in (torch.int32, torch.int64)


def first_row(sample: Sample, batch: int) -> Sample:
    """A vector has its rows feature by feature, as TorchRec's lengths do."""
    leaves, spec = pytree.tree_flatten(sample)
    lengths = [
        each
        for each in leaves
        if _are_integers(each)
        and each.dim() == 1
        and len(each) % batch == 0
        and bool((each >= 0).all())
    ]

    def shrunk(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.dim() == 0:
            return leaf
        own = next((each for each in lengths if each is not leaf and each.sum() == len(leaf)), None)
        if own is not None and len(leaf) != batch:
            return leaf[(torch.arange(len(own)) % batch == 0).repeat_interleave(own)]
        if len(leaf) == batch + 1 and _are_integers(leaf):
            return leaf[:2].clone()
        return leaf[::batch].clone() if len(leaf) % batch == 0 else leaf

    return pytree.tree_unflatten(list(map(shrunk, leaves)), spec)


def first_position(sample: Sample, d: int, width: int) -> Sample:
    def shrunk(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.shape[d : d + 1] == (width,):
            return leaf.narrow(d, 0, 1).clone(memory_format=torch.contiguous_format)
        is_length = _are_integers(leaf) and leaf.numel() > 0 and leaf.max() <= width
        return leaf.clamp_max(1) if is_length else leaf

    return pytree.tree_map(shrunk, sample)


def small_requests(
    sample: Sample, batches: set[int], widths: set[tuple[int, int]]
) -> Iterator[Sample]:
    """A width comes with its dimension. These are guesses, which the model may refuse."""
    for request in (sample, *(first_position(sample, *width) for width in sorted(widths))):
        if request is not sample:
            yield request
        yield from (first_row(request, batch) for batch in sorted(batches))
