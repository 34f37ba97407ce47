"""The expression for what an exported program returns."""

import hashlib
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from recfuse._lowering.source import ExportError, Source, hint_for, literal, type_of
from recfuse._lowering.trees import unflattened
from recfuse._structures import Layout, Shell, layout_of, tensors_in


class Result:
    def __init__(self, variable: str, seen: Any) -> None:
        self.variable, self.seen = variable, seen


def write_return(spec: pytree.TreeSpec, results: list[Result], source: Source) -> Layout | None:
    """If TorchScript has no type for it, it returns a dict of its tensors, which has this layout."""
    try:
        source.add(f"return {_built(unflattened(spec, iter(results), _is_none), source).variable}")
        return None
    except TypeError:
        pass
    try:
        leaves = (each if torch.is_tensor(each.seen) else each.seen for each in results)
        tree = unflattened(spec, leaves, lambda leaf: leaf is None)
        layout = layout_of(tree, lambda part: isinstance(part, Result))
        source.add(f"return {_built(tensors_in(layout, tree, 'the result'), source).variable}")
    except TypeError as error:
        raise ExportError(
            f"cannot lower the result, since {error}. Return tensors in containers or dataclasses."
        ) from error
    return layout


def _is_none(leaf: Result) -> bool:
    return leaf.seen is None


def _built(tree: Any, source: Source) -> Result:
    if isinstance(tree, Result):
        return tree
    if isinstance(tree, Shell):
        raise TypeError(f"TorchScript has no {tree.kind.__name__}")
    parts = [_built(each, source) for each in (tree.values() if isinstance(tree, dict) else tree)]
    texts, seen = [part.variable for part in parts], [part.seen for part in parts]
    if isinstance(tree, tuple):
        maker = _named_tuple(tree, seen, source) if hasattr(tree, "__match_args__") else ""
        return Result(f"{maker}({''.join(f'{text}, ' for text in texts)})", tuple(seen))
    whole: Any = seen
    text = f"[{', '.join(texts)}]"
    if isinstance(tree, dict):
        whole = dict(zip(tree, seen, strict=True))
        text = f"{{{', '.join(f'{literal(k)}: {v}' for k, v in zip(tree, texts, strict=True))}}}"
    # An annotation would hide the names of a tuple.
    if seen and all(isinstance(each, tuple) for each in seen):
        return Result(text, whole)
    return Result(f"torch.jit.annotate({type_of(whole)}, {text})", whole)


def _named_tuple(like: Any, items: list[Any], source: Source) -> str:
    """TorchScript needs the fields' types, which the model's own class may not give."""
    fields = [(name, hint_for(item)) for name, item in zip(like.__match_args__, items, strict=True)]
    made: Any = NamedTuple(type(like).__name__, fields)  # type: ignore[misc]
    # TorchScript knows a class by its name, for as long as the process runs.
    made.__module__ = f"recfuse_{hashlib.sha256(repr(fields).encode()).hexdigest()[:8]}"
    name = source.variable()
    source.names[name] = made
    return name
