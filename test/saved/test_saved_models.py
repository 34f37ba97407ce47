"""Models that each released format version wrote must load and give their answers."""

from pathlib import Path

import pytest
import torch

from support.answers import assert_equal, ops_run_by

MODELS = sorted(path for path in Path(__file__).parent.glob("v*/*.pt") if path.stem != "expected")


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name} {path.stem}")
def test_saved_model(path):
    expected = torch.load(path.with_name("expected.pt"))
    module = torch.jit.load(path)
    assert f"recfuse::{path.stem.split('-')[0]}" in str(module.graph)
    assert_equal(module(expected["request"]), expected["answers"][path.stem])


def test_every_op_is_covered():
    graphs = "".join(str(torch.jit.load(path).graph) for path in MODELS)
    names = {schema.name.rstrip("_0123456789") for schema in torch._C._jit_get_all_schemas()}
    helpers = {
        "recfuse::forget_weights",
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
