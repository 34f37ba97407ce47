"""A rewritten model keeps its weights by name, and follows every change of them."""

import copy
import functools
import io
import random

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional

import recfuse
from support.answers import assert_equal, ops_run_by, reloaded
from support.rewriting import rewrite

REQUEST = (torch.arange(6), torch.tensor([0, 2, 4]))
# Not an exact rewrite, so that the packed copies of weights have to follow too.
assert_close = functools.partial(assert_equal, exact=False)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(50, 8, mode="sum")
        self.shifts = [0.5]

    def forward(self, ids: Tensor, offsets: Tensor):
        return self.bag(ids, offsets) + self.shifts[-1]

    @torch.jit.export
    def shift(self, by: float):
        self.shifts.append(by)


class Retriever(nn.Module):
    def __init__(self):
        super().__init__()
        self.user = Table()
        self.items = nn.Parameter(torch.randn(100, 8))
        self.register_buffer("best", torch.tensor(20))
        self.temperature = 2.0

    def forward(self, ids: Tensor, offsets: Tensor):
        scores = self.user(ids, offsets) @ functional.normalize(self.items, dim=1).t()
        return scores[:, : int(self.best)] / self.temperature

    @torch.jit.export
    def tables(self) -> dict[str, Tensor]:
        return {"items": self.items}

    @torch.jit.export
    def put(self, rows: Tensor, values: Tensor):
        self.user.bag.weight.data.index_copy_(0, rows, values)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def pair(kind=Retriever, **options):
    """The original and its rewrite, each loaded from a file, and each after a first request."""
    original = reloaded(torch.jit.script(kind().eval()))
    fast = reloaded(recfuse.optimize(original, [REQUEST], **options))
    assert_close(fast(*REQUEST), original(*REQUEST))
    return original, fast


def is_fast(module):
    return not {"aten::embedding_bag", "aten::linalg_vector_norm"} & ops_run_by(module, *REQUEST)


def write_unseen(module):
    module.items.data.neg_()
    if hasattr(module, "recfuse_refresh"):
        module.recfuse_refresh()


def new_state():
    torch.manual_seed(1)
    return Retriever().state_dict()


UPDATES = {
    "load_state_dict": lambda module: module.load_state_dict(new_state()),
    "assign": lambda module: module.load_state_dict(new_state(), assign=True),
    "in place": lambda module: module.items[3:9].neg_(),
    "state_dict": lambda module: module.state_dict()["items"].neg_(),
    "getter": lambda module: module.tables()["items"][:30].neg_(),
    "method": lambda module: module.put(torch.tensor([1]), torch.ones(1, 8)),
    "set data": lambda module: setattr(module.items, "data", module.items.flip(0)),
    "refresh": write_unseen,
}
# These change what the fast path took for granted.
CHANGES = {
    "dtype": lambda module: module.to(torch.float64),
    "shape": lambda module: setattr(module, "items", module.items[:7].clone()),
    "integer": lambda module: module.best.fill_(3),
    "number": lambda module: setattr(module, "temperature", 4.0),
    "submodule": lambda module: module.user.shift(2.0),
}


def assert_follows(original, fast, update):
    before = original(*REQUEST)
    for module in (original, fast):
        update(module)
    assert str(original(*REQUEST)) != str(before)
    for module in (reloaded(fast), fast, copy.deepcopy(fast), recfuse.Predictor(fast)):
        assert_close(module(*REQUEST), original(*REQUEST))


@pytest.mark.parametrize("update", UPDATES)
def test_fast_path_follows_an_update(update):
    original, fast = pair()
    assert_follows(original, fast, UPDATES[update])
    assert is_fast(fast)


@pytest.mark.parametrize("change", CHANGES)
def test_general_path_follows_any_other_change(change):
    original, fast = pair()
    assert_follows(original, fast, CHANGES[change])
    assert not is_fast(fast)


def test_fast_path_returns_once_the_change_is_undone():
    _, fast = pair()
    fast.best.fill_(3)
    with pytest.warns(UserWarning, match="original code, since the integers in best"):
        fast(*REQUEST)
    fast.best.fill_(20)
    assert is_fast(fast)


@pytest.mark.parametrize("update", ["load_state_dict", "in place", "getter"])
def test_model_that_was_loaded_in_inference_mode(update):
    with torch.inference_mode():
        assert_follows(*pair(), UPDATES[update])


@pytest.mark.parametrize("update", UPDATES)
def test_stock_ops_follow_an_update(update):
    assert_follows(*pair(stock_ops=True), UPDATES[update])


def test_stock_ops_follow_an_integer_and_refuse_another_dtype():
    original, fast = pair(stock_ops=True)
    assert_follows(original, fast, CHANGES["integer"])
    with pytest.raises(torch.jit.Error, match="has another dtype, shape or device"):
        fast.half()(*REQUEST)


def test_names_and_methods_are_kept():
    original, fast = pair()
    assert_equal(dict(fast.state_dict()), dict(original.state_dict()))
    assert list(dict(fast.named_parameters())) == ["items", "user.bag.weight"]
    assert_equal(fast.user(*REQUEST), original.user(*REQUEST))
    assert any(each.is_set_to(fast.user.bag.weight) for each in fast.recfuse_constants)


class ReadOnly(Retriever):
    put = None


def test_update_of_the_original_reaches_all_weights_or_none():
    for kind, shares in ((ReadOnly, True), (Retriever, False)):
        original = torch.jit.script(kind().eval())
        fast, before = recfuse.optimize(original, [REQUEST]), original(*REQUEST)
        fast(*REQUEST)
        original.load_state_dict(new_state())
        assert_close(fast(*REQUEST), original(*REQUEST) if shares else before)


def test_deep_copy_is_apart():
    original, fast = pair()
    deep, before = copy.deepcopy(fast), original(*REQUEST)
    assert_follows(original, fast, UPDATES["in place"])
    assert_close(deep(*REQUEST), before)


@pytest.mark.parametrize(
    "change", [UPDATES["assign"], CHANGES["number"]], ids=["weights", "number"]
)
def test_frozen_copy_has_what_the_model_had(change):
    original, fast = pair()
    assert_follows(original, fast, change)
    copies = [torch.jit.freeze(fast), torch.jit.freeze(reloaded(fast))]
    fast.recfuse_refresh()
    for frozen in (*copies, reloaded(copies[0])):
        assert_close(frozen(*REQUEST), original(*REQUEST))
        assert is_fast(frozen) or change is CHANGES["number"]


def test_original_that_was_loaded_in_inference_mode_is_apart():
    with torch.inference_mode():
        original = reloaded(torch.jit.script(ReadOnly().eval()))
        fast, before = recfuse.optimize(original, [REQUEST]), original(*REQUEST)
        fast(*REQUEST)
        original.load_state_dict(new_state())
        assert_close(fast(*REQUEST), before)


def test_statistics_that_training_changes():
    class Normed(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(6)

        def forward(self, ids: Tensor, _: Tensor):
            return ids * self.norm.running_var.rsqrt()

    def train(module):
        module.norm.train()(torch.arange(18.0).view(3, 6))
        module.norm.eval()

    assert_follows(*pair(Normed), train)


@torch.jit.interface
class Head(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


def test_other_module_behind_an_interface():
    class Headed(nn.Module):
        head: Head

        def __init__(self):
            super().__init__()
            self.head = nn.Sequential(nn.ReLU())

        def forward(self, ids: Tensor, _: Tensor):
            return self.head.forward(ids * 0.5)

    other = torch.jit.script(nn.Sequential(nn.Tanh()).eval())
    assert_follows(*pair(Headed), lambda module: setattr(module, "head", other))


def test_write_through_another_name_for_the_same_memory():
    class Windowed(ReadOnly):
        def __init__(self):
            super().__init__()
            self.register_buffer("window", self.items.detach()[5:10])

    assert_follows(*pair(Windowed), lambda module: module.window.neg_())


def test_submodule_that_writes_where_torch_does_not_count():
    class Items(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.randn(6, 2))

        def forward(self, ids: Tensor):
            return self.rows.cumsum(0)[ids]

        @torch.jit.export
        def negate(self):
            self.rows.data.neg_()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.part = Items()

        def forward(self, ids: Tensor, _: Tensor):
            return self.part(ids)

    assert_follows(*pair(Model), lambda module: module.part.negate())


def test_weight_that_is_stored_and_written_by_another_name():
    class Stores(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.last = torch.ones(3), torch.ones(3)

        @torch.jit.export
        def remember(self):
            self.last = self.weight

        def forward(self, ids: Tensor, _: Tensor):
            self.last.add_(1)
            return ids[:3] + self.weight * 2

    original, fast = pair(Stores)
    for module in (original, fast):
        module.remember()
    assert_equal(fast(*REQUEST), original(*REQUEST))


def test_preserved_attributes_stay_on_the_fast_path():
    original, fast = pair(preserve=["temperature", "user.shifts"])
    assert_follows(original, fast, CHANGES["number"])
    assert_follows(original, fast, CHANGES["submodule"])
    assert is_fast(fast)
    with pytest.raises(RuntimeError, match=r"no attribute 'user\.scale'"):
        recfuse.optimize(original, preserve=["user.scale"])


def test_attributes_that_freezing_preserved():
    model = ReadOnly().eval()
    model.version = "v7"
    frozen = torch.jit.freeze(torch.jit.script(model), preserved_attrs=["temperature", "version"])
    fast = reloaded(recfuse.optimize(frozen, [REQUEST]))
    assert_follows(frozen, fast, CHANGES["number"])
    assert (fast.version, is_fast(fast)) == ("v7", True)


def file_size(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return file.tell()


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("stock_ops", [False, True])
def test_what_is_computed_from_weights_is_bounded_and_not_saved(stock_ops, freeze):
    class Tasks(nn.Module):
        def __init__(self):
            super().__init__()
            self.items, self.gates = nn.Parameter(torch.randn(20000, 64)), torch.randn(8, 64)

        def forward(self, x: Tensor):
            x = x.to(self.items.device)
            return torch.stack([x @ (self.items * self.gates[k]).t() for k in range(8)])

    model = torch.jit.script(Tasks().eval())
    model = torch.jit.freeze(model) if freeze else model
    result = rewrite(model, [(torch.randn(2, 64),)], stock_ops=stock_ops, static=False)
    assert file_size(result.module) < 1.2 * file_size(model)
    # Freezing has folded them all.
    assert result.ops["aten::mul"] == (0 if freeze else 8 if stock_ops else 6)


def test_large_product_in_a_dead_branch_is_not_tried():
    class Square(nn.Module):
        def __init__(self):
            super().__init__()
            self.items = torch.randn(4000, 2)

        def forward(self, x: Tensor):
            return self.items @ self.items.t() if bool(x.sum() > 1e9) else x

    model = torch.jit.script(Square().eval())
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        report = recfuse.explain(model)
    assert report["fast_path"]["aten::matmul"] == 1
    assert max(each.cpu_memory_usage for each in profile.function_events) < 1 << 20


def test_weights_that_only_their_module_can_save():
    from torch.utils.mkldnn import to_mkldnn

    layer, x = to_mkldnn(nn.Linear(8, 2).eval()).eval(), torch.rand(3, 8)
    for model in (layer, nn.Sequential(layer).eval()):
        original = reloaded(torch.jit.script(model))
        assert_equal(reloaded(recfuse.optimize(original, [(x,)]))(x), original(x))


def test_damaged_plan_raises_or_runs():
    _, fast = pair()
    fast.define("""
def plan(self) -> str:
  return self.recfuse_weights.plan.__getstate__()
def replan(self, plan: str):
  self.recfuse_weights.plan = torch.classes.recfuse.Weights(plan)
""")
    words, rng, refused = fast.plan().split(" "), random.Random(0), 0
    for _ in range(500):
        damaged = list(words)
        damaged[rng.randrange(len(words))] = rng.choice(
            ["-1", "0", "1", "2", "5", "7", "99999", ""]
        )
        try:
            fast.replan(" ".join(damaged))
            fast(*REQUEST)
        except RuntimeError:
            refused += 1
    assert 100 < refused < 500
