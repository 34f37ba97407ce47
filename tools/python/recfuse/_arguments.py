"""Puts Python values in forms that the native ops can take without knowing their types."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

Model = torch.jit.ScriptModule | str | os.PathLike[str]
Requests = Sequence[Any] | Mapping[str, Any] | torch.Tensor | str | os.PathLike[str]


def native_model(model: Model) -> Any:
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    if not isinstance(model, torch.jit.ScriptModule):
        raise TypeError(
            f"recfuse takes a TorchScript module or its path, not a {type(model).__name__}. "
            "Pass torch.jit.script(model)."
        )
    return model._c


def native_value(value: Any) -> Any:
    """torch cannot tell the type of an empty or mixed container, but can of any tuple."""
    if isinstance(value, Mapping):
        if value and all(isinstance(item, torch.Tensor) for item in value.values()):
            return dict(value)
        return tuple((key, native_value(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(native_value(item) for item in value)
    return value


def native_requests(requests: Requests | None) -> Any:
    """A path, or a tuple of requests. Anything but a list is a lone request."""
    if isinstance(requests, str | os.PathLike):
        return os.fspath(requests)
    listed = [] if requests is None else requests if isinstance(requests, list) else [requests]
    natives = [native_value(request) for request in listed]
    # Only a tuple is a list of arguments; a dict of tensors may still name them.
    return tuple(
        (native,) if isinstance(native, tuple) and not isinstance(request, tuple) else native
        for request, native in zip(listed, natives, strict=True)
    )
