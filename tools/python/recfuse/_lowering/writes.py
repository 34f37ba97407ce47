"""What the nodes of a graph may change."""

from typing import Any

import torch
from torch.fx import Node


def trains(node: torch.fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    names = [each.name for each in schema.arguments] if schema else []
    given: dict[str, Any] = dict(zip(names, node.args, strict=False))
    return given.get("training") is True or (given.get("train") is True and given.get("p") != 0)


def may_be_written(node: Node) -> bool:
    """Also through a view, in a block, or as the statistics of a norm in training."""
    for user in node.users:
        schema = getattr(user.target, "_schema", None)
        if isinstance(user.target, torch._ops.HigherOrderOperator):
            blocks = [
                getattr(node.graph.owning_module, str(each.target))
                for each in user.all_input_nodes
                if each.op == "get_attr"
            ]
            inner = [each for block in blocks for each in block.graph.find_nodes(op="placeholder")]
            if any(map(may_be_written, inner)) or may_be_written(user):
                return True
        elif schema is None:
            if user.op == "call_function" and may_be_written(user):
                return True
        else:
            names = [each.name for each in schema.arguments]
            given = dict(zip(names, user.args, strict=False)) | user.kwargs
            for parameter in schema.arguments:
                value, alias = given.get(parameter.name), parameter.alias_info
                if node not in (value if isinstance(value, list | tuple) else [value]):
                    continue
                if trains(user) and parameter.name.startswith("running_"):
                    return True
                if alias is not None and (alias.is_write or may_be_written(user)):
                    return True
    return False
