"""How far a ranker's rewrite may be from its original."""

import copy

import torch

from support.answers import assert_equal, assert_same_outcome, run

USUAL, MOST = 1e-5, 1e-3
TRIALS, MARGIN = 8, 32


def nudged(tensor):
    """Each element moves by about its last bit."""
    return tensor * (1 + torch.randint_like(tensor, -1, 2) * 2**-23)


def spreads_of(original, arguments, expected):
    """For each element of the results, the most that it moves when weights and inputs are nudged."""
    module, spreads = copy.deepcopy(original), [torch.zeros_like(each).float() for each in expected]
    request, count = arguments
    for _ in range(TRIALS):
        for name, weight in original.state_dict().items():
            getattr(module, name).copy_(nudged(weight))
        inputs = {name: nudged(request[name]) for name in ("x", "user", "events")}
        with torch.jit.optimized_execution(False):
            results = run(module, (request | inputs, count)).result
        for spread, result, wanted in zip(spreads, results, expected, strict=True):
            spread.copy_(spread.fmax((result.float() - wanted.float()).abs()))
    return spreads


def assert_rounds_alike(outcome, expected, original, arguments):
    """An element gets more than USUAL only as far as the original itself is unsteady there."""
    try:
        assert_same_outcome(outcome, expected, rtol=USUAL, atol=USUAL)
    except AssertionError:
        assert_same_outcome(outcome, expected, rtol=MOST, atol=MOST)
        spreads = spreads_of(original, arguments, expected.result)
        for actual, wanted, spread in zip(outcome.result, expected.result, spreads, strict=True):
            excused = (actual.float() - wanted.float()).abs() <= MARGIN * spread
            assert_equal(actual.where(~excused, wanted), wanted, rtol=USUAL, atol=USUAL)
