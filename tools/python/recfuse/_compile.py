"""The backend of torch.compile(model, backend="recfuse")."""

import logging
import operator
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import torch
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
# Modules of one class share a graph, and each has a rewrite that packs its own weights.
_MOST_REWRITES = 32

Call = Callable[..., Any]

# Dynamo raises on the C++ objects of FBGEMM's quantized tables. This makes them a graph break.
if find_spec("fbgemm_gpu"):
    trace_rules.add("fbgemm_gpu.split_table_batched_embeddings_ops_inference")


def _picker(positions: list[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda inputs: tuple(inputs[i] for i in positions)


def _as_it_is(graph: GraphModule, reason: str) -> Call:
    _log.warning(
        "recfuse: a graph of %d nodes runs as it is, since %s", len(graph.graph.nodes), reason
    )
    return graph.forward


class _Rewrite:
    def __init__(self, module: torch.jit.ScriptModule) -> None:
        self.module = module
        forward = module._c._get_method("forward")
        self._interpreted = (
            quick_call.bind(forward, forward)
            if quick_call
            else lambda arguments, _: forward(*arguments)
        )
        self._predictor: Predictor | None = None

    def __call__(self, arguments: tuple[Any, ...]) -> Any:
        # A Predictor's results are inference tensors, which other modes cannot write to.
        if torch.is_inference_mode_enabled():
            self._predictor = self._predictor or Predictor(self.module)
            return self._predictor(*arguments)
        if not torch.is_grad_enabled():
            return self._interpreted(arguments, {})
        with torch.no_grad():
            return self._interpreted(arguments, {})


class _Compiled:
    """Rewrites the graph at its first call with each set of weights."""

    def __init__(
        self, graph: GraphModule, lowered: DynamoGraph, options: Mapping[str, Any]
    ) -> None:
        self._graph, self._lowered, self._options = graph, lowered, options
        self._weights_in, self._arguments_in = _picker(lowered.weights), _picker(lowered.arguments)
        # By the identities of the weights, which they keep alive. None where the graph runs as it is.
        self._rewrites: dict[tuple[int, ...], _Rewrite | None] = {}
        self._kept: list[Any] = []
        self._lock = threading.Lock()

    def __call__(self, *inputs: Any) -> Any:
        key = tuple(map(id, self._weights_in(inputs)))
        rewrite = self._rewrites.get(key) or self._rewrite_for(key, inputs)
        return rewrite(self._arguments_in(inputs)) if rewrite else self._graph.forward(*inputs)

    def _rewrite_for(self, key: tuple[int, ...], inputs: Sequence[Any]) -> _Rewrite | None:
        with self._lock:
            if key in self._rewrites or len(self._rewrites) > _MOST_REWRITES:
                return self._rewrites.get(key)
            weights, rewrite = self._weights_in(inputs), None
            try:
                if len(self._rewrites) == _MOST_REWRITES:
                    raise ExportError("it has had too many sets of weights")
                module = self._lowered.module_for(weights)
                rewrite = _Rewrite(
                    optimize(module, [self._arguments_in(inputs)], check=False, **self._options)
                )
            except RuntimeError as error:
                _as_it_is(self._graph, gist(error))
            self._kept.append(weights)
            return self._rewrites.setdefault(key, rewrite)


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
        return _as_it_is(graph, str(error))


def _check(options: Mapping[str, Any]) -> None:
    if options:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            optimize(torch.jit.script(torch.nn.Identity()), **options)
