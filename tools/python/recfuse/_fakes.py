"""Shapes for tracing the ops whose result sizes depend on data. Meta kernels cover the others."""

import functools
from typing import Any

import torch
from torch import Tensor

import recfuse._library  # noqa: F401 - it defines the ops


def _fake(name: str, *arguments: Any, **named: Any) -> list[Tensor]:
    results, unsized = getattr(torch.ops.recfuse_outline, name)(*arguments, **named)
    size = torch.library.get_ctx().new_dynamic_size() if unsized else 0
    return [
        each.new_empty([size, *each.shape[1:]]) if i in unsized else each
        for i, each in enumerate(results)
    ]


for _name in ("gather_ranges", "permute_jagged", "quantized_lookup"):
    torch.library.register_fake(f"recfuse::{_name}", functools.partial(_fake, _name))
