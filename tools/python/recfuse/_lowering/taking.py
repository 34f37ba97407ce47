"""Takes a .pt2 file or an exported program, and checks what it lowers."""

import copy
import importlib
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.export.pt2_archive._package import load_pt2
from torch.utils import _pytree as pytree

from recfuse._lowering.inputs import Demands
from recfuse._lowering.program import lower
from recfuse._lowering.source import ExportError, ExportWarning, origin
from recfuse._lowering.writes import may_be_written, trains

# Positional and named arguments.
Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Lowered:
    module: torch.jit.ScriptModule
    # Argument tuples for its forward.
    samples: list[tuple[Any, ...]]
    extra_files: dict[str, Any]
    # For an eager model that keeps no state: itself, in eval mode.
    original: Callable[..., Any] | None = None


def from_file(path: str) -> Lowered:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            graphs = [archive.read(name) for name in names if name.endswith(".json")]
        if any(b"torch.ops.fbgemm" in graph for graph in graphs) and find_spec("fbgemm_gpu"):
            importlib.import_module("fbgemm_gpu")
        # Their classes are known only once it is imported.
        if any(b"torchrec." in graph for graph in graphs) and find_spec("torchrec"):
            importlib.import_module("torchrec")
        if "serialized_exported_program.json" in names:
            # The layout of torch 2.7 and before. torch fills in only a dict that is not empty.
            extra_files: dict[str, Any] = {"": None}
            programs = [torch.export.load(path, extra_files=extra_files)]
            del extra_files[""]
        else:
            # Unlike torch.export.load, this raises the cause of a failure.
            contents = load_pt2(path)
            programs, extra_files = list(contents.exported_programs.values()), contents.extra_files
    except Exception as error:
        cause = error
        while cause.__cause__:
            cause = cause.__cause__  # type: ignore[assignment]
        raise ExportError(f"torch.export cannot load it: {gist(cause)}") from error
    if len(programs) != 1:
        raise ExportError(
            f"holds {len(programs)} exported programs, as a package of AOTInductor may. "
            "Save one with torch.export.save."
        )
    lowered = from_program(programs[0])
    lowered.extra_files |= extra_files
    return lowered


def from_program(program: ExportedProgram) -> Lowered:
    module, layouts = lower([(program, Demands())])
    warn_of_surprises(program)
    if not program.example_inputs:
        return Lowered(module, [], layouts.as_files())
    call = program.example_inputs
    sample = layouts.flat_arguments(in_order(call, layouts.parameters))
    state = state_that_may_change(program)
    try:
        expected = outcome(partial(run_program, program), call, state)
    except Exception:  # the rewrite's own check compares what raises
        return Lowered(module, [sample], layouts.as_files())
    if cause := difference(module, sample, expected, state):
        raise ExportError(
            f"lowered, the program does not repeat its answer to its example: {cause}"
        )
    return Lowered(module, [sample], layouts.as_files())


def in_order(call: Call, parameters: list[str]) -> tuple[Any, ...]:
    return *call[0], *(call[1][name] for name in parameters if name in call[1])


def run_program(program: ExportedProgram, /, *arguments: Any, **named: Any) -> list[Any]:
    """Its results, with no check of the request. program.module() fails on some names of modules."""
    leaves, weights = (
        iter(pytree.tree_leaves((arguments, named))),
        program.state_dict | program.constants,
    )
    signature = program.graph_signature
    inputs = [
        next(leaves) if spec.kind == InputKind.USER_INPUT else weights[str(spec.target)]
        for spec in signature.input_specs
    ]
    outputs = zip(program.graph_module(*inputs), signature.output_specs, strict=True)
    return [output for output, spec in outputs if spec.kind == OutputKind.USER_OUTPUT]


def gist(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(". ")[:300]


def difference(
    model: Callable[..., Any], sample: tuple[Any, ...], expected: list[Any], state: list[Tensor]
) -> str | None:
    """Why the model does not give that outcome."""
    try:
        with torch.jit.optimized_execution(False):
            actual = outcome(model, (sample, {}), state)
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except Exception as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        return " ".join(lines[:5]) if isinstance(error, AssertionError) else lines[-1]
    return None


def state_that_may_change(program: ExportedProgram) -> list[Tensor]:
    """The weights that a call which writes may reach, directly or through views."""
    written = {spec.target for spec in program.graph_signature.output_specs}
    nodes = zip(
        program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    )
    weights = program.state_dict | program.constants
    return [
        weights[spec.target]
        for node, spec in nodes
        if spec.target in weights
        and isinstance(weights[spec.target], Tensor)
        and (spec.target in written or may_be_written(node))
    ]


@torch.no_grad()
def outcome(model: Callable[..., Any], call: Call, state: list[Tensor]) -> list[Any]:
    """Leaves the request, the model's state and the random numbers as they were."""
    before = [tensor.clone() for tensor in state]
    arguments, named = copy.deepcopy(pytree.tree_map_only(Tensor, Tensor.detach, call))
    try:
        with torch.random.fork_rng([]):
            results = pytree.tree_map_only(Tensor, Tensor.clone, model(*arguments, **named))
        return [each for each in pytree.tree_leaves(results) if not isinstance(each, str | None)]
    finally:
        for tensor, old in zip(state, before, strict=True):
            if not torch.equal(tensor, old):
                tensor.copy_(old)


def _nodes_of(program: ExportedProgram) -> list[torch.fx.Node]:
    graphs = [each for each in program.graph_module.modules() if hasattr(each, "graph")]
    return [node for each in graphs for node in each.graph.nodes]


def warn_of_surprises(program: ExportedProgram) -> None:
    if node := next(filter(trains, _nodes_of(program)), None):
        message = f"{node.target} was exported in training mode, and stays so: {origin(node)}"
        warnings.warn(message, ExportWarning, stacklevel=1)
    inputs = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    if all(
        isinstance(each.size(0), int) for each in inputs if isinstance(each, Tensor) and each.dim()
    ):
        warnings.warn(
            "the program fixes the batch size. For other sizes, export it with "
            "dynamic_shapes, from an example whose batch is over 1.",
            ExportWarning,
            stacklevel=1,
        )
