"""Predictor's default must give the interpreter's answers, whatever Static Runtime's kernels do."""

import itertools
import re
from pathlib import Path

import pytest
import torch

import recfuse
from support.answers import assert_same_outcome, run
from support.rewriting import without_methods

VETTED = [
    "[x, y][len(x) % 2] + y",
    "x - y + 1.5",
    "x * y * x.numel()",
    "x.relu(), x.sigmoid(), x.tanh(), x.clamp(0.5, None)",
    "torch.cat([x, y], 1), torch.cat([y, x])",
    "x.sum(1), y.sum(), x.softmax(1, dtype=torch.float64)",
    "x.mean(1)",
    "torch.ops.aten.linear(x, y, y[:, 0])",
    "x @ y.transpose(0, 1), torch.mm(x, y.permute(1, 0))",
    "torch.addmm(x[:, :1], x, y.t())",
    "torch.bmm(x.unsqueeze(1), y.unsqueeze(2)).squeeze(1)",
    "x.to(y.dtype), x.to(torch.float16, copy=True), y.clone()",
    "x.reshape(-1), y.flatten(), x.view(x.size(0), 3, 1)",
    "x.narrow(1, 1, 2), x.narrow(1, -2, x.dim()), y.split([1, 2], 1)",
    "x[y > 0]",
]
UNVETTED = ["torch.stack([x, y], 1)", "x / y", "x.argmin(1)", "x.diff(1, 0)", "x.narrow(-1, -2, 2)"]
DTYPES = [torch.float32, torch.float16, torch.float64, torch.int64]


def compiled(expression):
    model = without_methods(torch.nn.Module().eval())
    model.define(f"def forward(self, x: Tensor, y: Tensor):\n  return {expression}\n")
    return model


def awkward_matrices(dtype):
    def wide(rows):
        return (torch.randn(rows, 6) * 3).to(dtype)

    odd = torch.tensor([[1.0, torch.nan, -1.0], [torch.inf, 0.0, 2.0]])
    odd = odd if dtype.is_floating_point else odd.nan_to_num(0, 9)
    plain = wide(1).view(2, 3)
    return [
        plain,
        wide(5)[:, ::2],
        wide(3).t(),
        wide(0)[:, :3],
        odd.to(dtype),
        wide(7)[:, :3],
        plain,
    ]


@pytest.mark.parametrize("expression", VETTED + UNVETTED)
def test_same_answers_on_awkward_tensors(expression):
    model = compiled(expression)
    predictor = recfuse.Predictor(model, rewrite=False)
    assert (predictor.engine == "Static Runtime") == (expression in VETTED), predictor.engine
    for dtypes in itertools.product(DTYPES, DTYPES):
        for request in zip(*map(awkward_matrices, dtypes), strict=True):
            with torch.jit.optimized_execution(False):
                assert_same_outcome(run(predictor, request), run(model, request))


def test_each_vetted_kernel_is_tried():
    source = (Path(__file__).parents[2] / "runtime/engine_choice.cpp").read_text()
    vetted = set(re.findall(r"aten::\w+", source.split("kVettedKernels{")[1].split("}")[0]))
    tried = {node.kind() for each in VETTED for node in compiled(each).inlined_graph.nodes()}
    assert vetted
    assert vetted <= tried


@torch.jit.interface
class Layer(torch.nn.Module):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        pass


def test_model_that_cannot_be_frozen_runs_in_the_interpreter():
    class Chooser(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList([torch.nn.ReLU(), torch.nn.Tanh()])

        def forward(self, x: torch.Tensor, choice: int):
            layer: Layer = self.layers[choice]
            return layer.forward(x)

    model = torch.jit.script(Chooser().eval())
    predictor = recfuse.Predictor(model, rewrite=False)
    assert "cannot freeze" in predictor.engine
    for choice in range(3):
        request = (torch.randn(4), choice)
        assert_same_outcome(run(predictor, request), run(model, request))
