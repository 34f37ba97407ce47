"""The four subcommands as functions. Results are the dicts that --json prints."""

import json
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch.jit._recursive import wrap_cpp_module

from recfuse._arguments import Model, Requests, native_model, native_requests
from recfuse._library import tools

Result = dict[str, Any]


class MismatchError(RuntimeError):
    """The rewritten model did not give the original's answers."""


def _rewrite(
    model: Model,
    inputs: Requests | None,
    stock_ops: bool,
    passes: Sequence[str],
    skip: Sequence[str],
    preserve: Sequence[str] = (),
    exact: bool = False,
) -> tuple[torch.jit.ScriptModule, Result]:
    names = {"passes": passes, "skip": skip, "preserve": preserve}
    lists = {key: [each] if isinstance(each, str) else list(each) for key, each in names.items()}
    options = json.dumps({"stock_ops": stock_ops, "exact": exact, **lists})
    rewritten, report = tools.optimize(native_model(model), native_requests(inputs), options)
    module = (
        rewritten if isinstance(rewritten, torch.jit.ScriptModule) else wrap_cpp_module(rewritten)
    )
    return module, json.loads(report)


def optimize(
    module: Model,
    example_inputs: Requests | None = None,
    *,
    stock_ops: bool = False,
    passes: Sequence[str] = (),
    skip: Sequence[str] = (),
    preserve: Sequence[str] = (),
    exact: bool = False,
    check: bool = True,
) -> torch.jit.ScriptModule:
    """Returns a faster module with the same answers. `module` stays as it was.

    `example_inputs` is a list of argument tuples for forward. They guide the rewrite, and with
    `check` they verify it, on copies of both modules; a difference raises MismatchError.
    `preserve` names attributes that the server will set, such as "head.temperature".
    Sums may round in another way than the original's, unless `exact`.
    """
    rewritten, _ = _rewrite(module, example_inputs, stock_ops, passes, skip, preserve, exact)
    if check and example_inputs is not None and native_requests(example_inputs):
        verdict = _verify(module, rewritten, example_inputs, device="cpu", exact=False, eval=True)
        if not verdict["ok"]:
            raise MismatchError("; ".join(verdict["differences"][:5]))
    return rewritten


def explain(
    module: Model,
    example_inputs: Requests | None = None,
    *,
    stock_ops: bool = False,
    passes: Sequence[str] = (),
    skip: Sequence[str] = (),
    preserve: Sequence[str] = (),
    exact: bool = False,
) -> Result:
    """What optimize would do: node counts, the guard, and a remark for each (near) match."""
    return _rewrite(module, example_inputs, stock_ops, passes, skip, preserve, exact)[1]


def verify(
    first: Model, second: Model, inputs: Requests, *, device: str = "cpu", exact: bool = False
) -> Result:
    """Compares copies of two models on `inputs`. The result's "ok" says whether they agree."""
    return _verify(first, second, inputs, device=str(device), exact=exact, eval=False)


def _verify(first: Model, second: Model, inputs: Requests, **options: object) -> Result:
    requests = native_requests(inputs)
    if not requests:
        raise ValueError("verify needs at least one request")
    result: Result = json.loads(
        tools.verify(native_model(first), native_model(second), requests, json.dumps(options))
    )
    return result


def profile(
    before: Model,
    after: Model | None = None,
    *,
    inputs: Requests,
    device: str = "cpu",
    engine: str = "auto",
    seconds: float = 2.0,
    html: str | os.PathLike[str] | None = None,
) -> Result:
    """Times two models side by side. Without `after`, `before` is compared with its rewrite."""
    requests = native_requests(inputs)
    if not requests:
        raise ValueError("profile needs at least one request")
    models = tuple(native_model(model) for model in (before, after) if model is not None)
    names = [
        model if isinstance(model, str) else label
        for model, label in zip(models, ("model", "second model"), strict=False)
    ]
    options = {
        "names": names,
        "device": str(device),
        "engine": engine,
        "seconds": seconds,
        "html": None if html is None else os.fspath(html),
    }
    result: Result = json.loads(tools.profile(models, requests, json.dumps(options)))
    return result
