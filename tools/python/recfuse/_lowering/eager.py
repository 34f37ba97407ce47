"""Takes an eager module. What export assumes without a check must not become a wrong answer."""

import inspect
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from recfuse._lowering.exporting import Flat, export, general_export, tensors_of
from recfuse._lowering.inputs import Demands
from recfuse._lowering.program import Variant, lower
from recfuse._lowering.small_requests import Sample, small_requests
from recfuse._lowering.source import ExportError
from recfuse._lowering.taking import (
    Call,
    Lowered,
    difference,
    outcome,
    run_program,
    state_that_may_change,
    warn_of_surprises,
)
from recfuse._structures import REFUSAL

_MOST_VARIANTS = 8


def from_eager(module: nn.Module, requests: list[Any]) -> Lowered:
    """Exports it in eval mode. Where a sample or a size of 1 takes another path, it exports that too."""
    calls = [_call_of(request, module) for request in requests]
    model = Flat(module, calls[0])
    samples = list(map(model.arguments_for, calls))
    example = max(samples, key=lambda sample: sum(each.numel() for each in tensors_of(sample)))
    program = general_export(model, example, samples)
    warn_of_surprises(program)
    trials = _Trials(model, program, example)
    trials.refuse_hidden_state()
    probes = [
        (sample, answer)
        for sample in (*samples, *trials.small())
        if (answer := trials.answer(sample)) is not None
    ]
    demands = Demands(
        dtypes=True,
        key_order=trials.follows_key_order(),
        not_empty=trials.sizes_that_must_not_be_empty(samples),
        needless=frozenset(text for probe in probes for text in trials.needless_for(*probe)),
        follows_device=True,
    )
    variants: list[Variant] = [(program, demands)]
    lowered, _ = lower(variants, Flat.PREFIX)
    for probe, answer in probes:
        if not (cause := difference(lowered, probe, answer, trials.state)):
            continue
        try:
            more = [*variants, _variant_for(model, probe, example, demands)]
            extended, _ = lower(more, Flat.PREFIX)
            if len(more) <= _MOST_VARIANTS and not difference(
                extended, probe, answer, trials.state
            ):
                variants, lowered = more, extended
                samples += [] if any(probe is each for each in samples) else [probe]
                continue
        except Exception:  # the first cause says more
            pass
        numbers = [i for i, sample in enumerate(samples) if sample is probe]
        if numbers or REFUSAL not in cause:
            what = f"sample {numbers[0]}" if numbers else "a sample that is cut to a size of 1"
            raise ExportError(
                f"exported and lowered, the model does not repeat its answer to {what}: {cause}. "
                "Samples may differ only in their tensors; or else script the model, or use "
                'torch.compile(model, backend="recfuse").'
            )
    model.reset()
    return Lowered(
        lowered, samples, model.layouts.as_files(), None if trials.state else model.model
    )


def _call_of(sample: Any, model: nn.Module) -> Call:
    signature = inspect.signature(model.forward)
    try:
        bound = signature.bind(**sample)
    except TypeError:  # it names no arguments
        return (tuple(sample) if isinstance(sample, tuple) else (sample,)), {}
    # So that an argument after one that is left out keeps its position.
    if bound.kwargs:
        bound.apply_defaults()
    return bound.args, bound.kwargs


def _variant_for(model: Flat, probe: Sample, example: Sample, demands: Demands) -> Variant:
    """Its sizes of 1 are fixed, and so are the widths that it shares with the example, if need be."""
    own, usual = tensors_of(probe), tensors_of(example)
    try:
        program = export(model, probe, lambda i, d: own[i].shape[d] > 1)
    except Exception:
        program = export(
            model,
            probe,
            lambda i, d: own[i].shape[d] > 1 and (d == 0 or own[i].size(d) != usual[i].size(d)),
        )
    return program, replace(
        demands, not_empty=frozenset(_places_of_symbols(program)), needless=frozenset()
    )


class _CallRecorder(TorchFunctionMode):
    """Two runs with the same calls took the same path through the model's code."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        result = function(*arguments, **(named or {}))
        if isinstance(result, Tensor):
            self.calls.append((getattr(function, "__name__", None), result.dim()))
        return result


class _NoIdsWithoutBags(TorchDispatchMode):
    """Raises where the embedding_bag of torch might crash the process."""

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        if function.name().startswith(("aten::embedding_bag", "aten::_embedding_bag")):
            ids, offsets, has_last = arguments[1], arguments[2], any(arguments[7:8])
            if ids.numel() > 0 and offsets.numel() <= has_last:
                raise ValueError("there are ids, but no bags")
        return function(*arguments, **(named or {}))


class _Trials:
    """Runs the model beside its program, on requests that are made from the example."""

    def __init__(self, model: Flat, program: ExportedProgram, example: Sample) -> None:
        self._model, self._program, self._example = model, program, example
        self._exported: Callable[..., Any] = partial(run_program, program)
        self.state = state_that_may_change(program)

    def answer(self, sample: Sample) -> list[Any] | None:
        """None if it raises."""
        self._model.reset()
        try:
            return outcome(self._model, (sample, {}), self.state)
        except Exception:
            return None

    def refuse_hidden_state(self) -> None:
        first = self.answer(self._example)
        if first is not None and difference(self._model, self._example, first, self.state):
            raise ExportError(
                "a second call gives another answer, through state that torch.export does not see. "
                "Keep it in a buffer and write to that in place, or script the model."
            )

    def small(self) -> list[Sample]:
        leaves = pytree.tree_leaves(self._example)
        places = [place for own in _places_of_symbols(self._program).values() for place in own]
        widths = {(d, leaves[i].size(d)) for i, d in places if d > 0 and leaves[i].size(d) > 1}
        # The batch is the first size of a result, or the commonest of the request.
        rows = [len(each) for each in tensors_of(self._example) if each.dim() > 0]
        results = [len(each) for each in tensors_of(self.answer(self._example)) if each.dim() > 0]
        batches = {*results[:1], *statistics.multimode(rows)[:2]} - {0, 1}
        return list(small_requests(self._example, batches, widths))

    def needless_for(self, probe: Sample, answer: list[Any]) -> list[str]:
        """Export rules out sizes of 1 wherever torch's own code would pick other strides for them."""
        scope: dict[str, Any] = {
            "L": dict(zip(self._model.layouts.parameters, probe, strict=False)),
            "math": math,
            "torch": torch,
        }
        scope["L"]["flat_args"] = pytree.tree_leaves(probe)
        try:
            # torch wrote this text a moment ago.
            broken = [text for text in self._program._guards_code if not eval(text, scope)]
        except Exception:
            return []
        is_needless = (
            broken
            and all("!=" in text and "%" not in text for text in broken)
            and self._calls_for(probe) == self._calls_for(self._example)
            and not difference(self._exported, probe, answer, self.state)
        )
        return broken if is_needless else []

    def _calls_for(self, sample: Sample) -> list[Any]:
        recorder = _CallRecorder()
        self._model.reset()

        def recorded(*arguments: Any) -> Any:
            with recorder:
                return self._model(*arguments)

        outcome(recorded, (sample, {}), self.state)
        return recorder.calls

    def follows_key_order(self) -> bool:
        def reordered(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: reordered(value[key]) for key in reversed(list(value))}
            return type(value)(map(reordered, value)) if type(value) in (list, tuple) else value

        # The comparison is loose enough for a sum over the values in another order.
        first = self.answer(self._example)
        self._model.reset()
        return first is None or bool(
            difference(self._model, reordered(self._example), first, self.state)
        )

    def sizes_that_must_not_be_empty(self, samples: list[Sample]) -> frozenset[Any]:
        """Export drops a branch on an empty size without a trace, so each size is tried at 0."""

        def may_be_empty(places: list[tuple[int, int]]) -> bool:
            i, d = places[0]
            sampled = [leaves[i] for leaves in map(pytree.tree_leaves, samples) if i < len(leaves)]
            if any(isinstance(each, Tensor) and each.shape[d : d + 1] == (0,) for each in sampled):
                return True
            sample = _emptied(self._example, places)
            with _NoIdsWithoutBags():  # type: ignore[no-untyped-call]
                answer = self.answer(sample)
            return answer is not None and not difference(self._exported, sample, answer, self.state)

        symbols = _places_of_symbols(self._program)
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


def _emptied(example: Sample, places: list[tuple[int, int]]) -> Sample:
    # With all integers 0, lengths and offsets agree with no values.
    zeroed = pytree.tree_map_only(
        Tensor, lambda each: each if each.is_floating_point() else torch.zeros_like(each), example
    )
    leaves, layout = pytree.tree_flatten(zeroed)
    for i, d in places:
        leaves[i] = leaves[i].narrow(d, 0, 0)
    return pytree.tree_unflatten(leaves, layout)
