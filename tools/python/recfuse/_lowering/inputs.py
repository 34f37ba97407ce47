"""Reads the program's inputs out of forward's arguments, and checks them as export would."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from recfuse._lowering.conditions import translated
from recfuse._lowering.module import variable_for
from recfuse._lowering.parameters import Input, Parameters
from recfuse._lowering.source import Source, literal
from recfuse._structures import REFUSAL


@dataclass(frozen=True)
class Demands:
    """How the checks of a request differ from the program's own."""

    dtypes: bool = False
    key_order: bool = False
    # The symbols of sizes that must not be 0.
    not_empty: frozenset[Any] = frozenset()
    # Conditions of the program that it was found not to need.
    needless: frozenset[str] = frozenset()
    # Where the program names the CPU, the model meant the device of its request.
    follows_device: bool = False


class Inputs:
    """If it `chooses`, a request of other sizes does not raise, but fails one of `conditions`."""

    def __init__(
        self, program: ExportedProgram, source: Source, demands: Demands, chooses: bool
    ) -> None:
        parameters = Parameters(program)
        # Export has put the values of constants in their places.
        self.variables: dict[Node, Any] = {leaf.node: "None" for leaf in parameters.leaves}
        self.conditions: list[str] | None = [] if chooses else None
        self._program, self._source, self._demands = program, source, demands
        # The variables for what export's conditions refer to.
        self._known: dict[str, str] = {}
        self._places: dict[str, str] = {}
        self._derived: list[tuple[str, Any, str]] = []
        for name, tree in parameters.trees.items():
            self._read(variable_for(name), tree, name)
        for size in self._derived:
            self._check_derived(*size)
        for text in dict.fromkeys(getattr(program, "_guards_code", [])):
            if text not in demands.needless:
                self._require_size(translated(text, self._known), text)

    def device(self) -> str | None:
        """That of the request, if all its tensors were on the CPU."""
        seen: dict[str, Any] = {
            variable: node.meta.get("val") for node, variable in self.variables.items()
        }
        tensors = [variable for variable, value in seen.items() if torch.is_tensor(value)]
        on_cpu = tensors and all(seen[variable].is_cpu for variable in tensors)
        return self._source.let(f"{tensors[0]}.device") if on_cpu else None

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
        self._source.require(condition, f"{REFUSAL} {wanted}")

    def _require_size(self, condition: str, wanted: str) -> None:
        if self.conditions is None:
            self._require(condition, wanted)
        else:
            self.conditions.append(condition)

    def _read(self, variable: str, tree: Any, place: str) -> None:
        if isinstance(tree, Input):
            self.variables[tree.node] = self._check(variable, tree.seen, place)
            self._known |= dict.fromkeys(tree.aliases, self.variables[tree.node])
            return
        if not isinstance(tree, tuple):
            self._require(f"len({variable}) == {len(tree)}", f"{place} has {len(tree)} items")
        if isinstance(tree, dict) and len(tree) > 1 and self._demands.key_order:
            keys = f"[{', '.join(map(literal, tree))}]"
            self._require(
                f"{variable}.keys() == {keys}", f"{place} has its keys in the samples' order"
            )
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            step = f".{tree._fields[key]}" if hasattr(tree, "_fields") else f"[{key!r}]"
            item = self._source.let(f"{variable}[{literal(key)}]")
            self._read(item, part, place + step)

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
            self._require_size(f"{actual} == {size}", f"{place} == {size}")
        elif not size.is_symbol:
            self._derived.append((actual, size, place))
        elif size.name in self._known:
            first = self._places[size.name]
            self._require_size(f"{actual} == {self._known[size.name]}", f"{place} == {first}")
        else:
            self._bind(size, actual, place)

    def _bind(self, symbol: Any, actual: str, place: str) -> None:
        variable = self._known[symbol.name] = self._source.let(actual)
        self._places[symbol.name] = place
        if symbol in self._demands.not_empty:
            self._require_size(f"{variable} > 0", f"{place} > 0")
        if (bounds := self._program.range_constraints.get(symbol)) is None:
            return
        # Export takes any dynamic size to be at least 2, but lets 0 and 1 pass.
        if bounds.lower > 2:
            self._require_size(f"{variable} >= {bounds.lower}", f"{place} >= {bounds.lower}")
        if bounds.upper < 2**63:
            self._require_size(f"{variable} <= {bounds.upper}", f"{place} <= {bounds.upper}")

    def _check_derived(self, actual: str, size: Any, place: str) -> None:
        """A size such as 2 * s + 1, where perhaps no input has the size s."""
        for symbol in size.free_symbols:
            offset, factor = size.subs(symbol, 0), size.coeff(symbol)
            if symbol.name not in self._known and offset.is_number and factor.is_number and factor:
                self._bind(symbol, f"({actual} - {offset}) // {factor}", symbol.name)
        self._require_size(
            f"{actual} == {translated(str(size), self._known)}", f"{place} == {size}"
        )
