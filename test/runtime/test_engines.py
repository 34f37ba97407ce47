"""Predictor's default must give the interpreter's answers, whatever Static Runtime's kernels do."""

import itertools
import random
import re
from pathlib import Path

import pytest
import torch

import recfuse
from support.answers import assert_same_outcome, reloaded, run
from support.rewriting import without_methods

RULES = "".join(
    map(Path.read_text, sorted((Path(__file__).parents[2] / "passes/rules").glob("*.cpp")))
)
VETTED = [
    f"{op}.{overload}".rstrip(".")
    for ops, overloads in re.findall(r'\{\{("[^{}]*)\},\s*\{[^{}]*\.vetted = \{([^{}]*)\}', RULES)
    for op in re.findall(r'"(.*?)"', ops)
    for overload in re.findall(r'"(.*?)"', overloads)
]
UNVETTED = [
    "torch.stack([x, y], 1)",
    "x / y",
    "x.argmin(1)",
    "x.diff(1, 0)",
    "x.narrow(-1, -2, 2)",
    "x.clamp(y, y + 1)",
]
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.bool]
# Arguments, by the parameter's name or else its type. x and y are matrices of 3 columns.
CHOICES = {
    "self": ["x"],
    "input": ["x"],
    "mat1": ["x"],
    "mat2": ["y.t()"],
    "weight": ["y"],
    "dtype": ["torch.float64", "torch.int32"],
    "memory_format": ["None"],
    "alpha": ["1", "2"],
    "beta": ["1", "0"],
    "shape": ["[-1]", "[len(x), 3, 1]"],
    "size": ["[-1]", "[len(x), 3, 1]"],
    "split_size": ["2", "[1, 2]"],
    "Tensor": ["y", "y.t()", "y.sum()"],
    "Optional[Tensor]": ["None", "y[:, 0]"],
    "List[Tensor]": ["[x, y]", "[y]"],
    "List[Optional[Tensor]]": ["[y > 0]", "[None, y.sum(0) > 0]"],
    "number": ["2", "0.7"],
    "Optional[number]": ["None", "0.5", "1"],
    "int": ["1", "0", "-2"],
    "Optional[int]": ["None", "1"],
    "List[int]": ["[1, 0]", "[1, 2]"],
    "Optional[List[int]]": ["[1]", "[0, 1]", "None"],
    "bool": ["False", "True"],
    "Device": ['torch.device("cpu")'],
    "Optional[Device]": ['torch.device("cpu")'],
}
OTHER_SHAPES = {
    "aten::addmm": {"self": ["x[:, :1]", "y.sum(1)"]},
    "aten::bmm": {"self": ["x.unsqueeze(1)"], "mat2": ["y.unsqueeze(2)"]},
    "aten::item": {"self": ["x[0, 1]", "x[:1, :1]", "x.sum()"]},
    "aten::index.Tensor_hacked_twin": {"indices": ["[y > 0]"]},
}
CALLS_PER_KERNEL = 4


def compiled(expression):
    model = without_methods(torch.nn.Module().eval())
    model.define(f"def forward(self, x: Tensor, y: Tensor):\n  return {expression}\n")
    return model


def overloads_in(model):
    schemas = (node.schema() for node in model.graph.nodes())
    return {schema.split("(")[0] for schema in schemas}


def models_of(overload):
    """Calls of just that overload, drawn from all that its schema allows, and that can succeed."""
    name, _, variant = overload.partition(".")
    schemas = torch._C._jit_get_schemas_for_operator(name)
    schema = next(each for each in schemas if each.overload_name == variant)
    known = CHOICES | OTHER_SHAPES.get(overload, {})
    choices = []
    for each in schema.arguments:
        options = known.get(each.name) or known[str(each.type)]
        if each.name == "dtype" and "Optional" in str(each.type):
            options = [*options, "None"]
        choices.append([f"{each.name}=" * each.kwarg_only + option for option in options])
    calls = list(itertools.product(*choices))
    random.Random(0).shuffle(calls)
    for arguments in calls:
        try:
            model = compiled(f"torch.ops.{name.replace('::', '.')}({', '.join(arguments)})")
        except RuntimeError:
            continue
        if overload in overloads_in(model) and not run(model, (torch.ones(2, 3),) * 2).error:
            yield model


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
        wide(1)[:, :3].expand(4, 3),
        plain,
    ]


def assert_same_answers_on_awkward_tensors(predictor, model):
    for dtypes in itertools.product(DTYPES, DTYPES):
        for request in zip(*map(awkward_matrices, dtypes), strict=True):
            with torch.jit.optimized_execution(False):
                assert_same_outcome(run(predictor, request), run(model, request))


@pytest.mark.parametrize("overload", VETTED)
def test_vetted_kernel(overload):
    served = ((recfuse.Predictor(model, rewrite=False), model) for model in models_of(overload))
    planned = (each for each in served if each[0].engine == "Static Runtime")
    tried = list(itertools.islice(planned, CALLS_PER_KERNEL))
    assert tried
    for predictor, model in tried:
        assert_same_answers_on_awkward_tensors(predictor, model)


def test_every_vetted_row_is_read():
    assert len(VETTED) > RULES.count(".vetted =") > 25


LAYERS = [
    "torch.ops.aten.linear(x.unsqueeze(0), y, y[:, 0])",
    "torch.addmm(y[:, 0], x, y.t())",
    "x.view(2, -1, x.size(1)).transpose(0, 1) @ y.t()",
    "x.sigmoid(), y.tanh(), x.softmax(1)",
    "x.sum(0), x.mean(1), x.sum()",
    "torch.add(x, y[0], alpha=0.3).relu() * 0.7 - x.clamp(0.1)",
]


@pytest.mark.parametrize(
    ("expression", "engine"),
    [
        *((each, "auto") for each in LAYERS),
        ("torch.layer_norm(x, [1024]), x.abs().log()", "static"),
    ],
)
def test_exact_model_keeps_its_bits_in_static_runtime(expression, engine):
    model = compiled(expression)
    predictor = recfuse.Predictor(reloaded(recfuse.optimize(model, exact=True)), engine=engine)
    assert predictor.engine == "Static Runtime"
    for rows in (48, 48, 2, 768):
        request = torch.randn(rows, 1024), torch.randn(40, 1024)
        # Once it is warm, torch's executor splits addmm in two, and so rounds in a third way.
        with torch.jit.optimized_execution(False):
            assert_same_outcome(run(predictor, request), run(model, request))


@pytest.mark.parametrize("expression", UNVETTED)
def test_other_kernel_is_avoided(expression):
    predictor = recfuse.Predictor(compiled(expression), rewrite=False)
    assert "is not known to give the same answers" in predictor.engine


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
