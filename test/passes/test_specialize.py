from typing import NamedTuple, Optional

import pytest
import torch
from torch import Tensor, nn

import recfuse
from support.answers import reloaded
from support.box import Box
from support.matrices import SAMPLES, UNLIKE, X
from support.rewriting import as_module, rewrite

CONTAINERS = (
    "prim::Loop",
    "prim::CreateObject",
    "prim::SetAttr",
    "prim::DictConstruct",
    "aten::append",
)


def test_bookkeeping_is_evaluated_once():
    def model(self, x: Tensor):
        index = {key: i for i, key in enumerate(["b", "a", "c"])}
        boxes = [Box(x + index[key]) for key in sorted(index.keys())]
        boxes.reverse()
        boxes.insert(1, boxes.pop())
        del index["c"]
        total = x
        for key, i in index.items():
            total = total + boxes[i].doubled() * len(key + "!") + boxes[i].doubled()
        return total

    ops = rewrite(model, SAMPLES, UNLIKE).ops
    assert set(ops) <= {
        "aten::add",
        "aten::mul",
        "aten::numel",
        "aten::lt",
        "prim::If",
        "prim::RaiseException",
    }
    assert ops["aten::mul"] == 4


def test_fields_merge_across_a_branch_that_stays():
    def model(self, x: Tensor):
        box = Box(x)
        pair = [x, x]
        if bool(x.sum() > 0):
            box.doubled()
            pair = [x + 1, x + 2]
        return box.doubled() + pair[1]

    result = rewrite(model, SAMPLES, UNLIKE)
    assert not [kind for kind in CONTAINERS if result.ops[kind]]
    assert result.declined("a branch stays")


def grows_in_a_branch(self, x: Tensor):
    box = Box(x)
    alias = box.log
    if bool(x.sum() > 0):
        box.log.append(1)
    alias.append(2)
    return box.log, len(alias)


def aliased_after_one_branch(self, x: Tensor):
    if bool(x.sum() > 0):
        first = [1]
        second = first
    else:
        first, second = [2], [3]
    first[0] = 9
    return second[0]


def changed_in_a_loop_that_stays(self, x: Tensor):
    rows: list[list[int]] = [[0], [1]]
    for i in range(x.size(0)):
        rows[i % 2].append(i)
    return rows


def leaves_early(self, x: Tensor):
    for i in range(5):
        if bool(x.sum() < i):
            return x * i
        if i == 3:
            break
    return x


def fresh_tensor_is_written(self, x: Tensor):
    total = torch.zeros(3)
    total += x.sum()
    return total + torch.ones(3)


def reshapes_in_place(self, x: Tensor):
    y = x * 2
    before = y.dim()
    y.unsqueeze_(0)
    return before, y.dim(), y.size(0)


def view_that_only_checks(self, x: Tensor):
    box = Box(x.view(2, -1))
    return len(box.log) + x


def loop_beside_its_list(self, x: Tensor):
    sizes = x.size()
    total = 0
    for i in range(x.size(0)):
        total += sizes[i % len(sizes)]
    unused = [sizes]
    return unused[0], total


def wraps_around(self, x: Tensor):
    mixed = x.size(0) * 6364136223846793005 + 1442695040888963407
    return x if mixed > 0 else -x


def slices_to_a_computed_end(self, x: Tensor):
    return x if x[: x.size(0) // 20].size(0) == x.size(0) else x[: -x.size(0)]


def always_raises_in_a_loop(self, x: Tensor):
    box = Box(x)
    for _ in range(x.size(0) // 3):
        if len(box.widths) == 1:
            raise ValueError("refused")
    return x


class Pair(NamedTuple):
    first: Optional[Tensor]
    second: list[tuple[int, str]]


def keeps_types(self, x: Tensor):
    pairs: list[tuple[int, str]] = [(1, "é\n")]
    return Pair(x, pairs), {"none": float("inf")}, -0.0


@pytest.mark.parametrize("guide", [True, False], ids=["samples", "no samples"])
@pytest.mark.parametrize(
    "model",
    [
        grows_in_a_branch,
        aliased_after_one_branch,
        changed_in_a_loop_that_stays,
        leaves_early,
        fresh_tensor_is_written,
        reshapes_in_place,
        view_that_only_checks,
        loop_beside_its_list,
        wraps_around,
        always_raises_in_a_loop,
        slices_to_a_computed_end,
    ],
)
def test_hazard(model, guide):
    assert rewrite(model, SAMPLES, UNLIKE, guide=guide).report["after"]


def plus_one(x: Tensor):
    return x + 1


def twice_plus_one(x: Tensor):
    return plus_one(x * 2)


def test_function_first_run_without_the_optimizer_is_still_inlined():
    def model(self, x: Tensor):
        return twice_plus_one(x)

    module = as_module(model)
    with torch.jit.optimized_execution(False):
        module(X)
    assert recfuse.explain(module)["fast_path"] == {"aten::mul": 1, "aten::add": 1}


def test_types_survive_saving():
    model = as_module(keeps_types)
    module = reloaded(recfuse.optimize(model))
    assert (
        str(module.forward.schema).split("self")[1]
        == str(reloaded(model).forward.schema).split("self")[1]
    )
    assert repr(module(X)) == repr(model(X))


def test_large_attribute_is_not_rebuilt_for_each_look_up():
    class Vocabulary(nn.Module):
        def __init__(self):
            super().__init__()
            self.ids = {str(i): i for i in range(70_000)}

        def forward(self, word: str):
            return self.ids[word] + self.ids["7"]

    assert rewrite(Vocabulary(), [("12",)], [("x",)]).ops["prim::DictConstruct"] == 0


def test_returned_constant_is_new_each_time():
    def model(self, x: Tensor):
        return torch.zeros(2)

    module = recfuse.optimize(as_module(model))
    with torch.jit.optimized_execution(False):
        module(X).add_(1)
        assert module(X).tolist() == [0, 0]


def test_request_that_is_changed_is_read_again():
    def model(self, request: dict[str, Tensor]):
        before = request["x"].dim()
        request["x"] = request["x"].flatten()
        return before, request["x"].dim()

    assert rewrite(model, [({"x": X},)], [({"x": X[0]},)], static=False).module({"x": X}) == (2, 1)


@pytest.mark.parametrize("stock_ops", [False, True])
def test_optional_parts_of_the_request(stock_ops):
    def model(
        self, request: dict[str, Tensor], scale: Optional[Tensor], flip: bool, names: list[str]
    ):
        x = request["x"] + request["bias"] if "bias" in request else request["x"]
        if scale is not None:
            x = x * scale
        for name in names:
            x = x + len(name)
        return -x if flip else x

    unlike = [
        ({"x": X, "bias": X}, None, False, ["ab"]),
        ({"x": X}, X, False, ["ab"]),
        ({"x": X}, None, True, ["ab"]),
        ({"x": X}, None, False, ["abc"]),
        ({"x": X}, None, False, []),
        ({"bias": X}, None, False, ["ab"]),
    ]
    result = rewrite(model, [({"x": X}, None, False, ["ab"])], unlike, stock_ops=stock_ops)
    assert not result.ops["prim::If"] + result.ops["prim::Loop"]
    assert 'request["bias"] is absent' in result.report["guard"]


def test_profiler_range_is_dropped_and_no_grad_stays():
    def profiled(self, x: Tensor):
        with torch.autograd.profiler.record_function("glue"):
            return x + 1

    def without_gradient(self, x: Tensor):
        with torch.no_grad():
            if x.dim() != 2:
                raise ValueError("not a matrix")
            return x + 1

    assert set(rewrite(profiled, SAMPLES).ops) == {"aten::add"}
    result = rewrite(without_gradient, SAMPLES, UNLIKE, static=False)
    assert result.declined("`with` block stays")
    assert (
        recfuse.Predictor(result.module).engine
        == "interpreter: Static Runtime refuses `with` blocks, as in prim::Enter"
    )


def test_invariant_leaves_a_loop_that_stays():
    def model(self, x: Tensor):
        total = 0
        for i in range(x.size(0)):
            total += i * (x.numel() + 7)
        return total

    result = rewrite(model, SAMPLES, UNLIKE)
    assert any(remark["pass"] == "hoist_invariants" for remark in result.report["remarks"])
    assert result.declined("trip count depends on the request")


def test_node_that_may_raise_stays_in_its_loop():
    def model(self, x: Tensor):
        total = 0
        for _ in range(x.size(0)):
            total += 10 // x.numel()
        return total

    assert rewrite(model, SAMPLES, UNLIKE).raised == 0
