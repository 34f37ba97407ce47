"""The backend of torch.compile(model, backend="recfuse")."""

import logging
import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import trace_rules
from torch.fx import GraphModule

from recfuse._library import quick_call
from recfuse._lowering.dynamo import DynamoGraph
from recfuse._lowering.source import ExportError
from recfuse._lowering.taking import gist
from recfuse._predictor import Predictor
from recfuse._rewrite import optimize

_log = logging.getLogger("recfuse")
_OPTIONS = ("exact", "precision", "tolerance")
_MOST_WASTED_REWRITES = 8

Call = Callable[..., Any]

# Dynamo raises on the C++ objects of FBGEMM's quantized tables. This makes them a graph break.
if find_spec("fbgemm_gpu"):
    trace_rules.add("fbgemm_gpu.split_table_batched_embeddings_ops_inference")


def _picker(positions: list[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda inputs: tuple(inputs[i] for i in positions)


def _warn(graph: GraphModule, reason: str) -> None:
    _log.warning(
        "recfuse: a graph of %d nodes runs as it is, since %s", len(graph.graph.nodes), reason
    )


def _alias_of(weight: Tensor) -> Tensor:
    """It keeps the memory, whatever is assigned to the weight's `.data`."""
    if not weight.is_inference():
        return weight.detach()
    # A rewrite would copy an inference tensor.
    with torch.inference_mode(False):
        place = weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride()
        return torch.empty(0, dtype=weight.dtype).set_(*place)


class _Rewrite:
    """For one set of weights."""

    def __init__(
        self,
        lowered: DynamoGraph,
        weights: Sequence[Tensor],
        sample: tuple[Any, ...],
        options: Mapping[str, Any],
    ) -> None:
        with torch.inference_mode(False), torch.no_grad():
            aliases = list(map(_alias_of, weights))
        self._owners = [(weakref.ref(each), each.data_ptr()) for each in weights]
        self._module = optimize(lowered.module_for(aliases), [sample], check=False, **options)
        forward = self._module._c._get_method("forward")
        self._interpreted = (
            quick_call.bind(forward, forward)
            if quick_call
            else lambda arguments, _: forward(*arguments)
        )
        self._were_written = quick_call.probe(aliases) if quick_call else bool
        self._predictor: Predictor | None = None
        self.calls = 0

    def is_outdated(self) -> bool:
        return any(
            (weight := owner()) is None or weight.data_ptr() != place
            for owner, place in self._owners
        )

    def __call__(self, arguments: tuple[Any, ...]) -> Any:
        self.calls += 1
        if self._were_written():
            self._module.recfuse_refresh()
        # A Predictor's results are inference tensors, which other modes cannot write to.
        if torch.is_inference_mode_enabled():
            self._predictor = self._predictor or Predictor(self._module)
            return self._predictor(*arguments)
        if not torch.is_grad_enabled():
            return self._interpreted(arguments, {})
        with torch.no_grad():
            return self._interpreted(arguments, {})


class _Compiled:
    """Modules of one class share a graph. It is rewritten at its first call with each set of weights."""

    def __init__(
        self, graph: GraphModule, lowered: DynamoGraph, options: Mapping[str, Any]
    ) -> None:
        self._graph, self._lowered, self._options = graph, lowered, options
        self._weights_in, self._arguments_in = _picker(lowered.weights), _picker(lowered.arguments)
        # By the addresses of the weights.
        self._rewrites: dict[tuple[int, ...], _Rewrite] = {}
        self._wasted = 0
        self._has_failed = False
        self._lock = threading.Lock()

    def __call__(self, *given: Any) -> Any:
        inputs = given + self._lowered.held
        key = tuple(map(Tensor.data_ptr, self._weights_in(inputs)))
        rewrite = self._rewrites.get(key) or self._rewrite_for(key, inputs)
        return rewrite(self._arguments_in(inputs)) if rewrite else self._graph.forward(*given)

    def _rewrite_for(self, key: tuple[int, ...], inputs: Sequence[Any]) -> _Rewrite | None:
        with self._lock:
            if self._has_failed or key in self._rewrites:
                return self._rewrites.get(key)
            for old in [each for each, rewrite in self._rewrites.items() if rewrite.is_outdated()]:
                self._wasted = self._wasted + 1 if self._rewrites.pop(old).calls == 1 else 0
            try:
                if self._wasted >= _MOST_WASTED_REWRITES:
                    raise ExportError("it has other weights at each call")
                weights, sample = self._weights_in(inputs), self._arguments_in(inputs)
                self._rewrites[key] = _Rewrite(self._lowered, weights, sample, self._options)
            except RuntimeError as error:
                self._has_failed = True
                _warn(self._graph, gist(error))
            return self._rewrites.get(key)


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Call:
    options = dict(options or {})
    if unknown := sorted(options.keys() - set(_OPTIONS)) + [f"mode={mode!r}"] * (mode is not None):
        raise ValueError(f"the backend recfuse has no {unknown[0]}. Its options are {_OPTIONS}.")
    # Bad values raise here, and are not taken for a fault of the graph.
    _check(options)
    try:
        return _Compiled(graph, DynamoGraph(graph, example_inputs), options).__call__
    except ExportError as error:
        _warn(graph, str(error))
        return graph.forward


def _check(options: Mapping[str, Any]) -> None:
    if options:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            optimize(torch.jit.script(torch.nn.Identity()), **options)
