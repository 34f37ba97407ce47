"""Takes a .pt2 file or an exported program, and checks what it lowers."""

import copy
import importlib
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2
from torch.utils import _pytree as pytree

from recfuse._lowering.inputs import Demands, parameters_of
from recfuse._lowering.program import lower
from recfuse._lowering.source import ExportError, ExportWarning, origin

# Positional and named arguments.
Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Lowered:
    module: torch.jit.ScriptModule
    # Argument tuples for its forward.
    samples: list[tuple[Any, ...]]
    extra_files: dict[str, Any] = field(default_factory=dict)


def from_file(path: str) -> Lowered:
    try:
        with zipfile.ZipFile(path) as archive:
            graphs = [archive.read(name) for name in archive.namelist() if name.endswith(".json")]
        if any(b"torch.ops.fbgemm" in graph for graph in graphs) and find_spec("fbgemm_gpu"):
            importlib.import_module("fbgemm_gpu")
        # Unlike torch.export.load, this raises the cause of a failure, and gives all extra files.
        contents = load_pt2(path)
    except Exception as error:
        cause = error
        while cause.__cause__:
            cause = cause.__cause__  # type: ignore[assignment]
        raise ExportError(f"torch.export cannot load it: {gist(cause)}") from error
    programs = list(contents.exported_programs.values())
    if len(programs) != 1:
        raise ExportError(
            f"holds {len(programs)} exported programs, as a package of AOTInductor may. "
            "Save one with torch.export.save."
        )
    lowered = from_program(programs[0])
    lowered.extra_files = contents.extra_files
    return lowered


def from_program(program: ExportedProgram) -> Lowered:
    calls = [program.example_inputs] if program.example_inputs else []
    return checked(program, program.module() if calls else None, calls, Demands())


def gist(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(". ")[:300]


def checked(
    program: ExportedProgram, original: Any, calls: list[Call], demands: Demands
) -> Lowered:
    module = lower(program, demands)
    _warn_of_surprises(program)
    names = list(parameters_of(program))
    samples = [
        (*arguments, *(named[name] for name in names if name in named))
        for arguments, named in calls
    ]
    state = state_that_may_change(program)
    for i, ((arguments, named), sample) in enumerate(zip(calls, samples, strict=True)):
        try:
            expected = outcome(original, arguments, named, state)
        except Exception:  # the rewrite's own check compares what raises
            continue
        try:
            with torch.jit.optimized_execution(False):
                actual = outcome(module, sample, {}, state)
            torch.testing.assert_close(actual, expected, equal_nan=True)
        except Exception as error:
            lines = str(error).strip().splitlines()
            cause = " ".join(lines[:5]) if isinstance(error, AssertionError) else lines[-1]
            raise ExportError(
                f"exported and lowered, the model does not repeat its answer to sample {i}: {cause}. "
                "Samples may differ only in their tensors; or else script the model."
            ) from error
    return Lowered(module, samples)


def state_that_may_change(program: ExportedProgram) -> list[Tensor]:
    writes = any(spec.kind.name != "USER_OUTPUT" for spec in program.graph_signature.output_specs)
    for node in _nodes_of(program):
        schema = getattr(node.target, "_schema", None)
        writes = writes or _trains(node) or (schema is not None and schema.is_mutable)
    tensors = [*program.buffers(), *program.constants.values()] if writes else []
    return [each for each in tensors if isinstance(each, Tensor)]


@torch.no_grad()
def outcome(
    model: Callable[..., Any], arguments: Any, named: dict[str, Any], state: list[Tensor]
) -> list[Any]:
    """Leaves the request, the model's state and the random numbers as they were."""
    before = [tensor.clone() for tensor in state]
    arguments, named = copy.deepcopy(
        pytree.tree_map_only(Tensor, Tensor.detach, (arguments, named))
    )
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


def _trains(node: torch.fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    names = [each.name for each in schema.arguments] if schema else []
    given: dict[str, Any] = dict(zip(names, node.args, strict=False))
    return given.get("training") is True or (given.get("train") is True and given.get("p") != 0)


def _warn_of_surprises(program: ExportedProgram) -> None:
    if node := next(filter(_trains, _nodes_of(program)), None):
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
