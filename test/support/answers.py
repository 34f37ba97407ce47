"""Runs models and compares everything that a caller can observe."""

import copy
import io
import math
from dataclasses import dataclass
from typing import Any

import torch


def reloaded(module):
    buffer = io.BytesIO()
    torch.jit.save(module, buffer)
    buffer.seek(0)
    return torch.jit.load(buffer)


@dataclass
class Outcome:
    result: Any
    error: str | None
    arguments: Any


def run(model, request):
    """On a copy of the request, which keeps its strides and what it shares."""
    arguments = copy.deepcopy(request)
    try:
        with torch.no_grad():
            return Outcome(model(*arguments), None, arguments)
    except (RuntimeError, IndexError, ValueError, torch.jit.Error) as error:
        return Outcome(None, str(error), arguments)


def is_dense(tensor):
    return tensor.is_cpu and tensor.layout == torch.strided


def assert_equal(actual, expected, exact=True, **tolerance):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        # The usual case, in a tenth of the time.
        if (
            is_dense(actual)
            and is_dense(expected)
            and actual.dtype == expected.dtype
            and actual.equal(expected)
        ):
            return
        tolerance = tolerance or ({"rtol": 0, "atol": 0} if exact else {})
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_equal(list(actual.values()), list(expected.values()), exact, **tolerance)
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for each, wanted in zip(actual, expected, strict=True):
            assert_equal(each, wanted, exact, **tolerance)
    elif hasattr(expected, "__dict__"):
        assert_equal(vars(actual), vars(expected), exact, **tolerance)
    elif isinstance(expected, float) and math.isnan(expected):
        assert math.isnan(actual)
    else:
        assert actual == expected


def assert_same_outcome(actual, expected, exact=True, **tolerance):
    assert (actual.error is None) == (expected.error is None), actual.error or expected.error
    assert_equal(actual.result, expected.result, exact, **tolerance)
    assert_equal(actual.arguments, expected.arguments)


def ops_run_by(model, *request):
    """The names of the ops in a call, once an earlier call has done what is done only once."""
    model(*request)
    with torch.autograd.profiler.profile() as profile:
        model(*request)
    return {each.name for each in profile.function_events}
