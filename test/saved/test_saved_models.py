"""Models that each released format version wrote must load and give their answers."""

from pathlib import Path

import pytest
import torch

import recfuse
from saved.make import original
from support.answers import assert_equal, assert_same_outcome, ops_run_by, run
from support.steps import in_steps, no_fallback

HERE = Path(__file__).parent
MODELS = sorted(path for path in HERE.glob("v[0-9]/*.pt") if path.stem != "expected")
WHOLE_MODELS = sorted(path for path in HERE.glob("v*-models/*.pt") if "." not in path.stem)


def name_of(path):
    return f"{path.parent.name} {path.stem}"


@pytest.mark.parametrize("path", MODELS, ids=name_of)
def test_saved_model(path):
    expected = torch.load(path.with_name("expected.pt"))
    module = torch.jit.load(path)
    assert f"recfuse::{path.stem.split('-')[0]}" in str(module.graph)
    with no_fallback():
        assert_equal(module(expected["request"]), expected["answers"][path.stem])


def other_requests(request):
    """FBGEMM trusts its offsets, so these keep to what each program in make.py takes for granted."""
    for lengths in ([1, 2], [1, 8], [1, 0, 1, 1], [1, 3, 0, 1], [1, 1, 0, 2, 1, 2]):
        ids = torch.tensor([2, 0, 1] + [2] * (sum(lengths) - 3))
        x = torch.randint(-3, 9, (len(lengths), 4)).float()
        yield (request | {"x": x, "lengths": torch.tensor(lengths).int(), "ids": ids},)


@pytest.mark.parametrize("path", MODELS, ids=name_of)
def test_saved_model_at_other_batches_and_lengths(path):
    module, model = torch.jit.load(path), original(path.stem)
    requests = other_requests(torch.load(path.with_name("expected.pt"))["request"])
    outcomes = [(request, run(model, request)) for request in requests]
    answered = [(request, outcome) for request, outcome in outcomes if outcome.error is None]
    assert len(answered) > 1
    for request, expected in answered:
        with no_fallback():
            assert_same_outcome(run(module, request), expected)
        if path.stem == "row_program":
            assert_equal(in_steps(module, *request), expected.result)


@pytest.mark.parametrize("path", WHOLE_MODELS, ids=name_of)
def test_whole_model_stays_in_the_steps(path):
    module, pairs = torch.jit.load(path), torch.load(path.with_suffix(".expected.pt"))
    assert len(pairs) > 3
    for request, answer in pairs:
        assert_equal(in_steps(module, *request), answer, rtol=1e-5, atol=1e-5)


def test_saved_model_knows_that_it_is_exact():
    path = HERE / "v4" / "row_program-exact.pt"
    request = torch.load(path.with_name("expected.pt"))["request"]
    verdict = recfuse.verify(original(path.stem), path, [(request,)])
    assert verdict["ok"] and verdict["exact"]


def test_saved_model_keeps_its_precision_and_tolerance():
    path = HERE / "v5-rounded" / "int8.pt"
    request, answer = torch.load(path.with_name("expected.pt"))
    torch.ops.recfuse_tools.emulate_precisions(True)
    change = (in_steps(torch.jit.load(path), request) - answer).abs().max()
    torch.ops.recfuse_tools.emulate_precisions(False)
    assert 1e-4 < change < 0.05
    assert recfuse.verify(path, path, [(request,)])["changes"]["tolerance"] == 0.05


def test_every_op_is_covered():
    graphs = "".join(str(torch.jit.load(path).graph) for path in MODELS)
    names = {schema.name.rstrip("_0123456789") for schema in torch._C._jit_get_all_schemas()}
    helpers = {
        "recfuse::fallbacks",
        "recfuse::forget_weights",
        "recfuse::product_kernel",
        "recfuse::regroup_plan",
        "recfuse::row_cache",
        "recfuse::simd",
    }
    assert [
        name for name in names - helpers if name.startswith("recfuse::") and name not in graphs
    ] == []


def test_saved_model_follows_its_weights():
    path = Path(__file__).with_name("v2") / "current_weights.pt"
    expected, module = torch.load(path.with_name("expected.pt")), torch.jit.load(path)
    assert "aten::sum" not in ops_run_by(module, expected["request"])
    module.table.data.zero_()
    module.recfuse_refresh()
    assert_equal(module(expected["request"]), [torch.ones(2, 1)])
