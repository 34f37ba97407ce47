"""A graph from torch.compile as a TorchScript module. Dynamo's own guards check its inputs."""

import copy
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._sympy.symbol import SymT, symbol_is_type

from recfuse._lowering.fixed_batch import FixedBatch
from recfuse._lowering.module import attribute, scripted
from recfuse._lowering.nodes import Nodes
from recfuse._lowering.source import ExportError, Source, type_of
from recfuse._lowering.taking import gist
from recfuse._lowering.writes import may_be_written


def _examples_of(graph: GraphModule) -> list[Any]:
    return [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]


def _refuse_what_only_torch_can_run(graph: GraphModule) -> None:
    results = [
        node.meta.get("example_value") for node in graph.graph.nodes if node.op != "placeholder"
    ]
    tensors = [each for each in (*results, *_examples_of(graph)) if isinstance(each, Tensor)]
    switches = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if (switches or torch.is_grad_enabled()) and any(
        getattr(each, "grad_fn", None) for each in results
    ):
        raise ExportError("it needs gradients. Call the model under torch.no_grad()")
    if not all(each.is_cpu and each.layout == torch.strided for each in tensors):
        raise ExportError("it has a tensor that is not dense, or not on the CPU")
    if torch.is_autocast_enabled("cpu"):
        raise ExportError("autocast is on")
    if len(switches) % 2 == 1:
        raise ExportError("it leaves the mode of gradients changed")


def _fix_floats() -> None:
    """With dynamic=True, Dynamo passes each float in a tensor, even a norm's eps. This has it start over."""
    mode: Any = TracingContext.get().fake_mode
    floats = [
        str(each)
        for each in mode.shape_env.source_to_var.values()
        if symbol_is_type(each, SymT.FLOAT)
    ]
    if loose := [name for name in floats if not TensorifyState.should_specialize(name)]:
        for name in loose:
            TensorifyState.specialize(name)
        raise TensorifyScalarRestartAnalysis


def _traced(graph: GraphModule) -> GraphModule:
    """In ATen's ops, as torch.export would give them."""

    def like(each: Tensor) -> Tensor:
        return torch.empty_strided(each.shape, each.stride(), dtype=each.dtype)

    try:
        # This mode shares Dynamo's sizes, so what the trace assumes of them joins its guards.
        mode: Any = TracingContext.get().fake_mode
        with torch.no_grad(), mode:
            examples = [
                like(each) if isinstance(each, Tensor) else each for each in _examples_of(graph)
            ]
            return make_fx(graph, pre_dispatch=True)(*examples)
    except Exception as error:
        raise ExportError(f"torch cannot trace it: {gist(error)}") from error


class DynamoGraph:
    """Raises ExportError for a graph that cannot be lowered."""

    def __init__(self, graph: GraphModule, example_inputs: Sequence[Any]) -> None:
        graph = GraphModule(graph, copy.deepcopy(graph.graph))
        # With Inductor's freezing on, or at a static address, a weight is a part of the graph.
        self.held = tuple(_lift_tensors(graph, "recfuse_weight").values())
        graph.recompile()
        _refuse_what_only_torch_can_run(graph)
        _fix_floats()
        traced, examples = _traced(graph), _examples_of(graph)
        self._constants = _lift_tensors(traced, "recfuse_constant")
        nodes = traced.graph.find_nodes(op="placeholder")
        given = graph.graph.find_nodes(op="placeholder")
        writes = any(map(may_be_written, nodes))

        def is_weight(i: int) -> bool:
            # A rewrite would write to a copy of its own.
            is_static = given[i].meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
            is_own = i >= len(example_inputs) or isinstance(example_inputs[i], nn.Parameter)
            return bool(is_own or is_static) and not (writes and may_be_written(nodes[i]))

        # Positions among the graph's inputs, which `held` follows.
        self.weights = list(filter(is_weight, range(len(given))))
        self._names = [str(given[i].target) for i in self.weights]
        sizes = {
            size.node.expr: f"input{i}.size({d})"
            for i, each in reversed(list(enumerate(examples)))
            if isinstance(each, Tensor) and i not in self.weights
            for d, size in enumerate[Any](each.shape)
            if isinstance(size, torch.SymInt)
        }
        # The passes follow a size that is read from its tensor.
        read = {
            i: sizes[each.node.expr]
            for i, each in enumerate(examples)
            if isinstance(each, torch.SymInt) and each.node.expr in sizes
        }
        self.arguments = [i for i in range(len(given)) if i not in read and i not in self.weights]
        self._source = source = Source([])
        try:
            self._declared = {f"input{i}": type_of(examples[i]) for i in self.arguments}
        except TypeError as error:
            raise ExportError(str(error)) from error
        texts = read | {
            i: attribute(name) for i, name in zip(self.weights, self._names, strict=True)
        }
        values = [source.let(texts.get(i, f"input{i}")) for i in range(len(given))]
        values += [source.let(attribute(name)) for name in self._constants]
        batch = FixedBatch({f"input{i}": examples[i] for i in self.arguments})
        results = Nodes(source, batch).lower(traced, values)
        source.add(f"return ({''.join(f'{each}, ' for each in results)})")

    def module_for(self, weights: Sequence[Tensor]) -> torch.jit.ScriptModule:
        state = dict(zip(self._names, weights, strict=True))
        return scripted(self._source, self._declared, state, self._constants)


def _lift_tensors(traced: GraphModule, prefix: str) -> dict[str, Tensor]:
    """They become its last inputs."""
    constants: dict[str, Tensor] = {}
    for node in traced.graph.find_nodes(op="get_attr"):
        if isinstance(value := attrgetter(node.target)(traced), Tensor):
            if isinstance(value, FakeTensor):
                raise ExportError(
                    "torch's trace loses one of its tensors, as it does through .data"
                )
            inputs: list[Node] = traced.graph.find_nodes(op="placeholder")
            with (
                traced.graph.inserting_after(inputs[-1])
                if inputs
                else traced.graph.inserting_before(None)
            ):
                lifted = traced.graph.placeholder(f"{prefix}{len(constants)}")
            lifted.meta, constants[lifted.name] = node.meta, value
            node.replace_all_uses_with(lifted)
            traced.graph.erase_node(node)
    return constants
