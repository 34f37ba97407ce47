"""Puts Python values in forms that the native ops can take without knowing their types."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

Requests = Sequence[Any] | Mapping[str, Any] | torch.Tensor | str | os.PathLike[str]
# Marks a tuple of pairs that stands for a dict. tools/python/arguments.h has the same text.
_BY_KEY = "recfuse: by key"


def native_value(value: Any) -> Any:
    """torch cannot tell the type of an empty or mixed container, but can of any tuple."""
    if isinstance(value, Mapping):
        return _BY_KEY, *((key, native_value(item)) for key, item in value.items())
    if type(value).__module__ == "numpy" and not isinstance(value, float | str):
        raise TypeError(
            f"a request holds a numpy {type(value).__name__}. "
            "Convert arrays with torch.from_numpy, and scalars with .item()."
        )
    if isinstance(value, list | tuple):
        return tuple(native_value(item) for item in value)
    return value


def native_requests(requests: Requests | None) -> Any:
    """A path, or a tuple of requests."""
    if isinstance(requests, str | os.PathLike):
        return os.fspath(requests)
    return tuple(map(_native_request, listed(requests)))


def listed(requests: Any) -> list[Any]:
    """Anything but a list is a lone request."""
    return [] if requests is None else requests if isinstance(requests, list) else [requests]


def _native_request(request: Any) -> Any:
    """A tuple lists the arguments, and a dict may name them."""
    native = native_value(request)
    return native if isinstance(request, tuple | Mapping) else (native,)
