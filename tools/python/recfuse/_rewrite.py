"""The subcommands as functions. Results are the dicts that --json prints."""

import json
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.jit._recursive import wrap_cpp_module

from recfuse._arguments import Requests
from recfuse._library import tools
from recfuse._models import Model, Taken, dress, take
from recfuse._precision import Precision, precision_options, warn_of_precision

Result = dict[str, Any]


class MismatchError(RuntimeError):
    """The rewritten model did not give the original's answers."""


def _rewrite(
    taken: Taken,
    stock_ops: bool,
    passes: Sequence[str],
    skip: Sequence[str],
    preserve: Sequence[str] = (),
    exact: bool = False,
    precision: Precision = "float32",
    tolerance: float | None = None,
) -> tuple[torch.jit.ScriptModule, Result]:
    names = {"passes": passes, "skip": skip, "preserve": preserve}
    lists = {key: [each] if isinstance(each, str) else list(each) for key, each in names.items()}
    rounding = precision_options(precision, tolerance)
    options = json.dumps({"stock_ops": stock_ops, "exact": exact, **lists, **rounding})
    rewritten, report = tools.optimize(taken.model, taken.requests, options)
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
    precision: Precision = "float32",
    tolerance: float | None = None,
    check: bool = True,
    device: str = "cpu",
) -> torch.jit.ScriptModule:
    """Returns a faster module with the same answers. `module` stays as it was.

    `example_inputs` is a list of argument tuples for forward. They guide the rewrite, and with
    `check` they verify it on `device`, on copies of both; a difference raises MismatchError.
    `preserve` names attributes that the server will set, such as "head.temperature".
    Sums may round in another way than the original's, unless `exact`.
    With a `precision` of "int8" or "bfloat16", layers multiply in that, as long as no result changes
    by more than `tolerance` on the examples. By default, that is 15% of the result's spread.
    """
    taken = take(module, example_inputs)
    rewritten, report = _rewrite(
        taken, stock_ops, passes, skip, preserve, exact, precision, tolerance
    )
    warn_of_precision(report)
    if check and taken.requests:
        verdict = _verify(taken, rewritten._c, device=str(device), exact=exact, for_optimize=True)
        if "skipped" in verdict:
            warnings.warn(f"not verified: {verdict['skipped']}", stacklevel=2)
        elif not verdict["ok"]:
            raise MismatchError("; ".join(verdict["differences"][:5]))
    dress(rewritten, taken.extra_files)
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
    precision: Precision = "float32",
    tolerance: float | None = None,
) -> Result:
    """What optimize would do: node counts, the guard, and a remark for each (near) match."""
    return _rewrite(
        take(module, example_inputs), stock_ops, passes, skip, preserve, exact, precision, tolerance
    )[1]


def verify(
    first: Model, second: Model, inputs: Requests, *, device: str = "cpu", exact: bool = False
) -> Result:
    """Compares copies of two models on `inputs`. The result's "ok" says whether they agree."""
    taken, other = take(first, inputs), take(second, inputs).model
    return _verify(taken, other, device=str(device), exact=exact, for_optimize=False)


def _verify(first: Taken, second: Any, **options: object) -> Result:
    if not first.requests:
        raise ValueError("verify needs at least one request")
    result: Result = json.loads(
        tools.verify(first.model, second, first.requests, json.dumps(options))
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
    for given in (before, after, inputs):
        if html is not None and _is_same_file(html, given):
            raise ValueError(f"{html} would replace the input {given}. Name another output.")
    given_models = [model for model in (before, after) if model is not None]
    taken = [take(model, inputs) for model in given_models]
    models, requests = tuple(each.model for each in taken), taken[0].requests
    if not requests:
        raise ValueError("profile needs at least one request")
    names = [
        os.fspath(model) if isinstance(model, str | os.PathLike) else label
        for model, label in zip(given_models, ("model", "second model"), strict=False)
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


def _is_same_file(*paths: Any) -> bool:
    exist = all(isinstance(path, str | os.PathLike) and os.path.exists(path) for path in paths)
    return exist and os.path.samefile(*paths)
