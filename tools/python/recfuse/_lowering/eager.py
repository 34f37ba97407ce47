"""Exports an eager module. What export assumes without a check must not become a wrong answer."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental import _config as symbolic_config
from torch.utils import _pytree as pytree

from recfuse._lowering.inputs import Demands
from recfuse._lowering.source import ExportError
from recfuse._lowering.taking import Call, Lowered, checked, gist, outcome, state_that_may_change


def from_eager(model: nn.Module, samples: list[Any]) -> Lowered:
    """Exports it in eval mode, with every size dynamic that can be."""
    calls = [_call_of(sample, model) for sample in samples]
    largest = max(calls, key=lambda call: sum(each.numel() for each in _tensors(call)))
    modes = {module: module.training for module in model.modules()}
    try:
        if model.training:
            model.eval()
        program = _exported(model, largest, calls)
        demands = Demands(
            dtypes=True,
            key_order=_follows_key_order(model, largest, program),
            not_empty=_sizes_that_must_not_be_empty(model, largest, program, calls),
        )
        return checked(program, model, calls, demands)
    finally:
        for module, training in modes.items():
            module.training = training


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _call_of(sample: Any, model: nn.Module) -> Call:
    signature = inspect.signature(model.forward)
    if not isinstance(sample, Mapping) or not sample.keys() <= signature.parameters.keys():
        return (tuple(sample) if isinstance(sample, tuple) else (sample,)), {}
    bound = signature.bind(**sample)
    # So that an argument after one that is left out keeps its position.
    if bound.kwargs:
        bound.apply_defaults()
    return bound.args, bound.kwargs


def _exported(model: nn.Module, example: Call, calls: list[Call]) -> ExportedProgram:
    # Slices of a dynamic width leave a check each, or cannot be exported at all.
    try:
        program = _export(model, example, None)
        if not any("min(" in text for text in getattr(program, "_guards_code", [])):
            return program
    except Exception:  # the second try tells the cause
        pass
    try:
        return _export(model, example, calls)
    except Exception as error:
        raise ExportError(
            f"torch.export cannot export the model: {gist(error)}. "
            "Export or script it yourself, and pass the result."
        ) from error


def _export(model: nn.Module, example: Call, fixing: list[Call] | None) -> ExportedProgram:
    """A width on which all the `fixing` calls agree is fixed."""
    # Export would take two inputs that are one tensor to be so always.
    arguments, named = pytree.tree_map_only(Tensor, Tensor.clone, example)
    shapes = torch.export.ShapesCollection()
    others = [_tensors(call) for call in fixing or []]
    for i, tensor in enumerate(_tensors((arguments, named))):
        seen = [each[i].shape for each in others if i < len(each)]
        shapes[tensor] = {
            d: Dim.AUTO
            for d, size in enumerate(tensor.shape)
            if d == 0 or not fixing or any(shape[d : d + 1] != (size,) for shape in seen)
        }
    # By default it takes each size to be over 1, and a branch on that leaves no check.
    with symbolic_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        return torch.export.export(model, arguments, named, dynamic_shapes=shapes)


def _follows_key_order(model: nn.Module, call: Call, program: ExportedProgram) -> bool:
    def reordered(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: reordered(value[key]) for key in reversed(list(value))}
        return type(value)(map(reordered, value)) if type(value) in (list, tuple) else value

    state = state_that_may_change(program)
    first = outcome(model, *call, state)
    try:
        second = outcome(model, reordered(call[0]), reordered(call[1]), state)
        # Loose enough for a sum over the values in another order.
        torch.testing.assert_close(second, first, equal_nan=True)
    except Exception:
        return True
    return False


def _sizes_that_must_not_be_empty(
    model: nn.Module, example: Call, program: ExportedProgram, calls: list[Call]
) -> frozenset[Any]:
    """Export drops a branch on an empty size without a trace, so each size is tried at 0."""
    exported, state = program.module(), state_that_may_change(program)
    sampled = [pytree.tree_leaves(call) for call in calls]

    def may_be_empty(places: list[tuple[int, int]]) -> bool:
        i, d = places[0]
        try:
            if any(leaves[i].size(d) == 0 for leaves in sampled):
                return True
            call = _emptied(example, places)
            torch.testing.assert_close(
                outcome(exported, *call, state), outcome(model, *call, state), equal_nan=True
            )
        except Exception:
            return False
        return True

    symbols = _places_of_symbols(program)
    return frozenset(symbol for symbol, places in symbols.items() if not may_be_empty(places))


def _places_of_symbols(program: ExportedProgram) -> dict[Any, list[tuple[int, int]]]:
    """Each place is a leaf of the request, and one of its dimensions."""
    nodes = program.graph.find_nodes(op="placeholder")
    specs = zip(nodes, program.graph_signature.input_specs, strict=True)
    leaves = [node.meta.get("val") for node, spec in specs if spec.kind == InputKind.USER_INPUT]
    places: dict[Any, list[tuple[int, int]]] = {}
    for i, leaf in enumerate(leaves):
        for d, size in enumerate(getattr(leaf, "shape", ())):
            if isinstance(size, torch.SymInt) and size.node.expr.is_symbol:
                places.setdefault(size.node.expr, []).append((i, d))
    return places


def _emptied(example: Call, places: list[tuple[int, int]]) -> Call:
    # With all integers 0, lengths and offsets agree with no values.
    zeroed = pytree.tree_map_only(
        Tensor, lambda each: each if each.is_floating_point() else torch.zeros_like(each), example
    )
    leaves, layout = pytree.tree_flatten(zeroed)
    for i, d in places:
        leaves[i] = leaves[i].narrow(d, 0, 0)
    arguments, named = pytree.tree_unflatten(leaves, layout)
    return arguments, named
