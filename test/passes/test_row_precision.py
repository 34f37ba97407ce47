"""An exact rewrite stays exact, and no other loses the original's precision in any one column."""

import copy

import pytest
import torch
from torch import Tensor, nn

import recfuse
from support.answers import assert_equal, assert_same_outcome, reloaded, run
from support.steps import in_steps


class Scaled(nn.Module):
    """Each kind is exact for the samples' masks or integers, and would round for floats."""

    kind: torch.jit.Final[str]

    def __init__(self, kind):
        super().__init__()
        self.kind, self.table = kind, nn.Embedding(10, 300)

    def forward(self, ids: Tensor, given: Tensor):
        if self.kind == "sum":
            return self.table(ids) * given.sum(1, keepdim=True)
        elif self.kind == "sum of a product":
            return self.table(ids) * (given * given).sum(1, keepdim=True)
        else:
            return self.table(ids) * (given != 0).sum(1, keepdim=True) + given.sum(1, keepdim=True)


@pytest.mark.parametrize("kind", ["sum", "sum of a product", "count and sum"])
@pytest.mark.parametrize(
    "serve", [lambda each: each, reloaded, recfuse.Predictor], ids=["module", "saved", "Predictor"]
)
def test_exact_holds_for_a_dtype_that_no_sample_had(kind, serve):
    model, ids = torch.jit.script(Scaled(kind).eval()), torch.randint(10, (64,))
    mask, floats = torch.rand(64, 300) > 0.5, torch.rand(64, 300)
    fast = recfuse.optimize(model, [(ids, mask), (ids[:5], mask[:5])], exact=True)
    assert_equal(in_steps(fast, ids, mask), run(model, (ids, mask)).result)
    served = serve(fast)
    for given in (floats, mask, floats[:1], floats.half(), floats.double(), (floats * 9).long()):
        request = ids[: len(given)], given
        assert_same_outcome(run(served, request), run(model, request))


class Bounded(nn.Module):
    """torch computes these in int64, and only then stores the result as int32."""

    kind: torch.jit.Final[str]

    def __init__(self, kind):
        super().__init__()
        self.kind, self.table = kind, nn.Embedding(50, 4)

    def forward(self, ids: Tensor, limit: Tensor):
        ids = ids + 1
        if self.kind == "clamp_":
            ids = ids.clamp_(max=limit)
        elif self.kind == "clamp_ with both":
            ids = ids.clamp_(-limit, limit)
        elif self.kind == "clamp_max_":
            ids = ids.clamp_max_(limit)
        elif self.kind == "clamp_min_":
            ids = ids.clamp_min_(-limit)
        elif self.kind == "lt_":
            ids = ids.lt_(limit)
        else:
            ids = ids.add_(limit)
        return self.table(ids % 50).flatten(1) * 2


@pytest.mark.parametrize(
    "kind", ["clamp_", "clamp_ with both", "clamp_max_", "clamp_min_", "lt_", "add_"]
)
def test_int32_in_place_with_an_int64_operand(kind):
    model = torch.jit.script(Bounded(kind).eval())
    samples = [(torch.randint(40, (n, 3)).int(), torch.full((n, 1), 30)) for n in (4, 7)]
    fast = reloaded(recfuse.optimize(model, samples, exact=True))
    for limit in (30, 2**31 - 1, 2**31, 2**32, 2**32 + 7, 2**32 - 20, -(2**32) + 3, 2**62):
        request = samples[0][0], torch.full((4, 1), limit)
        assert_equal(in_steps(fast, *request), run(model, request).result)


@torch.no_grad()
def assert_as_precise(fast, model, request):
    """Against float64, column by column, so that one column's rounding does not excuse another's."""
    truth = copy.deepcopy(model).double()(*(each.double() for each in request))
    ours, theirs = (
        (answer - truth).abs().flatten(0, -2).amax(0)
        for answer in (in_steps(fast, *request), model(*request))
    )
    assert (ours <= 8 * theirs + 1e-5).all(), f"errors of {ours}, and in the original {theirs}"


class Normalizes(nn.Module):
    """torch subtracts the mean first from what is not contiguous."""

    kind: torch.jit.Final[str]

    def __init__(self, kind, affine):
        super().__init__()
        self.kind, self.norm, self.layer = (
            kind,
            nn.BatchNorm1d(13, affine=affine),
            nn.Linear(13, 16),
        )

    def forward(self, x: Tensor):
        if self.kind == "slice":
            return self.layer(self.norm(x[:, :13])).relu()
        elif self.kind == "every other":
            return self.layer(self.norm(x[:, ::2])).relu()
        elif self.kind == "slice of a temporary":
            return self.layer(self.norm(x.clamp_min(-9)[:, :13])).relu()
        else:
            return (self.norm(x[:, :13]) * 2).clamp_min(-9)


@pytest.mark.parametrize("kind", ["slice", "every other", "slice of a temporary", "no layer"])
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("constant", [2026.0, 1e5, 20261228.0])
@torch.no_grad()
def test_batch_norm_of_a_feature_that_did_not_vary(kind, affine, constant):
    model, x = Normalizes(kind, affine).eval(), torch.randn(64, 26)
    if affine:
        model.norm.bias.normal_()
    fast = recfuse.optimize(torch.jit.script(model), [(x,), (x[:5],)])
    assert_as_precise(fast, model, (x,))
    model.norm.running_mean[0], model.norm.running_var[0], x[:, 0] = constant, 0, constant
    assert_as_precise(recfuse.optimize(torch.jit.script(model), [(x,), (x[:5],)]), model, (x,))
    # Statistics that arrive later must not meet steps that were chosen for the old ones.
    for name in ("running_mean", "running_var"):
        getattr(fast.norm, name).copy_(getattr(model.norm, name))
    assert_as_precise(fast, model, (x,))


class Freshness(nn.Module):
    """Column 0 is a Unix time, of the request and of each item or click."""

    def __init__(self, sign):
        super().__init__()
        self.sign, self.layer = sign, nn.Linear(48, 16)

    def forward(self, user: Tensor, items: Tensor):
        user = user.expand_as(items)
        age = user - items if self.sign > 0 else items - user
        return self.layer(torch.cat([user, items, age], -1))

    @torch.no_grad()
    def read_only_the_age(self, outputs, leak):
        self.layer.weight[outputs, 0] *= leak
        self.layer.weight[outputs, 16] *= leak
        self.layer.weight[outputs, 32] = 1 / 60


def at_time(now, batch, steps):
    """One user and its items, or each item and its history."""
    user = torch.randn((batch, 1, 16) if steps else (1, 16))
    items = torch.randn((batch, steps, 16) if steps else (batch, 16))
    user[..., 0], items[..., 0] = now, now - torch.randint(600, items.shape[:-1])
    return user, items


@pytest.mark.parametrize("outputs", [slice(None), 5], ids=["all outputs", "one output"])
@pytest.mark.parametrize("leak", [0, 1e-7])
@pytest.mark.parametrize("steps", [0, 11], ids=["items", "history"])
@pytest.mark.parametrize("sign", [1, -1])
@torch.no_grad()
def test_column_that_is_read_through_a_difference(outputs, leak, steps, sign):
    model = Freshness(sign).eval()
    samples, request = [at_time(1e3, n, steps) for n in (8, 5)], at_time(1.79e9, 64, steps)
    # This check is tighter than the one in optimize, so it stands for it.
    earlier = recfuse.optimize(torch.jit.script(model), samples, check=False)
    assert_as_precise(earlier, model, request)
    model.read_only_the_age(outputs, leak)
    assert_as_precise(
        recfuse.optimize(torch.jit.script(model), samples, check=False), model, request
    )
    # The same weights, as an update.
    earlier.layer.weight.copy_(model.layer.weight)
    assert_as_precise(earlier, model, request)
