"""The check passes what rounding explains, element by element, and nothing else."""

import copy

import pytest
import torch
from torch import Tensor, nn

import recfuse
from support import planted_layers
from support.answers import reloaded
from support.rewriting import as_module, without_methods


def agree(first, second, *request):
    return recfuse.verify(first, second, [request])["ok"]


def of_lines(*lines, **weights):
    """A model of `x`, whose last line is its result."""
    holder = nn.Module().eval()
    for name, weight in weights.items():
        holder.register_buffer(name, weight.clone())
    model = without_methods(holder)
    body = "".join(f"  {line}\n" for line in (*lines[:-1], f"return {lines[-1]}"))
    model.define(f"def forward(self, x: Tensor):\n{body}")
    return model


# One product, in two orders of summation.
PRODUCT, REVERSED = "(x @ self.w)", "(x.flip([1]) @ self.w.flip([0]))"


def in_both_orders(*lines, **weights):
    return [of_lines(f"y = {each}", *lines, **weights) for each in (PRODUCT, REVERSED)]


@pytest.mark.parametrize(
    ("name", "huge"), [("deepctr_din", False), ("deepctr_din", True), ("user_tower", True)]
)
def test_small_fault_in_any_layer_is_caught(name, huge):
    faults = list(planted_layers.plant_in_each_layer(name, huge))
    visible = [each for each in faults if each.effect > planted_layers.VISIBLE]
    assert len(visible) > 3
    assert [each for each in visible if not each.caught] == []


def test_right_rewrites_of_a_top_k_model_pass():
    swapped = [planted_layers.ids_swapped_by_a_right_rewrite(seed, 5000) for seed in range(5)]
    assert any(swapped)


MASKS = [
    "y.masked_fill(x[:, :20] <= 0, -1e9)",
    "y + (1 - (x[:, :20] > 0).float()) * -1e9",
    "torch.where(x[:, :20] > 0, y, torch.ones_like(y) * (1 - 2**32)) / 3",
]


@pytest.mark.parametrize("mask", MASKS)
def test_row_with_an_empty_history_is_held_as_tightly_as_the_others(mask):
    x, weights = torch.randn(32, 40), {"w": torch.randn(40, 20) / 9, "v": torch.rand(20)}
    x[0, :20] = 0
    pooled = f"z = ({mask}).softmax(1) @ self.v"
    first, second = in_both_orders(pooled, "z", **weights)
    assert agree(first, second, x)
    for row in (0, 1):
        wrong = in_both_orders(pooled, f"z[{row}] *= 1.0001", "z", **weights)[1]
        (difference,) = recfuse.verify(first, wrong, [(x,)])["differences"]
        assert "differs in 1 of 32 elements" in difference and f"at [{row}]" in difference


@pytest.mark.parametrize("size", [1e-12, 1.0])
def test_huge_column_lends_nothing_to_a_small_one(size):
    x, w = torch.randn(64, 300), torch.randn(300, 8) * size
    w[:, 0] *= 1e9
    first, second = in_both_orders("y", w=w)
    assert agree(first, second, x)
    assert not agree(first, of_lines(f"y = {REVERSED}", "y[:, 1] *= 1.001", "y", w=w), x)


@pytest.mark.parametrize(
    "product",
    ['torch.einsum("bk,kj->bj", [x, self.w])', PRODUCT, "x.mm(self.w)"],
)
@pytest.mark.parametrize("batch", [1, 50])
def test_large_logits_pass_however_the_product_is_spelled(product, batch):
    model, x = of_lines(product, w=torch.randn(600, 40) * 100), torch.randn(batch, 600)
    fast = recfuse.optimize(model, [(x,)])
    assert recfuse.verify(model, fast, [(x,)])["largest_rounding"] > 1e-5


def test_millions_of_elements_pass():
    model = of_lines(PRODUCT, w=torch.randn(512, 2000))
    assert agree(model, of_lines(REVERSED, w=model.w), torch.randn(1000, 512))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_tolerance_follows_the_dtype(dtype):
    x, w = torch.randn(64, 48).to(dtype), torch.randn(48, 16).to(dtype)
    first = of_lines(f"{PRODUCT} * 0.3", w=w)
    assert agree(first, of_lines("x @ (self.w * 0.3)", w=w), x)
    fault = 1 + 64 * torch.finfo(dtype).eps
    assert not agree(first, of_lines(f"{PRODUCT} * {0.3 * fault!r}", w=w), x)


@pytest.mark.parametrize(
    "name",
    ["GELU", "ELU", "SiLU", "Mish", "Softplus", "Tanh", "Sigmoid", "Hardswish", "LogSigmoid"],
)
def test_activation_passes_far_from_zero_and_near_it(name):
    model = torch.jit.script(nn.Sequential(nn.Linear(8, 64), getattr(nn, name)()).eval())
    x = torch.randn(500, 8) * torch.logspace(-6, 2.5, 500).unsqueeze(1)
    assert agree(model, recfuse.optimize(model, [(x,)], check=False), x)


def test_sum_that_is_exact_by_luck_passes():
    first, second = of_lines("x.sum(1)"), of_lines("x[:, 0] + (x[:, 1] + x[:, 2])")
    x = torch.tensor([[1000.25, -1000.0, 0.1]])
    assert not first(x).equal(second(x))
    assert agree(first, second, x)


def test_ids_in_floats_get_no_noise():
    x, weights = torch.rand(64, 30), {"w": torch.randn(30, 4), "table": torch.randn(100, 4)}
    x[:, 0] = torch.randint(1, 49, (64,))
    first, second = in_both_orders("y + self.table[(x * 2 + 1)[:, 0].long()]", **weights)
    assert agree(first, second, x)
    assert not agree(first, of_lines(f"{PRODUCT} + self.table[(x * 2)[:, 0].long()]", **weights), x)


def test_state_writes_and_numbers_are_judged_too():
    weights = {"w": torch.randn(500, 8) * 100, "total": torch.zeros(8)}
    steps = "self.total.add_(y.sum(0))", "x[:, :8].copy_(y.mul_(0.3))"
    first, second = in_both_orders(*steps, "self.total, float(y[0, 0])", **weights)
    requests = [(torch.randn(9, 500),) for _ in range(3)]
    assert recfuse.verify(first, second, requests)["ok"]
    wrong = in_both_orders(
        *steps, "self.total.mul_(1.001)", "self.total, float(y[0, 0])", **weights
    )
    assert len(recfuse.verify(first, wrong[1], requests)["differences"]) == 3
    assert not first.total.any()


def test_random_numbers_are_no_rounding():
    x, w = torch.randn(9, 200), torch.randn(200, 8) * 100
    first, second = in_both_orders("torch.dropout(y, 0.5, True) + torch.rand_like(y)", w=w)
    assert agree(first, second, x)
    wrong = of_lines(f"torch.dropout({PRODUCT}, 0.5, True) + 0.5", w=w)
    assert not agree(first, wrong, x)


def test_rewritten_model_may_come_first():
    model, x = (
        of_lines("torch.ops.aten.linear(x, self.w).relu()", w=torch.randn(30, 900)),
        torch.randn(1, 900),
    )
    fast = recfuse.optimize(model, [(x,)])
    assert not fast(x).equal(model(x))
    assert agree(fast, model, x)
    model.w = model.w * 1.001
    assert not agree(fast, model, x)


RANKINGS = {
    "topk": "y.topk(20)[1]",
    "sort": "y.sort(1, True)[1]",
    "argsort": "y.t().argsort(0)",
    "argmax": "y.argmax(1)",
    "min": "y.min(1, True)[1]",
    "mapped": "self.names[y.topk(20)[1]]",
    "gathered": "self.prices[y.topk(20)[1]].sum(1)",
    "twice": "self.prices[y.topk(20)[1]].argmax(1)",
}


def catalog(copies):
    """Each item has near copies, whose scores differ by less than their rounding."""
    w = torch.randn(100, 200 // copies).repeat(1, copies)
    w *= 1 + torch.randn_like(w) * 1e-7
    return {"w": w, "names": torch.randperm(200) + 1000, "prices": torch.rand(200)}


@pytest.mark.parametrize("copies", [2, 50])
@pytest.mark.parametrize("ranking", RANKINGS.values(), ids=RANKINGS)
def test_ids_may_differ_where_scores_tie_and_nowhere_else(ranking, copies):
    x, weights = torch.randn(64, 100), catalog(copies)
    first, second = in_both_orders(ranking, **weights)
    assert not first(x).equal(second(x))
    assert agree(first, second, x)
    tilted = "y = y + torch.arange(200) % 2"
    assert not agree(first, in_both_orders(tilted, ranking, **weights)[1], x)


@pytest.mark.parametrize("change", ["ids[3, 0] = y[3].argmin()", "ids[3, 0] = ids[3, 1]"])
def test_tie_admits_no_stranger_and_no_id_twice(change):
    x, weights = torch.randn(8, 100), catalog(2)
    first = in_both_orders("y.topk(20)[1]", **weights)[0]
    assert not agree(first, in_both_orders("ids = y.topk(20)[1]", change, "ids", **weights)[0], x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("offset", [0, 20, 1000])
def test_batch_norm_keeps_its_precision_in_each_column(dtype, offset):
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32, momentum=None))
    x = torch.randn(512, 16) + offset
    with torch.no_grad():
        # Large terms that cancel, and a column that hardly varies.
        model[0].weight[0] -= model[0].weight[0].mean()
        model[0].weight[1], model[0].bias[1] = 1e-6, 300
        model(x)
        model, x = model.eval().to(dtype), x.to(dtype)
        fast = recfuse.optimize(torch.jit.script(model), [(x,)], skip=["fuse_dense"])
        truth = copy.deepcopy(model).double()(x.double())
        own, error = ((each(x) - truth).abs().amax(0) for each in (model, fast))
    assert (error <= (8 * own).clamp_min(1e-9)).all()


def nearly_doubles(self, x: Tensor):
    return x * 2.0000002


def doubles(self, x: Tensor):
    return x * 2


@pytest.mark.parametrize("stock_ops", [False, True])
def test_exact_rewrite_is_checked_exactly_also_after_saving(stock_ops):
    x, model, other = torch.randn(9), as_module(doubles), as_module(nearly_doubles)
    exact = reloaded(recfuse.optimize(model, [(x,)], exact=True, stock_ops=stock_ops))
    assert recfuse.verify(model, exact, [(x,)])["exact"]
    assert not agree(other, exact, x)
    assert not agree(exact, other, x)
    assert agree(other, recfuse.optimize(model), x)
    assert agree(exact, recfuse.optimize(other), x)
