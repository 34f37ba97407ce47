"""Source text and weights as a TorchScript module."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._recursive import create_script_module

from recfuse._lowering.source import ExportError, Source, quoted, refusal
from recfuse._names import saved_name

# The source calls these, so an argument must not hide one.
_BUILTINS = {"abs", "bool", "complex", "float", "getattr", "int", "len", "max", "min", "torch"}


class Exported(nn.Module):
    """Holds weights and submodules. Only the root gets code."""


def attribute(name: str) -> str:
    text = "self"
    for step in saved_name(name).split("."):
        text = f"getattr({text}, {quoted(step)})"
    return text


def variable_for(parameter: str) -> str:
    return f"recfuse_{parameter}" if parameter in _BUILTINS else parameter


def scripted(
    source: Source,
    declared: Mapping[str, str],
    state: Mapping[str, Any],
    constants: Mapping[str, Any],
) -> torch.jit.ScriptModule:
    """`declared` has the annotation of each argument. The module shares the tensors."""
    module = create_script_module(_holder_of(state, constants), lambda _: [], share_types=False)

    def define(name: str, parameters: list[str], lines: list[str]) -> None:
        listed = map("{}: {}".format, parameters, declared.values())
        text = "\n".join([f"def {name}({', '.join(['self', *listed])}):", *lines, ""])
        module._c._define(module._concrete_type, text, source.names.get)

    variables, body = list(map(variable_for, declared)), [text for text, _ in source.lines]
    try:
        if variables != list(declared):
            define("recfuse_forward", variables, body)
            body = [f"  return self.recfuse_forward({', '.join(declared)})"]
        define("forward", list(declared), body)
    except RuntimeError as error:
        raise _explained(str(error), source) from error
    return module


def _explained(error: str, source: Source) -> ExportError:
    cause = error.strip().splitlines()[0].rstrip(":. ")
    numbers = re.findall(r'File "<string>", line (\d+)', error)
    node = source.lines[int(numbers[-1]) - 2][1] if numbers and int(numbers[-1]) > 1 else None
    if node is None:
        return ExportError(f"cannot lower the program, since TorchScript says: {cause}")
    return refusal(node, f"TorchScript says: {cause}")


def _holder_of(state: Mapping[str, Any], constants: Mapping[str, Any]) -> nn.Module:
    root = Exported()
    for name, tensor in {**state, **constants}.items():
        if not isinstance(tensor, Tensor):
            raise ExportError(
                f"cannot lower {name}, which is an object and no tensor. Script this model instead."
            )
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise ExportError(
                f"cannot lower {name}, which is a {type(tensor).__name__}, a subclass of Tensor that "
                "only Python can run. Pass the model with plain weights, and ask for a precision."
            )
        owner: nn.Module = root
        *path, last = saved_name(name).split(".")
        for step in path:
            owner = owner._modules.setdefault(step, Exported())  # type: ignore[assignment]
        if name in state and isinstance(tensor, nn.Parameter):
            owner._parameters[last] = tensor
        elif name in state:
            owner._buffers[last] = tensor
        else:
            vars(owner)[last] = tensor
    return root.eval()
