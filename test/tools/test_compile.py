"""torch.compile(model, backend="recfuse")."""

import logging

import pytest
import torch
from torch import nn

from support.answers import assert_equal, ops_run_by
from support.steps import in_steps
from tools.models import sequence_models


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def compiled(model, **options):
    return torch.compile(model, backend="recfuse", options=options)


def assert_close(answer, expected):
    assert_equal(answer, expected, rtol=1e-4, atol=1e-5)


class Ranker(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.breaks, self.table = breaks, nn.Embedding(30, 32)
        self.layers = nn.Sequential(nn.Linear(96, 64), nn.BatchNorm1d(64), nn.ReLU())
        self.head = nn.Linear(64, 2)

    def forward(self, ids):
        x = self.layers(self.table(ids).view(ids.size(0), -1))
        if self.breaks and x.sum() > 0:
            x[:, 0] = torch.tensor(3.0)
        return {"scores": self.head(x).sigmoid()}


def ids(batch):
    return torch.randint(30, (batch, 3))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("breaks", [False, True])
def test_each_batch_is_served_in_the_steps(mode, breaks):
    model = Ranker(breaks).eval()
    fast = compiled(model)
    with mode():
        for request in map(ids, (8, 1, 2, 70)):
            assert_close(in_steps(fast, request), model(request))
        with pytest.raises((IndexError, RuntimeError)):
            fast(request + 30)


@pytest.mark.parametrize("by_freezing", [False, True])
def test_weights_that_dynamo_keeps_in_the_graph_are_fused_and_followed(by_freezing):
    model, request = Ranker().eval(), ids(5)
    if not by_freezing:
        torch._dynamo.mark_static_address(model.layers[1].running_mean, guard=True)
    with torch._inductor.config.patch(freezing=by_freezing):
        fast = compiled(model)
        for _ in range(2):
            assert_close(in_steps(fast, request), model(request))
            model.layers[1].running_mean.add_(1)
            model.head.weight.mul_(2)


def test_weights_are_followed_and_modules_keep_their_own():
    model, other, request = Ranker().eval(), Ranker().eval(), ids(5)
    fast, second = compiled(model), compiled(other)
    changes = [
        lambda: None,
        lambda: model.load_state_dict(Ranker().state_dict()),
        lambda: model.layers[1].running_mean.add_(1),
        lambda: setattr(model.head, "weight", nn.Parameter(torch.randn(2, 64))),
        lambda: setattr(model.head.weight, "data", torch.randn(2, 64)),
        lambda: model.layers[0].weight.data.mul_(2),
        lambda: (model.train()(request), model.eval()),
    ]
    for change in changes:
        change()
        assert_close(in_steps(fast, request), model(request))
        assert_close(in_steps(second, request), other(request))


def test_weights_that_were_made_in_inference_mode_are_followed():
    with torch.inference_mode():
        model, request = Ranker().eval(), ids(5)
        fast = compiled(model)
        for _ in range(2):
            assert_close(in_steps(fast, request), model(request))
            model.load_state_dict(Ranker().state_dict())


def test_dynamic_graph_is_fused_with_its_floats():
    model, request = Ranker().eval(), ids(5)
    fast = torch.compile(model, backend="recfuse", dynamic=True)
    assert_close(in_steps(fast, request), model(request))


def test_write_in_place_keeps_its_gradient():
    with torch.enable_grad():
        leaf = torch.ones(2, requires_grad=True)
        compiled(lambda x: x.mul_(2))(own := leaf + 0)
        own.sum().backward()
    assert leaf.grad.tolist() == [2, 2]


def test_writes_reach_the_callers_tensors():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(2)
            self.register_buffer("calls", torch.zeros(2))

        def forward(self, x):
            self.calls[1:].add_(1)
            return self.norm(x.mul_(2)) + self.calls

    model, twin = Counts(), Counts()
    fast = compiled(model)
    for _ in range(3):
        x = torch.randn(4, 2)
        own = x.clone()
        assert_close((fast(own), own), (twin(x), x))
    assert_close(model.state_dict(), twin.state_dict())


def test_options_reach_the_rewrite():
    model, request = Ranker().eval(), ids(200)
    assert_equal(compiled(model, exact=True)(request), model(request))
    torch.compiler.reset()
    torch.ops.recfuse_tools.emulate_precisions(True)
    change = compiled(model, precision="int8")(request)["scores"] - model(request)["scores"]
    torch.ops.recfuse_tools.emulate_precisions(False)
    assert 1e-5 < change.abs().max() < 0.02
    for options, cause in (({"exakt": True}, "has no exakt"), ({"precision": "int3"}, "int3")):
        torch.compiler.reset()
        with pytest.raises(Exception, match=cause):
            compiled(model, **options)(request)


def test_graph_that_needs_gradients_runs_as_it_is(caplog):
    model, request = Ranker().eval(), ids(4)
    with torch.enable_grad(), caplog.at_level(logging.WARNING, "recfuse"):
        compiled(model)(request)["scores"].sum().backward()
    assert model.head.weight.grad.any() and "it needs gradients" in caplog.text


def test_graph_that_cannot_be_lowered_runs_as_it_is(caplog):
    with caplog.at_level(logging.WARNING, "recfuse"):
        assert compiled(lambda x: x.view(torch.int32) + 1)(torch.zeros(2)).tolist() == [1, 1]
    assert "aten.view.dtype" in caplog.text


def test_model_that_neither_exports_nor_traces():
    options = {
        "mask_ratio": 0.2,
        "MASK_ITEM_SEQ": "m",
        "POS_ITEMS": "p",
        "NEG_ITEMS": "n",
        "MASK_INDEX": "i",
    }
    model = sequence_models.recbole_transformer("BERT4Rec", 10, 50, **options).eval()
    fast = compiled(model.full_sort_predict)
    for batch in (2, 1):
        draw = sequence_models.Draw(batch, batch, 10)
        request = {"items": draw.history(50), "length": draw.lengths}
        assert_close(fast(request), model.full_sort_predict(request))
    assert "aten::linear" not in ops_run_by(fast, request)
