"""How far a rewrite that rounds may be from its original."""

import copy
from dataclasses import replace

import torch
from torch.nn.functional import pad

from support.answers import assert_equal, assert_same_outcome, run

USUAL, MOST = 1e-5, 1e-3
TRIALS, MARGIN = 8, 32
INPUTS = ("x", "user", "events", "features")


def nudged(tensor):
    """Each element moves by about its last bit."""
    return tensor * (1 + torch.randint_like(tensor, -1, 2) * 2**-23)


def spreads_of(original, arguments, expected):
    """For each element of the results, the most that it moves when weights and inputs are nudged."""
    module, spreads = copy.deepcopy(original), [torch.zeros_like(each).float() for each in expected]
    request, *others = arguments
    for _ in range(TRIALS):
        for name, weight in original.state_dict().items():
            getattr(module, name).copy_(nudged(weight))
        inputs = {name: nudged(request[name]) for name in INPUTS if name in request}
        with torch.jit.optimized_execution(False):
            results = run(module, (request | inputs, *others)).result
        for spread, result, wanted in zip(spreads, results, expected, strict=True):
            spread.copy_(spread.fmax((result.float() - wanted.float()).abs()))
    return spreads


def assert_rounds_alike(outcome, expected, original, arguments, usual=USUAL, most=MOST):
    """An element gets more than `usual` only as far as the original itself is unsteady there."""
    try:
        assert_same_outcome(outcome, expected, rtol=usual, atol=usual)
    except AssertionError:
        assert_same_outcome(outcome, expected, rtol=most, atol=most)
        spreads = spreads_of(original, arguments, expected.result)
        for actual, wanted, spread in zip(outcome.result, expected.result, spreads, strict=True):
            excused = (actual.float() - wanted.float()).abs() <= MARGIN * spread
            assert_equal(actual.where(~excused, wanted), wanted, rtol=usual, atol=usual)


def with_ties_alike(outcome, expected, tolerance):
    """For a result of top-k: the outcome, with the expected ids wherever scores may be tied."""
    if outcome.error or expected.error or len(expected.result) < 2:
        return outcome
    (scores, ids), wanted = outcome.result, expected.result
    ties = torch.isclose(wanted[0][:, 1:], wanted[0][:, :-1], 4 * tolerance, 4 * tolerance, True)
    moved = ~torch.isclose(scores, wanted[0], tolerance, tolerance, True).all(1, keepdim=True)
    free = pad(ties, (1, 0)) | pad(ties, (0, 1), value=True) | moved
    return replace(outcome, result=[scores, ids.where(~free, wanted[1])])
