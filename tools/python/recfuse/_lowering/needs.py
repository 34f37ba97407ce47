"""Which nodes of an exported graph need a line. Export keeps much that TorchScript never writes."""

import operator
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

_aten = torch.ops.aten
_ITEMS = (_aten.item.default, _aten._local_scalar_dense.default)
_ARITHMETIC: dict[Any, Any] = {
    operator.add: operator.add,
    operator.sub: operator.sub,
    operator.mul: operator.mul,
    operator.le: lambda a, b: sympy.Ge(b - a, 0),
    operator.ge: lambda a, b: sympy.Ge(a - b, 0),
    operator.eq: lambda a, b: sympy.Eq(a - b, 0),
}


def listed_tensor(items: Any) -> Node | None:
    """The tensor whose tolist() these are. Export spells that as an unbind, and an item of each."""
    if not isinstance(items, list) or not items:
        return None
    if not all(getattr(each, "target", None) in _ITEMS for each in items):
        return None
    picks = [each.args[0] for each in items]
    unbind = picks[0].args[0] if picks[0].target is operator.getitem else None
    if unbind is None or unbind.target is not _aten.unbind.int:
        return None
    tensor = unbind.args[0]
    seen = tensor.meta["val"]
    in_order = [(pick.target, pick.args) for pick in picks] == [
        (operator.getitem, (unbind, i)) for i in range(len(unbind.meta["val"]))
    ]
    return tensor if in_order and seen.dim() == 1 and seen.dtype == torch.int64 else None


def needed_nodes(graph: Graph) -> set[Node]:
    lists = reads_lists(graph)
    repeated = _checks_that_a_split_repeats(graph) if lists else set()
    needed: set[Node] = set()
    for node in reversed(graph.nodes):
        is_ours_to_drop = node.target is _aten._assert_tensor_metadata.default or node in repeated
        is_foreign = getattr(node.target, "namespace", "aten") != "aten"
        is_check = lists and node.target is _aten.split_with_sizes.default
        if node in needed or is_check or ((node.is_impure() or is_foreign) and not is_ours_to_drop):
            needed.add(node)
            for argument in (*node.args, *node.kwargs.values()):
                is_list = lists and node.op != "output" and listed_tensor(argument)
                torch.fx.node.map_arg(is_list or argument, needed.add)
    checks = graph.find_nodes(op="call_function", target=_aten._assert_tensor_metadata.default)
    return needed | {check for check in checks if needed.issuperset(check.all_input_nodes)}


def reads_lists(graph: Graph) -> bool:
    """Whether tolist() may stand for items, which it may not if the tensor can change between."""
    nodes = list(graph.nodes)
    items = [i for i, node in enumerate(nodes) if node.target in _ITEMS]
    users = [i for i, node in enumerate(nodes) if any(map(listed_tensor, node.args))]
    return bool(users) and not any(map(_may_write, nodes[items[0] : users[-1]]))


def _may_write(node: Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable)
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def _checks_that_a_split_repeats(graph: Graph) -> set[Node]:
    """A split raises unless its sizes are not negative, and add up to the size that it splits."""
    known: dict[Node, Any] = {}
    totals = {}
    for split in graph.find_nodes(op="call_function", target=_aten.split_with_sizes.default):
        arguments: Any = (*split.args, 0)
        tensor, sizes, dimension = arguments[:3]
        if listed_tensor(sizes) and not split.kwargs:
            known |= {
                each: sympy.Symbol(each.name, integer=True, nonnegative=True) for each in sizes
            }
            totals[tensor, dimension] = sympy.Add(*(known[each] for each in sizes))
    for node in graph.nodes:
        if node.target is _aten.sym_size.int and node.args in totals:
            known[node] = totals[node.args]
        elif node.target in _ARITHMETIC:
            operands = [known.get(each) if isinstance(each, Node) else each for each in node.args]
            if all(isinstance(each, int | sympy.Expr) for each in operands):
                known[node] = _ARITHMETIC[node.target](*operands)
    checks = graph.find_nodes(op="call_function", target=_aten._assert_scalar.default)
    return {check for check in checks if known.get(check.args[0]) is sympy.true}
