"""TorchScript source text. Names and strings of the model enter it only as escaped literals."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import GenericAlias
from typing import Any, Optional

import torch
from torch import Tensor
from torch.fx import Node

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n *(.*)')
_SMALLEST_INT = -(2**63)
_LEAVES: dict[Any, tuple[type, ...]] = {
    Tensor: (Tensor,),
    bool: (bool, torch.SymBool),
    int: (int, torch.SymInt),
    float: (float, torch.SymFloat),
    str: (str,),
    Optional[Tensor]: (type(None),),
}


class ExportError(RuntimeError):
    """An exported program that recfuse cannot take."""


class ExportWarning(UserWarning):
    """The program is lowered, but is probably not what its author meant to serve."""


def origin(node: Node) -> str:
    """The innermost line of the model's own code, as "file:line: code", or nothing."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if "/torch/" not in frame[0]] or frames
    return "{}:{}: {}".format(*own[-1]) if own else ""


def refusal(node: Node, reason: str) -> ExportError:
    name = str(node.target) if hasattr(node.target, "namespace") else node.name
    # A block has no line of its own, but its results do.
    line = next(filter(None, map(origin, (node, *node.users))), None)
    place = f"at {line}" if line else "in forward"
    return ExportError(f"cannot lower {name}, since {reason}. It is called {place}")


def quoted(text: str) -> str:
    escaped = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in text.encode())
    return f'"{"".join(escaped)}"'


def literal(value: Any) -> str:
    if isinstance(value, str):
        return quoted(value)
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if isinstance(value, torch.device):
        return f"torch.device({quoted(str(value))})"
    if isinstance(value, int) and value == _SMALLEST_INT:
        return f"({value + 1} - 1)"
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if value is None or isinstance(value, int | float):
        return f"({value!r})" if repr(value).startswith("-") else repr(value)
    raise TypeError(f"TorchScript has no {type(value).__name__}")


def remainder(a: str, b: str) -> str:
    """With %, an int of 0 would kill the process, where a division raises."""
    return f"{a} % {b}" if b.isdigit() and int(b) else f"{a} - {a} // {b} * {b}"


def has_type(value: Any) -> bool:
    try:
        hint_for(value)
    except TypeError:
        return False
    return True


def hint_for(value: Any) -> Any:
    """The type of a value as export saw it. Raises TypeError if TorchScript has none for it."""
    if isinstance(value, tuple):
        return GenericAlias(tuple, tuple(map(hint_for, value)))
    if isinstance(value, list):
        return GenericAlias(list, _one_hint(value, Tensor))
    if isinstance(value, dict):
        return GenericAlias(dict, (_one_hint(value, str), _one_hint(value.values(), Tensor)))
    for hint, kinds in _LEAVES.items():
        if isinstance(value, kinds):
            return hint
    raise TypeError(f"TorchScript has no {type(value).__name__}")


def type_of(value: Any) -> str:
    """The same as text."""
    return str(torch.jit.annotations.ann_to_type(hint_for(value), None).annotation_str)


def _one_hint(items: Iterable[Any], when_empty: type) -> Any:
    hints = {hint_for(item) for item in items} or {when_empty}
    if hints == {Tensor, Optional[Tensor]}:
        return Optional[Tensor]
    if len(hints) > 1:
        kinds = " and ".join(sorted({type_of(item) for item in items}))
        raise TypeError(f"a TorchScript list or dict cannot mix {kinds}")
    return hints.pop()


class Source:
    """The body of forward."""

    def __init__(self, parameters: list[str]) -> None:
        self.lines: list[tuple[str, Node | None]] = []
        # If given, it stands for the CPU, so that the model runs where its request is.
        self.device: str | None = None
        # What the text refers to, besides its own variables.
        self.names: dict[str, Any] = {"torch": torch, "RuntimeError": RuntimeError}
        self._depth = 1
        self._prefix = "v"
        while any(name.startswith(self._prefix) for name in parameters):
            self._prefix += "v"
        self._variables = 0

    def add(self, line: str, node: Node | None = None) -> None:
        # Remarks read this comment, and so name the model's line instead of this one.
        comment = f"  # at {re.sub(r'[^ -~]', '?', origin(node))}" if node and origin(node) else ""
        self.lines.append(("  " * self._depth + line + comment, node))

    def variable(self) -> str:
        self._variables += 1
        return f"{self._prefix}{self._variables}"

    def let(self, expression: str, node: Node | None = None) -> str:
        name = self.variable()
        self.add(f"{name} = {expression}", node)
        return name

    @contextmanager
    def block(self, heading: str, node: Node | None = None) -> Iterator[None]:
        self.add(f"{heading}:", node)
        self._depth += 1
        yield
        self._depth -= 1

    def require(self, condition: str, message: str, node: Node | None = None) -> None:
        with self.block(f"if not ({condition})", node):
            self.add(f"raise RuntimeError({quoted(message)})", node)


def bad_arguments(cause: TypeError) -> ExportError:
    return ExportError(
        f"cannot lower the arguments, since {cause}. Pass tensors, containers, "
        "dataclasses or TorchRec's jagged tensors."
    )
