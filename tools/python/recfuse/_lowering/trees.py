"""The arguments and the result of an exported program, with anything in place of their leaves."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from torch.utils import _pytree as pytree

from recfuse._structures import Shell

_JAGGED = ("values", "weights", "lengths", "offsets", "stride_per_key_per_rank", "inverse_indices")


def unflattened(spec: pytree.TreeSpec, leaves: Iterator[Any], is_none: Any) -> Any:
    """No constructor of a class is called. `is_none` tells a leaf that stands for None."""
    if spec.is_leaf():
        return next(leaves)
    parts = [unflattened(child, leaves, is_none) for child in spec.children()]
    kind: Any = spec.type
    if kind.__name__ == "KeyedTensor":
        keys, widths = spec.context
        return Shell(kind, {"keys": keys, "length_per_key": widths, "values": parts[0]})
    if kind.__name__.endswith("JaggedTensor"):
        fields = dict(zip(_JAGGED, parts, strict=False))
        # Either of lengths and offsets follows from the other.
        given = {
            name: part for name, part in fields.items() if name == "weights" or not is_none(part)
        }
        if given.keys() - set(_JAGGED[:4]):
            raise TypeError("its KeyedJaggedTensor has a batch size for each key")
        return Shell(
            kind, ({"keys": list(spec.context)} if spec.context is not None else {}) | given
        )
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = dict(zip(spec.context[0], parts, strict=True))
        return Shell(kind, {each.name: fields.get(each.name) for each in dataclasses.fields(kind)})
    if isinstance(kind, type) and not issubclass(kind, dict | list | tuple):
        raise TypeError(f"TorchScript has no {kind.__name__}")
    return pytree.SUPPORTED_NODES[kind].unflatten_fn(parts, spec.context)
