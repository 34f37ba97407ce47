"""One line of TorchScript for each node of an exported graph."""

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree as pytree

from recfuse._lowering.fixed_batch import FixedBatch
from recfuse._lowering.needs import listed_tensor, needed_nodes, reads_lists
from recfuse._lowering.source import Source, literal, refusal, remainder, type_of

# A variable, or for a node of many results, a list of them.
Value = Any

_ON_NUMBERS: dict[Callable[..., Any], str] = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.floordiv: "{} // {}",
    operator.pow: "{} ** {}",
    operator.neg: "-{}",
    operator.pos: "{}",
    operator.abs: "abs({})",
    operator.eq: "{} == {}",
    operator.ne: "{} != {}",
    operator.lt: "{} < {}",
    operator.le: "{} <= {}",
    operator.gt: "{} > {}",
    operator.ge: "{} >= {}",
    operator.and_: "{} & {}",
    operator.or_: "{} | {}",
    operator.lshift: "{} << {}",
    operator.rshift: "{} >> {}",
    math.ceil: "torch.ops.aten.ceil(float({}))",
    math.floor: "torch.ops.aten.floor(float({}))",
    math.trunc: "{}",
    round: "torch.ops.aten.round(float({}))",
    torch.sym_float: "{}",
    torch.sym_int: "{}",
    torch.sym_max: "max({}, {})",
    torch.sym_min: "min({}, {})",
    torch.sym_not: "not {}",
    torch.sym_ite: "{1} if {0} else {2}",
    torch.sym_sqrt: "torch.ops.aten.sqrt({})",
}

# Export's spellings of calls that the passes know under TorchScript's. The fields are the names in
# the schema. Of an op with many results these give the first, and so serve if no other is used.
_RESPELLED = {
    "aten::sym_size.int": "{self}.size({dim})",
    "aten::sym_stride.int": "{self}.stride({dim})",
    "aten::sym_numel": "{self}.numel()",
    "aten::sym_storage_offset": "{self}.storage_offset()",
    "aten::_local_scalar_dense": "{self}.item()",
    "aten::alias": "{self}",
    "aten::detach_": "{self}.detach()",
    "aten::lift_fresh_copy": "{self}.clone()",
    "aten::_unsafe_view": "{self}.view({size})",
    "aten::_softmax": "torch.softmax({self}, {dim})",
    "aten::_log_softmax": "torch.log_softmax({self}, {dim})",
    "aten::_native_batch_norm_legit_no_training": (
        "torch.batch_norm({input}, {weight}, {bias}, {running_mean}, {running_var}, False,"
        " {momentum}, {eps}, True)"
    ),
    "aten::native_layer_norm": (
        "torch.layer_norm({input}, {normalized_shape}, {weight}, {bias}, {eps})"
    ),
}
_BAGS = ("aten::_embedding_bag", "aten::_embedding_bag_forward_only")
_NUMBERS = ("bool", "int", "float")


def _is_plain_cast(given: dict[str, Any]) -> bool:
    usual = {"layout": torch.strided, "pin_memory": False, "non_blocking": False}
    return given.get("dtype") is not None and all(
        name in ("self", "dtype", "device") or value in (None, usual.get(name))
        for name, value in given.items()
    )


def _is_linear(given: dict[str, Any]) -> bool:
    """Whether an addmm is a decomposed linear layer."""
    weight = given["mat2"]
    return (
        len(given) == 3
        and weight.target is torch.ops.aten.permute.default
        and weight.args[1] == [1, 0]
    )


def _takes_bool_as_number(op: Any, given: dict[str, Any]) -> bool:
    """TorchScript makes an int of such a bool, and so of the result."""
    seen = {name: getattr(each, "meta", {}).get("val", each) for name, each in given.items()}
    return any(
        isinstance(seen.get(each.name), bool | torch.SymBool) and "bool" not in str(each.type)
        for each in op._schema.arguments
    )


class Nodes:
    def __init__(self, source: Source, batch: FixedBatch, any_other_dtype: str = "False") -> None:
        self._source, self._batch, self._any_other_dtype = source, batch, any_other_dtype
        self._values: dict[Node, Value] = {}
        self._reads_lists: dict[Graph, bool] = {}

    def lower(self, module: GraphModule, inputs: Sequence[Value]) -> list[Value]:
        """Returns the graph's results."""
        self._values |= zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        needed = needed_nodes(module.graph)
        self._reads_lists[module.graph] = reads_lists(module.graph)
        for node in filter(needed.__contains__, module.graph.nodes):
            if node.op == "get_attr":
                self._values[node] = getattr(module, node.target)
            elif node.op not in ("placeholder", "output"):
                try:
                    self._values[node] = self._call(node)
                except TypeError as error:
                    raise refusal(node, str(error)) from error
        (results,) = module.graph.output_node().args
        return [self._text(each) for each in results]  # type: ignore[union-attr]

    def _text(self, argument: Any, wanted: Any = None) -> Value:
        if isinstance(argument, Node):
            return self._values[argument]
        if isinstance(argument, torch.device) and argument.type == "cpu" and self._source.device:
            return self._source.device
        if not isinstance(argument, list | tuple):
            return literal(argument)
        if (tensor := listed_tensor(argument)) and self._reads_lists[tensor.graph]:
            return f"torch.jit.annotate(List[int], {self._values[tensor]}.tolist())"
        items = f"[{', '.join(map(self._text, argument))}]"
        if wanted is None or (argument and None not in argument):
            return items
        wanted = wanted.getElementType() if wanted.kind() == "OptionalType" else wanted
        return f"torch.jit.annotate({wanted.annotation_str}, {items})"

    def _call(self, node: Node) -> Value:
        target: Any = node.target
        arguments: Any = node.args
        if target is operator.getitem:
            return self._values[arguments[0]][arguments[1]]
        if target is operator.mod:
            return self._assign(node, remainder(*map(self._text, arguments)))
        if target is torch.sym_sum:
            return self._assign(node, " + ".join(map(self._text, pytree.tree_leaves(arguments))))
        if target is torch._C._set_grad_enabled:
            return None
        if target in _ON_NUMBERS and not (target is round and arguments[1:] not in ((), (None,))):
            return self._assign(node, _ON_NUMBERS[target].format(*map(self._text, arguments)))
        if target is torch.ops.higher_order.cond:
            return self._cond(node, *arguments)
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            return self.lower(self._values[arguments[1]], list(map(self._text, arguments[2:])))
        if not isinstance(target, torch._ops.OpOverload) or target.name() == "aten::view.dtype":
            raise TypeError("TorchScript has no such op")
        return self._op(node, target)

    def _op(self, node: Node, op: Any) -> Value:
        parameters = {each.name: each for each in op._schema.arguments}
        given: dict[str, Any] = dict(zip(parameters, node.args, strict=False)) | node.kwargs
        texts = {name: self._text(each, parameters[name].type) for name, each in given.items()}
        if self._check(node, op.name(), given, texts):
            return None
        texts |= self._numbers_as_tensors(op, given, texts)
        texts |= self._batch.respelled(node, op.name(), given)
        if op.name() == "aten::_to_copy" and _is_plain_cast(given):
            before, after = given["self"].meta["val"], node.meta["val"]
            place = f"{texts['device']}, " if given.get("device") else ""
            copy = before.dtype == after.dtype
            return self._assign(node, f"{texts['self']}.to({place}{after.dtype}, copy={copy})")
        if op.name() == "aten::addmm" and _is_linear(given):
            # torch's executor would split an addmm, and round in between.
            weight = self._text(given["mat2"].args[0])
            return self._assign(
                node, f"torch.ops.aten.linear({texts['mat1']}, {weight}, {texts['self']})"
            )
        if op.name() in _BAGS and given.get("padding_idx", -1) < 0:
            op = torch.ops.aten.embedding_bag.default
            texts.pop("padding_idx", None)
        many = len(op._schema.returns) > 1
        others_are_used = many and any(user.args[1] != 0 and user.users for user in node.users)
        if op.name() in _RESPELLED and not others_are_used:
            call = _RESPELLED[op.name()].format_map(texts)
            if many:
                return [self._source.let(call, node)] * len(op._schema.returns)
            return self._assign(node, call)
        listed = [f"{name}={text}" if name in node.kwargs else text for name, text in texts.items()]
        call = f"torch.ops.{op._schema.name.replace('::', '.')}({', '.join(listed)})"
        if not op._schema.returns:
            self._source.add(call, node)
            return None
        if (
            _takes_bool_as_number(op, given)
            and getattr(node.meta["val"], "dtype", None) == torch.bool
        ):
            call += ".to(torch.bool)"
        return self._assign(node, call)

    def _numbers_as_tensors(
        self, op: Any, given: dict[str, Any], texts: dict[str, str]
    ) -> dict[str, str]:
        """Python passes a number for any tensor. TorchScript has overloads for only some of those."""
        seen = {name: getattr(each, "meta", {}).get("val", each) for name, each in given.items()}
        tensors = [each for each in seen.values() if isinstance(each, torch.Tensor)]
        found = {}
        for position, parameter in enumerate(op._schema.arguments):
            value = seen.get(parameter.name)
            is_bool = isinstance(value, bool | torch.SymBool)
            is_first = position == 0 and isinstance(
                value, int | float | torch.SymInt | torch.SymFloat
            )
            writes_bools = (
                is_bool and op._schema.is_mutable and tensors and tensors[0].dtype == torch.bool
            )
            if tensors and (is_first and str(parameter.type) == "Tensor"):
                dtype = torch.result_type(
                    1.0 if isinstance(value, float | torch.SymFloat) else 1, tensors[0]
                )
                found[parameter.name] = (
                    f"torch.ops.aten.scalar_tensor({texts[parameter.name]}, dtype={dtype})"
                )
            elif writes_bools and str(parameter.type) in ("Tensor", "number"):
                found[parameter.name] = (
                    f"torch.ops.aten.scalar_tensor({texts[parameter.name]}, dtype=torch.bool)"
                )
        return found

    def _assign(self, node: Node, expression: str) -> Value:
        seen = node.meta.get("val")
        if isinstance(seen, list | tuple):
            names = [self._source.variable() for _ in seen]
            self._source.add(f"{', '.join(names)}, = {expression}" if names else expression, node)
            return names
        kind = type_of(seen)
        return self._source.let(f"{kind}({expression})" if kind in _NUMBERS else expression, node)

    def _check(self, node: Node, op: str, given: dict[str, Any], texts: dict[str, str]) -> bool:
        """Whether the node is one of export's checks."""
        conditions = {
            "aten::_assert_scalar": {"self": "{self}"},
            "aten::_assert_async": {"self": "bool({self})"},
            "aten::sym_constrain_range": {"min": "{size} >= {min}", "max": "{size} <= {max}"},
            "aten::_assert_tensor_metadata": {"dtype": "{a}.dtype == {dtype}"},
        }.get(op.removesuffix("_for_size").removesuffix(".msg"))
        for name, condition in (conditions or {}).items():
            if given.get(name) is None:
                continue
            message = given.get("assert_msg") or (
                "an assertion of the model failed"
                if name == "self"
                else f"the model was exported for another {name}"
            )
            # It cannot fail otherwise, and a use of the tensor would keep that from being fused.
            unless_usual = self._source.block(f"if {self._any_other_dtype}", node)
            with unless_usual if name == "dtype" else nullcontext():
                self._source.require(condition.format_map(texts), message, node)
        return conditions is not None

    def _cond(self, node: Node, test: Any, yes: Node, no: Node, operands: Sequence[Any]) -> Value:
        results = [self._source.variable() for _ in node.meta["val"]]
        for heading, branch in ((f"if bool({self._text(test)})", yes), ("else", no)):
            with self._source.block(heading, node):
                values = self.lower(self._values[branch], list(map(self._text, operands)))
                for result, value in zip(results, values, strict=True):
                    self._source.add(f"{result} = {value}", node)
        return results
