"""A graph for one batch size has that number written into its calls.

The passes would take it for a width. So it is read from the request again, which changes no value.
"""

from collections import Counter
from typing import Any

import torch
from torch.fx import Node

from recfuse._lowering.source import literal

_VIEWS = ("aten::view", "aten::reshape", "aten::_unsafe_view")


class FixedBatch:
    def __init__(self, tensors: dict[str, Any]) -> None:
        """It takes the variable and the example of each argument."""
        rows = {
            name: each.size(0)
            for name, each in tensors.items()
            if torch.is_tensor(each) and each.dim()
        }
        is_fixed = rows and all(isinstance(each, int) and each > 0 for each in rows.values())
        counts = Counter(rows.values() if is_fixed else [0])
        self._size = max(counts, key=lambda size: (counts[size], -size))
        self._text = next(
            (f"{name}.size(0)" for name in rows if is_fixed and rows[name] == self._size), None
        )

    def respelled(self, node: Node, op: str, given: dict[str, Any]) -> dict[str, str]:
        """The texts of those arguments that hold the batch."""
        if self._text is None:
            return {}
        if op == "aten::arange":
            return (
                {"end": self._text}
                if type(given["end"]) is int and given["end"] == self._size
                else {}
            )
        name = next(
            (each for each in ("size", "shape") if isinstance(given.get(each), list | tuple)), None
        )
        if (
            name is None
            or not given[name]
            or not all(isinstance(each, int) for each in given[name])
        ):
            return {}
        first, *others = given[name]
        if first == self._size:
            return {name: f"[{', '.join([self._text, *map(literal, others)])}]"}
        shape = node.meta["val"].shape if op in _VIEWS else ()
        is_known = shape and all(isinstance(each, int) and each > 0 for each in shape)
        if is_known and first % self._size == 0 and given["self"].meta["val"].dim() > 1:
            return {name: str([-1, *shape[1:]])}
        return {}
