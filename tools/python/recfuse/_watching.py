"""What a server asks of a model."""

import json
from typing import Any

import torch

from recfuse._arguments import Requests
from recfuse._library import tools
from recfuse._models import Model, take


def tables(model: Model, example_inputs: Requests | None = None) -> list[dict[str, Any]]:
    """The name, rows, width, dtype and features of each table. Only an eager model needs inputs."""
    return list(json.loads(tools.tables(take(model, example_inputs).model)))


def counters(module: torch.jit.ScriptModule) -> dict[str, Any]:
    """As Predictor.counters(), for a rewritten module that is called directly."""
    if not isinstance(module, torch.jit.ScriptModule):
        raise TypeError(f"got a {type(module).__name__}; pass a rewritten module")
    return dict(json.loads(tools.counters(module._c)))
