"""The arguments of an exported program's forward, in types that TorchScript has."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from recfuse._lowering.source import bad_arguments, has_type, type_of
from recfuse._lowering.trees import unflattened
from recfuse._structures import Layout, Shell, layout_of, parts_of, tensors_in


class Input:
    def __init__(self, node: Node, seen: Any, position: int) -> None:
        # A fake tensor, a symbolic int or a constant.
        self.node, self.seen = node, seen
        self.aliases = [f"L['flat_args'][{position}]"]


def _replaced(tree: Any, replace: Callable[[Input], Any]) -> Any:
    if isinstance(tree, Input):
        return replace(tree)
    if (parts := parts_of(tree)) is None:
        return tree
    parts = {key: _replaced(part, replace) for key, part in parts.items()}
    if isinstance(tree, Shell):
        return Shell(tree.kind, parts)
    return (
        parts
        if isinstance(tree, Mapping)
        else (list if isinstance(tree, list) else tuple)(parts.values())
    )


def _name_parts(tree: Any, aliases: list[str]) -> None:
    """By all the names that export's conditions may use."""
    if isinstance(tree, Input):
        tree.aliases += aliases
        return
    for key, part in (parts_of(tree) or {}).items():
        name = tree._fields[key] if hasattr(tree, "_fields") else key
        steps = (
            {f"[{key!r}]", f".{name}", f"._{name}"}
            if isinstance(tree, Shell) or hasattr(tree, "_fields")
            else [f"[{key!r}]"]
        )
        _name_parts(part, [alias + step for alias in aliases for step in steps])


class Parameters:
    """Forward's arguments by name, each a tree of inputs."""

    def __init__(self, program: ExportedProgram) -> None:
        nodes = program.graph.find_nodes(op="placeholder")
        specs = zip(nodes, program.graph_signature.input_specs, strict=True)
        own = [(node, spec) for node, spec in specs if spec.kind == InputKind.USER_INPUT]
        self.leaves = [
            Input(node, getattr(spec.arg, "value", node.meta.get("val")), position)
            for position, (node, spec) in enumerate(own)
        ]
        signature = program.module_call_graph[0].signature
        names = (signature and signature.forward_arg_names) or [f"arg{i}" for i in range(len(own))]
        # Of those that TorchScript has no type for, and so takes as dicts of their tensors.
        self.layouts: dict[str, Layout] = {}
        try:
            positional, named = unflattened(
                program.call_spec.in_spec, iter(self.leaves), lambda leaf: leaf.seen is None
            )
            trees = dict(zip(names, positional, strict=False)) | named
            self.trees = {name: self._typed(name, tree) for name, tree in trees.items()}
        except TypeError as error:
            raise bad_arguments(error) from error

    def _typed(self, name: str, tree: Any) -> Any:
        # Conditions say args[0] for the first of *args, which the signature calls args_0.
        stem, _, index = name.rpartition("_")
        _name_parts(tree, [f"L[{name!r}]", f"L[{stem!r}][{index}]"])
        if has_type(_replaced(tree, lambda leaf: leaf.seen)):
            return tree
        tree = _replaced(tree, lambda leaf: leaf if torch.is_tensor(leaf.seen) else leaf.seen)
        self.layouts[name] = layout_of(tree, lambda part: isinstance(part, Input))
        return tensors_in(self.layouts[name], tree, name)

    def annotations(self) -> dict[str, str]:
        """Arguments at the end that were None may be left out."""
        texts = dict.fromkeys(self.trees, "")
        is_optional = True
        for name, tree in reversed(self.trees.items()):
            is_optional = is_optional and isinstance(tree, Input) and tree.seen is None
            kind = type_of(_replaced(tree, lambda leaf: leaf.seen))
            texts[name] = kind + (" = None" if is_optional else "")
        return texts
