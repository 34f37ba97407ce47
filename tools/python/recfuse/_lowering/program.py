"""An exported program as a TorchScript module that shares its weights, under the same names."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from recfuse._lowering.fixed_batch import FixedBatch
from recfuse._lowering.inputs import Demands, Inputs
from recfuse._lowering.module import attribute, scripted, variable_for
from recfuse._lowering.nodes import Nodes
from recfuse._lowering.parameters import Parameters
from recfuse._lowering.results import Result, write_return
from recfuse._lowering.source import ExportError, Source, refusal
from recfuse._structures import REFUSAL, Layout, Layouts

# A program, and what a request must have for it.
Variant = tuple[ExportedProgram, Demands]
_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def lower(variants: Sequence[Variant], prefix: str = "") -> tuple[torch.jit.ScriptModule, Layouts]:
    """A request takes the last variant whose sizes it has. The weights' names lose the prefix."""
    parameters = Parameters(variants[0][0])
    source = Source(list(map(variable_for, parameters.trees)))
    state: dict[str, Any] = {}
    constants: dict[str, Any] = {}
    read = [Inputs(program, source, demands, len(variants) > 1) for program, demands in variants]
    fits = [source.let(" and ".join(inputs.conditions or ["True"])) for inputs in read]
    # As one check. The guard would take over those of a single variant, for all of them.
    source.require(" or ".join(fits), f"{REFUSAL} the sizes are like those of a sample")
    for number, (program, demands) in reversed(list(enumerate(variants))):

        def name_of(target: str, program: ExportedProgram = program, number: int = number) -> str:
            is_own = number > 0 and target not in program.state_dict
            return f"recfuse_variant{number}." * is_own + target.removeprefix(prefix)

        state |= {name_of(name): tensor for name, tensor in program.state_dict.items()}
        constants |= {name_of(name): tensor for name, tensor in program.constants.items()}
        source.device = read[number].device() if demands.follows_device else None
        with source.block(f"if {fits[number]}") if number > 0 else nullcontext():
            result = _write_body(program, source, read[number], name_of)
    module = scripted(source, parameters.annotations(), state, constants)
    return module, Layouts(list(parameters.trees), parameters.layouts, result)


def _write_body(
    program: ExportedProgram, source: Source, inputs: Inputs, name_of: Callable[[str], str]
) -> Layout | None:
    signature = program.graph_signature
    values = []
    by_name: dict[str, str] = {}
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            values.append(by_name.setdefault(node.name, inputs.variables[node]))
        elif spec.kind in _WEIGHTS and spec.target:
            values.append(source.let(attribute(name_of(spec.target))) if node.users else "")
        else:
            user = next(iter(node.users), node)
            raise refusal(user, f"it takes a {spec.kind.name.lower().replace('_', ' ')}")
    batch = FixedBatch({name: node.meta.get("val") for node, name in inputs.variables.items()})
    variables = Nodes(source, batch, inputs.any_other_dtype()).lower(program.graph_module, values)
    outputs: Any = program.graph.output_node().args[0]
    results = []
    for variable, output, written in zip(variables, outputs, signature.output_specs, strict=True):
        if written.kind == OutputKind.USER_OUTPUT:
            seen = output.meta["val"] if isinstance(output, torch.fx.Node) else output
            results.append(Result(variable, seen))
        elif written.kind == OutputKind.USER_INPUT_MUTATION:
            source.add(f"{by_name[str(written.target)]}.copy_({variable})")
        elif written.kind.name.endswith("_MUTATION"):
            source.add(f"{attribute(name_of(str(written.target)))}.copy_({variable})")
        else:
            raise ExportError("the program has a backward pass. Export the model for inference.")
    return write_return(program.call_spec.out_spec, results, source)
