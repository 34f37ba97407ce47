"""What a module holds: attributes that change, submodules and TorchBind objects."""

import re

import torch
from torch import Tensor, nn

import recfuse
from support.answers import assert_equal, reloaded
from support.matrices import SAMPLES, UNLIKE, X
from support.rewriting import rewrite


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.history = [1.0]
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("first", self.total[:1])

    def forward(self, x: Tensor):
        self.calls += 1
        self.history.append(float(x.sum()))
        self.total.add_(x.view(-1, 3).sum(0))
        return self.first * len(self.history) + self.calls


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.counter = Counter()
        self.scale = 2

    def forward(self, x: Tensor):
        return self.counter(x) * self.scale

    @torch.jit.export
    def set_scale(self, scale: int):
        self.scale = scale


def test_state_moves_on_as_in_the_original():
    result = rewrite(Stateful(), SAMPLES, [*UNLIKE, (torch.ones(4),)])
    assert result.raised == 2
    result.module.set_scale(0)
    assert result.module(X).tolist() == [0]
    assert (result.module.scale, result.module.counter.calls) == (0, 1)


def test_rewriting_leaves_the_original_state_alone():
    model = torch.jit.script(Stateful())
    recfuse.optimize(model, SAMPLES)(X)
    assert (model.counter.calls, model.counter.history, model.counter.total.tolist()) == (
        0,
        [1.0],
        [0, 0, 0],
    )


@torch.jit.interface
class Layer(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        pass


class Negation(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return -x


def test_module_behind_an_interface_is_inlined_unless_it_assigns():
    class Holder(nn.Module):
        layer: Layer

        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, x: Tensor):
            return self.layer.forward(x)

    assert set(rewrite(Holder(Negation()), SAMPLES).ops) == {"aten::neg"}
    assert rewrite(Holder(Counter()), SAMPLES, static=False).declined("by an interface")


def test_frozen_model_with_state():
    frozen = torch.jit.freeze(torch.jit.script(Stateful().eval()), preserved_attrs=["set_scale"])
    original, module = reloaded(frozen), reloaded(recfuse.optimize(reloaded(frozen), SAMPLES))
    for _ in range(3):
        assert_equal(module(X), original(X))


def test_torchbind_calls_keep_their_effects():
    class Queued(nn.Module):
        def __init__(self):
            super().__init__()
            self.queue = torch.classes.fbgemm.TensorQueue(torch.zeros(1))
            self.count = torch.classes.fbgemm.AtomicCounter()

        def forward(self, x: Tensor):
            earlier = self.queue.pop()
            self.queue.push(x)
            return earlier.sum() + self.count.increment()

    assert rewrite(Queued(), SAMPLES).ops["recfuse::call_method"] == 3
    engine = recfuse.Predictor(torch.jit.script(Queued())).engine
    assert re.search(r"recfuse::call_method at .*test_module_state.py:\d+ is state", engine)
    assert rewrite(Queued(), SAMPLES, UNLIKE, static=False).raised == 0


def test_fork_of_a_submodule_runs_and_of_itself_is_declined():
    class Forks(nn.Module):
        def __init__(self):
            super().__init__()
            self.tower = nn.Linear(3, 2)

        def forward(self, x: Tensor):
            return torch.jit.wait(torch.jit.fork(self.tower, x))

    class ForksItself(Forks):
        def side(self, x: Tensor):
            return self.tower(x)

        def forward(self, x: Tensor):
            return torch.jit.wait(torch.jit.fork(self.side, x))

    assert rewrite(Forks(), SAMPLES, static=False).ops["prim::fork"] == 1
    assert rewrite(ForksItself(), SAMPLES, static=False).declined("left as it was")
