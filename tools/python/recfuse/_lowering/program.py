"""An exported program as a TorchScript module that shares its weights, under the same names."""

import hashlib
import keyword
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.jit._recursive import create_script_module
from torch.utils import _pytree as pytree

from recfuse._lowering.inputs import Demands, Inputs, annotations, parameters_of
from recfuse._lowering.nodes import Nodes
from recfuse._lowering.source import (
    ExportError,
    Source,
    hint_for,
    literal,
    quoted,
    refusal,
    type_of,
)

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


class Exported(nn.Module):
    """Holds weights and submodules. Only the root gets code."""


@dataclass
class _Result:
    variable: str
    seen: Any


def lower(program: ExportedProgram, demands: Demands) -> torch.jit.ScriptModule:
    parameters = parameters_of(program)
    declared = annotations(parameters)
    source = Source(list(parameters))
    _write_body(program, source, demands)
    module = create_script_module(_weights_of(program), lambda _: [], share_types=False)
    lines = [f"def forward({', '.join(['self', *declared])}):", *(t for t, _ in source.lines)]
    try:
        module._c._define(module._concrete_type, "\n".join(lines) + "\n", source.names.get)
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


def _weights_of(program: ExportedProgram) -> nn.Module:
    root = Exported()
    for name, tensor in (program.state_dict | program.constants).items():
        if not isinstance(tensor, Tensor):
            raise ExportError(
                f"cannot lower {name}, which is an object and no tensor. Script this model instead."
            )
        owner: nn.Module = root
        *path, last = name.split(".")
        for step in (*path, last):
            if keyword.iskeyword(step) or re.search(r'[^ -~]|["\\]', step):
                raise ExportError(
                    f"TorchScript cannot save the name {step!r} in {name}. Rename it."
                )
        for step in path:
            owner = owner._modules.setdefault(step, Exported())  # type: ignore[assignment]
        if name in program.state_dict and isinstance(tensor, nn.Parameter):
            owner._parameters[last] = tensor
        elif name in program.state_dict:
            owner._buffers[last] = tensor
        else:
            vars(owner)[last] = tensor
    return root.eval()


def _attribute(name: str) -> str:
    text = "self"
    for step in name.split("."):
        text = f"getattr({text}, {quoted(step)})"
    return text


def _write_body(program: ExportedProgram, source: Source, demands: Demands) -> None:
    signature = program.graph_signature
    inputs = Inputs(program, source, demands)
    values = []
    by_name: dict[str, str] = {}
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            values.append(by_name.setdefault(node.name, inputs.variables[node]))
        elif spec.kind in _WEIGHTS and spec.target:
            values.append(source.let(_attribute(spec.target)) if node.users else "")
        else:
            user = next(iter(node.users), node)
            raise refusal(user, f"it takes a {spec.kind.name.lower().replace('_', ' ')}")
    variables = Nodes(source, inputs.any_other_dtype()).lower(program.graph_module, values)
    outputs: Any = program.graph.output_node().args[0]
    results = []
    for variable, output, written in zip(variables, outputs, signature.output_specs, strict=True):
        if written.kind == OutputKind.USER_OUTPUT:
            seen = output.meta["val"] if isinstance(output, torch.fx.Node) else output
            results.append(_Result(variable, seen))
        elif written.kind == OutputKind.USER_INPUT_MUTATION:
            source.add(f"{by_name[str(written.target)]}.copy_({variable})")
        elif written.kind.name.endswith("_MUTATION"):
            source.add(f"{_attribute(str(written.target))}.copy_({variable})")
        else:
            raise ExportError("the program has a backward pass. Export the model for inference.")
    try:
        tree = pytree.tree_unflatten(results, program.call_spec.out_spec)
        source.add(f"return {_built(tree, source).variable}")
    except Exception as error:
        raise ExportError(
            f"cannot lower the result, since {error}. Return tensors in tuples, lists or dicts."
        ) from error


def _built(tree: Any, source: Source) -> _Result:
    if isinstance(tree, _Result):
        return tree
    if not isinstance(tree, dict | list | tuple):
        raise TypeError(f"TorchScript has no {type(tree).__name__}")
    parts = [_built(each, source) for each in (tree.values() if isinstance(tree, dict) else tree)]
    texts, seen = [part.variable for part in parts], [part.seen for part in parts]
    if isinstance(tree, tuple):
        maker = _named_tuple(tree, seen, source) if hasattr(tree, "_fields") else ""
        return _Result(f"{maker}({''.join(f'{text}, ' for text in texts)})", tuple(seen))
    whole: Any = seen
    text = f"[{', '.join(texts)}]"
    if isinstance(tree, dict):
        whole = dict(zip(tree, seen, strict=True))
        text = f"{{{', '.join(f'{literal(k)}: {v}' for k, v in zip(tree, texts, strict=True))}}}"
    # An annotation would hide the names of a tuple.
    if seen and all(isinstance(each, tuple) for each in seen):
        return _Result(text, whole)
    return _Result(f"torch.jit.annotate({type_of(whole)}, {text})", whole)


def _named_tuple(like: Any, items: list[Any], source: Source) -> str:
    """TorchScript needs the fields' types, which the model's own class may not give."""
    fields = [(name, hint_for(item)) for name, item in zip(like._fields, items, strict=True)]
    made: Any = NamedTuple(type(like).__name__, fields)  # type: ignore[misc]
    # TorchScript knows a class by its name, for as long as the process runs.
    made.__module__ = f"recfuse_{hashlib.sha256(repr(fields).encode()).hexdigest()[:8]}"
    name = source.variable()
    source.names[name] = made
    return name
