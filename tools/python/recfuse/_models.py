"""Takes a model in any of its forms."""

import os
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from recfuse._arguments import Requests, listed, native_requests
from recfuse._names import own_name, saved_name
from recfuse._structures import Layouts

_EXTRA_FILES = "_recfuse_extra_files"
Model = nn.Module | ExportedProgram | str | os.PathLike[str]


@dataclass
class Taken:
    # For the native ops: a TorchScript module or its path, and the requests for it.
    model: Any
    requests: Any
    extra_files: dict[str, Any] = field(default_factory=dict)
    # The eager model, if it can answer a request that its export refuses.
    original: Callable[..., Any] | None = None


def take(model: Model, requests: Requests | None) -> Taken:
    """Without requests, an exported program gives its own example."""
    if isinstance(model, torch.jit.ScriptModule):
        kept = vars(model).get(_EXTRA_FILES, {})
        return Taken(model._c, _flat_requests(requests, kept), kept)
    if isinstance(model, str | os.PathLike):
        model = os.fspath(model)
        extra_files = _extra_files_of_torchscript(model)
        if extra_files is not None:
            return Taken(model, _flat_requests(requests, extra_files), extra_files)
    # Only here, since it takes seconds to import torch.export's loader.
    from recfuse._lowering import eager, taking

    if isinstance(model, str):
        lowered = taking.from_file(model)
    elif isinstance(model, ExportedProgram):
        lowered = taking.from_program(model)
    elif isinstance(model, nn.Module) and listed(requests):
        saved = torch.load(requests) if isinstance(requests, str | os.PathLike) else requests
        lowered, requests = eager.from_eager(model, listed(saved)), None
    else:
        raise TypeError(
            f"recfuse cannot take a {type(model).__name__} alone. Pass an eager module with sample "
            "requests, torch.export.export(model, ...), torch.jit.script(model), or a path."
        )
    given = (
        native_requests(lowered.samples)
        if requests is None
        else _flat_requests(requests, lowered.extra_files)
    )
    return Taken(lowered.module._c, given, lowered.extra_files, lowered.original)


def _flat_requests(requests: Requests | None, extra_files: dict[str, Any]) -> Any:
    layouts = Layouts.in_files(extra_files)
    if layouts is None or isinstance(requests, str | os.PathLike):
        return native_requests(requests)
    return native_requests(list(map(layouts.flat_request, listed(requests))))


def _extra_files_of_torchscript(path: str) -> dict[str, bytes] | None:
    """None for an archive of torch.export."""
    try:
        with zipfile.ZipFile(path) as archive:
            records = {name.partition("/")[2]: name for name in archive.namelist()}
            if (
                "archive_format" in records
                or "serialized_exported_program.json" in archive.namelist()
            ):
                return None
            return {
                record.removeprefix("extra/"): archive.read(name)
                for record, name in records.items()
                if record.startswith("extra/")
            }
    except (OSError, zipfile.BadZipFile):
        return {}  # the native loader says what is wrong with it


def dress(module: torch.jit.ScriptModule, extra_files: dict[str, Any]) -> None:
    """Gives the module what its original had, and TorchScript does not keep."""
    if extra_files:
        _keep_extra_files(module, extra_files)
    if layouts := Layouts.in_files(extra_files):
        vars(module).update(forward=layouts.around(module.forward))
    if any(own_name(name) != name for name in module.state_dict()):
        _keep_names(module)


def _keep_names(module: torch.jit.ScriptModule) -> None:
    read, load = module.state_dict, module.load_state_dict

    def state_dict(**options: Any) -> dict[str, Any]:
        return {own_name(name): tensor for name, tensor in read(**options).items()}

    def load_state_dict(state: Mapping[str, Any], *options: Any, **named: Any) -> Any:
        return load({saved_name(name): each for name, each in state.items()}, *options, **named)

    vars(module).update(state_dict=state_dict, load_state_dict=load_state_dict)


def _keep_extra_files(module: torch.jit.ScriptModule, extra_files: dict[str, Any]) -> None:
    """Makes each way to save the module write these too."""
    native = module._c

    def save(f: Any, _extra_files: dict[str, Any] | None = None) -> None:
        native.save(str(f), _extra_files=extra_files | (_extra_files or {}))

    def save_to_buffer(_extra_files: dict[str, Any] | None = None) -> bytes:
        return native.save_to_buffer(_extra_files=extra_files | (_extra_files or {}))

    vars(module).update(save=save, save_to_buffer=save_to_buffer, **{_EXTRA_FILES: extra_files})
