"""Tells whether row programs ran their steps, or left them for torch's calls."""

from collections import Counter
from contextlib import contextmanager

import torch

import recfuse
from support.answers import assert_equal, ops_run_by

# Each model that in_steps() is given has one of these.
TELLTALES = {"aten::batch_norm", "aten::embedding", "aten::linear", "aten::tanh"}
TELLTALES |= {"fbgemm::jagged_to_padded_dense"}


@contextmanager
def fallbacks_counted():
    """A Counter that, after the block, holds the reasons of the fallbacks in it."""
    before, new = Counter(recfuse.fallbacks()), Counter()
    yield new
    new.update(Counter(recfuse.fallbacks()) - before)
    assert not any(reason.startswith("internal error") for reason in new), dict(new)


@contextmanager
def no_fallback():
    with fallbacks_counted() as reasons:
        yield
    assert not reasons, f"it left the steps: {dict(reasons)}"


def in_steps(module, *request):
    """The module's answer. A path with no row program counts no fallback, but runs torch's ops."""
    with torch.no_grad(), no_fallback():
        answer = module(*request)
        ops = TELLTALES & ops_run_by(module, *request)
    assert not ops, f"torch ran {ops}"
    return answer


def assert_served_in_steps(module, original, request, tolerance=2e-5):
    with torch.no_grad():
        expected = original(*request)
    assert_equal(in_steps(module, *request), expected, rtol=tolerance, atol=tolerance)
