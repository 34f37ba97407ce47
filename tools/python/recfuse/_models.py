"""Takes a model in any of its forms."""

import os
import zipfile
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from recfuse._arguments import Requests, listed, native_requests

Model = nn.Module | ExportedProgram | str | os.PathLike[str]


@dataclass
class Taken:
    # For the native ops: a TorchScript module or its path, and the requests for it.
    model: Any
    requests: Any
    extra_files: dict[str, Any] = field(default_factory=dict)


def take(model: Model, requests: Requests | None) -> Taken:
    """Without requests, an exported program gives its own example."""
    if isinstance(model, torch.jit.ScriptModule):
        return Taken(model._c, native_requests(requests))
    if isinstance(model, str | os.PathLike):
        model = os.fspath(model)
        extra_files = _extra_files_of_torchscript(model)
        if extra_files is not None:
            return Taken(model, native_requests(requests), extra_files)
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
    given = lowered.samples if requests is None else requests
    return Taken(lowered.module._c, native_requests(given), lowered.extra_files)


def _extra_files_of_torchscript(path: str) -> dict[str, bytes] | None:
    """None for an archive of torch.export."""
    try:
        with zipfile.ZipFile(path) as archive:
            records = {name.partition("/")[2]: name for name in archive.namelist()}
            if "archive_format" in records or "serialized_exported_program.json" in records:
                return None
            return {
                record.removeprefix("extra/"): archive.read(name)
                for record, name in records.items()
                if record.startswith("extra/")
            }
    except (OSError, zipfile.BadZipFile):
        return {}  # the native loader says what is wrong with it


def keep_extra_files(module: torch.jit.ScriptModule, extra_files: dict[str, Any]) -> None:
    """Makes each way to save the module write these too."""
    native = module._c

    def save(f: Any, _extra_files: dict[str, Any] | None = None) -> None:
        native.save(str(f), _extra_files=extra_files | (_extra_files or {}))

    def save_to_buffer(_extra_files: dict[str, Any] | None = None) -> bytes:
        return native.save_to_buffer(_extra_files=extra_files | (_extra_files or {}))

    vars(module).update(save=save, save_to_buffer=save_to_buffer)
