"""Reads the program's inputs out of forward's arguments, and checks them as export would."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from recfuse._lowering.conditions import translated
from recfuse._lowering.source import ExportError, Source, literal, type_of


@dataclass(frozen=True)
class Demands:
    """What a request must share with the example, though the program does not check it."""

    dtypes: bool = False
    key_order: bool = False
    # The symbols of sizes that must not be 0.
    not_empty: frozenset[Any] = frozenset()


@dataclass
class _Input:
    node: Node
    # A fake tensor, a symbolic int or a constant.
    seen: Any


def parameters_of(program: ExportedProgram) -> dict[str, Any]:
    """Forward's arguments by name, each a tree of inputs."""
    placeholders = program.graph.find_nodes(op="placeholder")
    leaves = [
        _Input(node, getattr(spec.arg, "value", node.meta.get("val")))
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True)
        if spec.kind == InputKind.USER_INPUT
    ]
    try:
        positional, named = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    except Exception as error:
        raise ExportError(
            f"the program takes an object of a class ({error}). Export it with tensors as inputs."
        ) from error
    signature = program.module_call_graph[0].signature
    names = (signature and signature.forward_arg_names) or [f"arg{i}" for i in range(len(leaves))]
    return dict(zip(names, positional, strict=False)) | named


def annotations(parameters: dict[str, Any]) -> list[str]:
    """Arguments at the end that were None may be left out."""
    texts: list[str] = []
    is_optional = True
    for name, tree in reversed(parameters.items()):
        is_optional = is_optional and isinstance(tree, _Input) and tree.seen is None
        texts.append(_annotation(name, tree) + (" = None" if is_optional else ""))
    return texts[::-1]


def _annotation(name: str, tree: Any) -> str:
    def seen(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: seen(item) for key, item in part.items()}
        if isinstance(part, list | tuple):
            return (list if isinstance(part, list) else tuple)(map(seen, part))
        return part.seen if isinstance(part, _Input) else part

    try:
        return f"{name}: {type_of(seen(tree))}"
    except TypeError as error:
        raise ExportError(
            f"cannot lower the argument {name}, since {error}. Export it with tensors as inputs."
        ) from error


class Inputs:
    def __init__(self, program: ExportedProgram, source: Source, demands: Demands) -> None:
        self.variables: dict[Node, Any] = {}
        self._program, self._source, self._demands = program, source, demands
        # The variables for what export's conditions refer to.
        self._known: dict[str, str] = {}
        self._places: dict[str, str] = {}
        self._derived: list[tuple[str, Any, str]] = []
        for name, tree in parameters_of(program).items():
            # Conditions say args[0] for the first of *args, which the signature calls args_0.
            stem, _, index = name.rpartition("_")
            self._read(name, tree, name, [f"L[{name!r}]", f"L[{stem!r}][{index}]"])
        for size in self._derived:
            self._check_derived(*size)
        for text in dict.fromkeys(getattr(program, "_guards_code", [])):
            self._require(translated(text, self._known), text)

    def any_other_dtype(self) -> str:
        """Whether a tensor has another dtype than it had for export."""
        # A branch for each, since that is what the guard can take over.
        found = self._source.let("False")
        for node, variable in self.variables.items():
            if isinstance(seen := node.meta.get("val"), torch.Tensor):
                with self._source.block(f"if {variable}.dtype != {seen.dtype}"):
                    self._source.add(f"{found} = True")
        return found

    def _require(self, condition: str, wanted: str) -> None:
        self._source.require(condition, f"the model was exported for requests where {wanted}")

    def _read(self, variable: str, tree: Any, place: str, aliases: list[str]) -> None:
        if isinstance(tree, _Input):
            aliases = [*aliases, f"L['flat_args'][{len(self.variables)}]"]
            self.variables[tree.node] = self._check(variable, tree.seen, place)
            self._known |= dict.fromkeys(aliases, self.variables[tree.node])
            return
        if not isinstance(tree, tuple):
            self._require(f"len({variable}) == {len(tree)}", f"{place} has {len(tree)} items")
        if isinstance(tree, dict) and len(tree) > 1 and self._demands.key_order:
            keys = f"[{', '.join(map(literal, tree))}]"
            self._require(
                f"{variable}.keys() == {keys}", f"{place} has its keys in the samples' order"
            )
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            steps = [f"[{key!r}]", *([f".{tree._fields[key]}"] if hasattr(tree, "_fields") else [])]
            item = self._source.let(f"{variable}[{literal(key)}]")
            self._read(item, part, place + steps[-1], [a + step for a in aliases for step in steps])

    def _check(self, variable: str, seen: Any, place: str) -> str:
        if isinstance(seen, torch.Tensor):
            # Beside a None, its type is optional.
            variable = self._source.let(f"torch.jit._unwrap_optional({variable})")
            self._require(f"{variable}.dim() == {seen.dim()}", f"{place}.dim() == {seen.dim()}")
            if self._demands.dtypes:
                self._require(f"{variable}.dtype == {seen.dtype}", f"{place} is {seen.dtype}")
            for i, size in enumerate(seen.shape):
                self._check_size(f"{variable}.size({i})", size, f"{place}.size({i})")
        elif isinstance(seen, torch.SymInt):
            self._check_size(variable, seen, place)
        elif isinstance(seen, float) and math.isnan(seen):
            self._require(f"{variable} != {variable}", f"{place} is nan")
        else:
            relation = "is" if seen is None else "=="
            self._require(f"{variable} {relation} {literal(seen)}", f"{place} is {seen!r}")
        return variable

    def _check_size(self, actual: str, seen: Any, place: str) -> None:
        size = seen.node.expr if isinstance(seen, torch.SymInt) else seen
        if isinstance(size, int) or size.is_number:
            self._require(f"{actual} == {size}", f"{place} == {size}")
        elif not size.is_symbol:
            self._derived.append((actual, size, place))
        elif size.name in self._known:
            first = self._places[size.name]
            self._require(f"{actual} == {self._known[size.name]}", f"{place} == {first}")
        else:
            self._bind(size, actual, place)

    def _bind(self, symbol: Any, actual: str, place: str) -> None:
        variable = self._known[symbol.name] = self._source.let(actual)
        self._places[symbol.name] = place
        if symbol in self._demands.not_empty:
            self._require(f"{variable} > 0", f"{place} > 0")
        if (bounds := self._program.range_constraints.get(symbol)) is None:
            return
        # Export takes any dynamic size to be at least 2, but lets 0 and 1 pass.
        if bounds.lower > 2:
            self._require(f"{variable} >= {bounds.lower}", f"{place} >= {bounds.lower}")
        if bounds.upper < 2**63:
            self._require(f"{variable} <= {bounds.upper}", f"{place} <= {bounds.upper}")

    def _check_derived(self, actual: str, size: Any, place: str) -> None:
        """A size such as 2 * s + 1, where perhaps no input has the size s."""
        for symbol in size.free_symbols:
            offset, factor = size.subs(symbol, 0), size.coeff(symbol)
            if symbol.name not in self._known and offset.is_number and factor.is_number and factor:
                self._bind(symbol, f"({actual} - {offset}) // {factor}", symbol.name)
        self._require(f"{actual} == {translated(str(size), self._known)}", f"{place} == {size}")
