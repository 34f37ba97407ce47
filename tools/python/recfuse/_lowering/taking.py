"""Takes a .pt2 file, an exported program or an eager module, and checks what it lowers."""

import copy
import importlib
import inspect
import re
import warnings
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.pt2_archive._package import load_pt2
from torch.fx.experimental import _config as symbolic_config
from torch.utils import _pytree as pytree

from recfuse._lowering.inputs import parameters_of
from recfuse._lowering.program import lower
from recfuse._lowering.source import ExportError, ExportWarning, origin

# Positional and named arguments.
Call = tuple[tuple[Any, ...], dict[str, Any]]
_REFUSES_ONE = re.compile(r"(!= 1|>= 2)$")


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
        raise ExportError(f"torch.export cannot load it: {_gist(cause)}") from error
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
    return _checked(program, program.module() if calls else None, calls)


def from_eager(model: nn.Module, samples: list[Any]) -> Lowered:
    """Exports it in eval mode, with every size dynamic that can be."""
    calls = [_call_of(sample, model) for sample in samples]
    # Export takes a size of 0 or 1 to be fixed.
    arguments, named = max(calls, key=lambda call: sum(t.numel() for t in _tensors(call)))
    # It would take two inputs that are one tensor to be so always.
    arguments, named = pytree.tree_map_only(Tensor, Tensor.clone, (arguments, named))
    shapes = torch.export.ShapesCollection()
    for tensor in _tensors((arguments, named)):
        shapes[tensor] = dict.fromkeys(range(tensor.dim()), Dim.AUTO)
    modes = {module: module.training for module in model.modules()}
    try:
        if model.training:
            model.eval()
        try:
            program = _exported(model, arguments, named, shapes)
        except Exception as error:
            raise ExportError(
                f"torch.export cannot export the model: {_gist(error)}. "
                "Export or script it yourself, and pass the result."
            ) from error
        return _checked(program, model, calls)
    finally:
        for module, training in modes.items():
            module.training = training


def _exported(model: nn.Module, arguments: Any, named: Any, shapes: Any) -> ExportedProgram:
    export = partial(torch.export.export, model, arguments, named, dynamic_shapes=shapes)
    program = export()
    if not any(map(_REFUSES_ONE.search, getattr(program, "_guards_code", []))):
        return program
    # Export took each size to be over 1. Without that it can take more sizes, but fewer models.
    with suppress(Exception), symbolic_config.patch(backed_size_oblivious=True):
        return export()
    return program


def _gist(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(". ")[:300]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _call_of(sample: Any, model: nn.Module) -> Call:
    signature = inspect.signature(model.forward)
    if isinstance(sample, Mapping) and sample.keys() <= signature.parameters.keys():
        bound = signature.bind(**sample)
        return bound.args, bound.kwargs
    return (tuple(sample) if isinstance(sample, tuple) else (sample,)), {}


def _checked(program: ExportedProgram, original: Any, calls: list[Call]) -> Lowered:
    module = lower(program)
    _warn_of_surprises(program)
    names = list(parameters_of(program))
    samples = [
        (*arguments, *(named[name] for name in names if name in named))
        for arguments, named in calls
    ]
    state = _state_that_may_change(program)
    for i, ((arguments, named), sample) in enumerate(zip(calls, samples, strict=True)):
        try:
            expected = _outcome(original, arguments, named, state)
        except Exception:  # the rewrite's own check compares what raises
            continue
        try:
            with torch.jit.optimized_execution(False):
                actual = _outcome(module, sample, {}, state)
            torch.testing.assert_close(actual, expected, equal_nan=True)
        except Exception as error:
            lines = str(error).strip().splitlines()
            cause = " ".join(lines[:5]) if isinstance(error, AssertionError) else lines[-1]
            raise ExportError(
                f"exported and lowered, the model does not repeat its answer to sample {i}: {cause}. "
                "Script or trace the model instead."
            ) from error
    return Lowered(module, samples)


def _state_that_may_change(program: ExportedProgram) -> list[Tensor]:
    writes = any(spec.kind.name != "USER_OUTPUT" for spec in program.graph_signature.output_specs)
    for node in _nodes_of(program):
        schema = getattr(node.target, "_schema", None)
        writes = writes or _trains(node) or (schema is not None and schema.is_mutable)
    tensors = [*program.buffers(), *program.constants.values()] if writes else []
    return [each for each in tensors if isinstance(each, Tensor)]


@torch.no_grad()
def _outcome(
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
    return [node for each in graphs for node in each.graph.nodes]  # type: ignore[union-attr]


def _trains(node: torch.fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    names = [each.name for each in schema.arguments] if schema else []
    given = dict(zip(names, node.args, strict=False))
    return given.get("training") is True or (given.get("train") is True and given.get("p") != 0)


def _warn_of_surprises(program: ExportedProgram) -> None:
    if node := next(filter(_trains, _nodes_of(program)), None):
        message = f"{node.target} was exported in training mode, and stays so: {origin(node)}"
        warnings.warn(message, ExportWarning, stacklevel=1)
    if not program.range_constraints:
        warnings.warn(
            "the program fixes every size, the batch too. For other sizes, export it with "
            "dynamic_shapes, from an example whose batch is over 1.",
            ExportWarning,
            stacklevel=1,
        )
