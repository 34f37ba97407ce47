"""Python's Predictor takes and returns what the module does."""

import io
from collections import OrderedDict
from typing import NamedTuple, Optional

import pytest
import torch
from torch import Tensor, nn

import recfuse
from recfuse._library import quick_call
from support.answers import assert_equal
from support.rewriting import as_module

X = torch.randn(3, 4)


class Scores(NamedTuple):
    click: Tensor
    buy: Tensor


class Ranker(nn.Module):
    def forward(
        self,
        fields: dict[str, Tensor],
        scale: float = 1.0,
        bias: Optional[Tensor] = None,
        device: Optional[torch.device] = None,
    ) -> dict[str, list[Scores]]:
        x = fields["x"].to(device) * scale
        return {"all": [Scores(x if bias is None else x + bias, fields["y"] * 2)]}


CALLS = [
    (({"x": X, "y": X + 1},), {}),
    (({"y": X, "x": X + 1}, 2), {}),
    (({"x": X, "y": X, "unused": X},), {"bias": X[0], "device": "cpu"}),
    ((OrderedDict(x=X, y=X),), {"scale": 0.5}),
    ((), {"scale": 3.0, "fields": {"x": nn.Parameter(X), "y": X}}),
]


@pytest.mark.parametrize("engine", ["auto", "interpreter", "static"])
def test_arguments_and_results_are_the_modules(engine):
    model = torch.jit.script(Ranker().eval())
    predictor = recfuse.Predictor(model, [(CALLS[0][0][0], 1.0, None, "cpu")], engine=engine)
    for arguments, named in CALLS * 2:
        (actual,), (expected,) = (each(*arguments, **named)["all"] for each in (predictor, model))
        assert actual._fields == ("click", "buy")
        assert_equal(tuple(actual), tuple(expected))


@pytest.mark.parametrize(
    ("arguments", "named", "cause"),
    [
        (({"x": X, "y": X},), {"scael": 2.0}, "scael"),
        (({"x": X, "y": 3},), {}, "for argument 'fields'"),
        (({"x": X, "y": X},), {"fields": {}}, "specified both as positional and keyword"),
        (({"x": X, "y": X}, 2.0, None, None, 5), {}, "at most 5 argument"),
        ((), {}, "missing value for argument 'fields'"),
    ],
)
def test_a_wrong_call_names_its_fault(arguments, named, cause):
    with pytest.raises(RuntimeError, match=cause):
        recfuse.Predictor(torch.jit.script(Ranker().eval()))(*arguments, **named)


def test_keys_that_change_between_calls():
    def total(self, fields: dict[str, Tensor]):
        return fields.keys(), torch.cat(fields.values())

    predictor = recfuse.Predictor(as_module(total))
    for keys in (["a", "b"], ["b", "a"], ["b"], ["b", "é", "a"]):
        fields = {key: X + i for i, key in enumerate(keys)}
        assert predictor(fields)[0] == keys
        assert_equal(predictor(fields)[1], torch.cat(list(fields.values())))


def test_usual_calls_bypass_torchs_conversion():
    def pick(self, fields: dict[str, list[Tensor]], at: int, by: Optional[float] = None):
        return fields["x"][at] * (1.0 if by is None else by)

    forward = as_module(pick)._c._get_method("forward")
    call = quick_call.bind(forward, lambda *arguments, **named: "left to torch")
    assert_equal(call(({"x": [X, X + 1]}, 1), {}), X + 1)
    assert_equal(call(({"x": [X]},), {"by": 2, "at": 0}), X * 2)
    for unusual in (({"x": (X,)}, 0), ({"x": [X]}, 2**70), ({"x": [X]}, True), ({"x": [X]},)):
        assert call(unusual, {}) == "left to torch"


def test_note_names_the_node_that_rules_out_static_runtime():
    def writes(self, x: Tensor):
        return x.add_(1)

    assert "aten::add_ at " in recfuse.Predictor(as_module(writes)).engine


def test_optimize_of_a_path_keeps_the_extra_files(tmp_path):
    model = torch.jit.script(nn.Linear(4, 2).eval())
    model.save(tmp_path / "model.pt", _extra_files={"meta/config": b"\0\xff"})
    fast, buffer = recfuse.optimize(tmp_path / "model.pt", [(X,)]), io.BytesIO()
    fast.save(tmp_path / "a.pt")
    torch.jit.save(fast, tmp_path / "b.pt")
    torch.jit.save(fast, buffer)
    for file in (tmp_path / "a.pt", tmp_path / "b.pt", io.BytesIO(buffer.getvalue())):
        extras = {"meta/config": ""}
        torch.jit.load(file, _extra_files=extras)
        assert extras == {"meta/config": b"\0\xff"}
