"""Arguments and results that TorchScript has no type for, as dicts of their tensors.

A layout is plain JSON, and tells where those tensors are: {"tensor": its key}, {"constant": value},
{"device": its name}, or {"kind": "dict", "list", "tuple" or a class, "parts": [[key, layout], ...]}.
"""

import copy
import dataclasses
import json
import sys
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor

Layout = dict[str, Any]
# The extra file of a saved model that has its layouts.
LAYOUTS_FILE = "recfuse_layouts.json"
REFUSAL = "the model was exported for requests where"
_CONTAINERS = {"dict": dict, "list": list, "tuple": tuple}
# For each argument of the constructor, the method that gives it.
_JAGGED = {"values": "values", "weights": "weights_or_none", "lengths": "lengths"}
_TORCHREC = {
    "JaggedTensor": _JAGGED,
    "KeyedJaggedTensor": {"keys": "keys", **_JAGGED},
    "KeyedTensor": {name: name for name in ("keys", "length_per_key", "values", "key_dim")},
}


@dataclasses.dataclass
class Shell:
    """Stands in for an object whose fields hold no real tensors."""

    kind: type
    fields: dict[str, Any]


def _methods_of(kind: type) -> dict[str, str] | None:
    return _TORCHREC.get(kind.__name__) if kind.__module__.startswith("torchrec.") else None


def parts_of(value: Any) -> dict[Any, Any] | None:
    """None for a leaf."""
    if isinstance(value, Shell):
        return value.fields
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if methods := _methods_of(type(value)):
        return {name: getattr(value, method)() for name, method in methods.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # Its __post_init__ may have added tensors.
        added = {
            name: each
            for name, each in getattr(value, "__dict__", {}).items()
            if torch.is_tensor(each)
        }
        return {
            field.name: getattr(value, field.name) for field in dataclasses.fields(value)
        } | added
    return None


def _kind_of(value: Any) -> str:
    kind: Any = value.kind if isinstance(value, Shell) else type(value)
    if issubclass(kind, Mapping):
        return "dict"
    if issubclass(kind, list | tuple) and not hasattr(kind, "__match_args__"):
        return "list" if issubclass(kind, list) else "tuple"
    name = f"{kind.__module__}:{kind.__qualname__}"
    _CONTAINERS[name] = kind
    return name


def _class_of(name: str) -> Any:
    """Only one that is loaded already, since a file must not choose what is imported."""
    module, _, path = name.partition(":")
    found = reduce(
        lambda owner, step: getattr(owner, step, None), path.split("."), sys.modules.get(module)
    )
    return _CONTAINERS.get(name, found)


def layout_of(value: Any, is_tensor: Callable[[Any], bool] = torch.is_tensor) -> Layout:
    """Raises TypeError for a leaf that is neither a tensor nor a plain constant."""
    keys: set[str] = set()

    def visit(part: Any, path: tuple[Any, ...]) -> Layout:
        if is_tensor(part):
            key = ".".join(map(str, path))
            while key in keys:
                key += "_"
            keys.add(key)
            return {"tensor": key}
        if isinstance(part, torch.device):
            return {"device": str(part)}
        if (parts := parts_of(part)) is None:
            if not isinstance(part, bool | int | float | str | None):
                raise TypeError(f"TorchScript has no {type(part).__name__}")
            return {"constant": part}
        if not all(isinstance(key, str | int) for key in parts):
            raise TypeError("a dict has keys that are neither text nor integers")
        inner = [[key, visit(item, (*path, key))] for key, item in parts.items()]
        if type(part) is list and all("constant" in layout for _, layout in inner):
            return {"constant": list(part)}
        return {"kind": _kind_of(part), "parts": inner}

    return visit(value, ())


def tensors_in(layout: Layout, value: Any, place: str) -> dict[str, Any]:
    """Raises RuntimeError for a value that has another layout."""
    found: dict[str, Any] = {}
    _collect(layout, value, place, found)
    return found


def _collect(layout: Layout, value: Any, place: str, found: dict[str, Any]) -> None:
    if "tensor" in layout:
        found[layout["tensor"]] = value
        if value is None:
            raise RuntimeError(f"{REFUSAL} {place} is a tensor")
    elif "parts" not in layout:
        wanted = layout["constant"] if "constant" in layout else rebuilt(layout, {})
        if type(value) is not type(wanted) or value != wanted:
            raise RuntimeError(f"{REFUSAL} {place} is {wanted!r}")
    else:
        parts = parts_of(value) or {}
        if _methods_of(type(value)):
            if getattr(value, "_variable_stride_per_key", False) or getattr(
                value, "_inverse_indices", None
            ):
                raise RuntimeError(f"{REFUSAL} {place} has one batch size for all its keys")
            parts = {
                key: parts[key] if key != "offsets" else value.offsets()
                for key, _ in layout["parts"]
                if key == "offsets" or key in parts
            }
        elif dataclasses.is_dataclass(value) and not isinstance(value, Shell):
            if type(value).__qualname__ != (kind := layout["kind"].partition(":")[2]):
                raise RuntimeError(f"{REFUSAL} {place} is a {kind or layout['kind']}")
            parts = {key: parts[key] for key, _ in layout["parts"] if key in parts}
        if list(parts) != [key for key, _ in layout["parts"]]:
            raise RuntimeError(f"{REFUSAL} {place} has {[key for key, _ in layout['parts']]}")
        for key, inner in layout["parts"]:
            _collect(inner, parts[key], f"{place}.{key}", found)


def rebuilt(layout: Layout, tensors: Mapping[str, Tensor]) -> Any:
    """An object whose class is not loaded becomes a dict of its fields."""
    if "device" in layout:
        return torch.device(layout["device"])
    if "parts" not in layout:
        return tensors[layout["tensor"]] if "tensor" in layout else copy.copy(layout["constant"])
    parts = {key: rebuilt(inner, tensors) for key, inner in layout["parts"]}
    kind = _class_of(layout["kind"])
    if not isinstance(kind, type):
        return parts
    if issubclass(kind, list | tuple):
        return getattr(kind, "_make", kind)(parts.values())
    if _methods_of(kind):
        return kind(**parts)
    if not dataclasses.is_dataclass(kind):
        return parts
    # Its __post_init__ has had its effect on these values already.
    made = object.__new__(kind)
    for name, part in parts.items():
        object.__setattr__(made, name, part)
    return made


@dataclasses.dataclass
class Layouts:
    """Of a lowered model, as far as it takes and returns dicts in place of the original's values."""

    parameters: list[str]
    arguments: dict[str, Layout]
    result: Layout | None = None
    # Of the parameters that the samples left at them.
    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)

    def as_files(self) -> dict[str, str]:
        is_needed = self.arguments or self.result or self.defaults
        return {LAYOUTS_FILE: json.dumps(dataclasses.asdict(self))} if is_needed else {}

    @staticmethod
    def in_files(extra_files: Mapping[str, Any]) -> "Layouts | None":
        text = extra_files.get(LAYOUTS_FILE)
        return Layouts(**json.loads(text)) if text else None

    def flat(self, name: str | None, value: Any) -> Any:
        """In place of an object, it takes the flat form too."""
        if name is None or (layout := self.arguments.get(name)) is None:
            return value
        is_flat = type(value) is dict and layout.get("kind") != "dict"
        return value if is_flat else tensors_in(layout, value, name)

    def flat_arguments(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        known = len(self.parameters)
        return *map(self.flat, self.parameters, arguments), *arguments[known:]

    def flat_request(self, request: Any) -> Any:
        if isinstance(request, Mapping) and request.keys() <= set(self.parameters):
            return {name: self.flat(name, value) for name, value in request.items()}
        return self.flat_arguments(request if isinstance(request, tuple) else (request,))

    def around(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def structured(*arguments: Any, **named: Any) -> Any:
            named = {name: self.flat(name, value) for name, value in named.items()}
            for name in self.parameters[len(arguments) :] if self.defaults else ():
                if name in self.defaults:
                    named.setdefault(name, self.defaults[name])
            result = call(*self.flat_arguments(arguments), **named)
            return result if self.result is None else rebuilt(self.result, result)

        return structured
