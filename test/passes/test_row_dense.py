"""fuse_dense and fold_batch_norm: the dense side, and how it may round."""

import copy
import io
from itertools import pairwise

import pytest
import torch
from torch import Tensor, nn

import recfuse
from support.answers import assert_equal, ops_run_by, reloaded
from support.rewriting import rewrite
from tools.models.public_models import randomize

PRODUCTS = {"aten::linear", "aten::addmm", "aten::mm", "aten::bmm", "aten::matmul"}


def layers(*widths, activation=nn.ReLU):
    model = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        model.extend([nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), activation()])
    randomize(model.eval())
    return model


def batches(*shape, sizes=(5, 1, 2, 0, 7, 8, 203)):
    return [(torch.randn(size, *shape),) for size in sizes]


def fused(model, requests):
    result = rewrite(model, requests[:1], requests[1:], exact=False)
    assert result.ops["recfuse::row_program_1"] == 1
    assert not PRODUCTS & set(result.ops)
    for request in requests[:3]:
        assert not PRODUCTS & ops_run_by(result.module, *request)
    return result


@pytest.mark.parametrize(
    "widths", [(1, 1), (3, 7, 8, 1), (161, 17, 80), (300, 65, 33, 4), (16, 400, 48)]
)
def test_layers_of_odd_widths(widths):
    assert "aten::batch_norm" not in fused(layers(*widths), batches(widths[0])).ops


ACTIVATIONS = [nn.PReLU, nn.Sigmoid, nn.Tanh, nn.GELU, nn.SiLU, nn.ELU, nn.Softplus, nn.LeakyReLU]
ACTIVATIONS += [nn.SELU, nn.ReLU6, nn.Hardswish, nn.Mish]
ACTIVATIONS += [lambda: nn.LayerNorm(21), lambda: nn.Softmax(1), lambda: nn.ReLU(inplace=True)]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_keep_a_nan_where_it_was(activation):
    (spoiled,) = batches(9)[0]
    spoiled[2, 4] = float("nan")
    model = layers(9, 21, 21, activation=activation)
    assert fused(model, [*batches(9), (spoiled,)]).ops.total() <= 4
    model[3].weight.data[5, 5] = float("nan")
    fused(model, batches(9)[:3])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.MultiheadAttention(16, 2)

    def forward(self, x):
        fields = x.transpose(0, 1)
        return self.heads(fields, fields, fields)[0].transpose(0, 1).sum(1)


def test_attention_over_fields():
    requests = batches(9, 16, sizes=(5, 1, 30))
    fused(torch.jit.trace(Attention().eval(), requests[0], check_trace=False), requests)


def error_of(answer, exact):
    return float((answer.double() - exact).square().mean().sqrt())


@pytest.mark.parametrize("batch", [1, 64])
@torch.no_grad()
def test_error_stays_within_twice_the_originals(batch):
    model, (x,) = layers(1500, 700, 300), batches(1500, sizes=[batch])[0]
    fast, exact = (
        recfuse.optimize(torch.jit.script(model), [(x,)]),
        copy.deepcopy(model).double()(x.double()),
    )
    assert error_of(fast(x), exact) <= 2 * error_of(model(x), exact)


@pytest.mark.parametrize("batch", [1, 9, 333])
def test_threads_do_not_change_the_bits(batch):
    fast, request = (
        recfuse.optimize(torch.jit.script(layers(900, 1100, 5))),
        torch.randn(batch, 900),
    )
    threads = torch.get_num_threads()
    answers = []
    for count in (1, 2, 5, threads):
        torch.set_num_threads(count)
        answers.append(fast(request))
    assert all(each.equal(answers[0]) for each in answers)


def test_layer_norm_of_a_constant_row_is_its_bias():
    model = nn.Sequential(nn.LayerNorm(13, eps=1e-12), nn.Linear(13, 2))
    fused(model, [(torch.randn(5, 1).repeat(1, 13),)])


def masks_and_regroups(self, user: Tensor, ids: Tensor):
    mask = (ids != 0).float().unsqueeze(1)
    joined = torch.cat([user.repeat(ids.size(0), 1), mask], 1)
    return torch.cosine_similarity(
        joined * 2 + 1, joined.addcmul(mask, joined).unsqueeze(1).mT.squeeze(2)
    )


def test_mask_that_is_cast_joins_floats():
    user = torch.randn(1, 8)
    rewrite(
        masks_and_regroups, [(user, torch.zeros(4).long())], [(user, torch.arange(3))], exact=False
    )


def sums_over_a_broadcast(self, a: Tensor, b: Tensor):
    return torch.einsum("bk,bkj->bj", [a, b])


def test_einsum_over_a_size_that_is_broadcast():
    requests = [
        (torch.randn(5, k), torch.randn(5, depth, 8)) for k, depth in ((3, 3), (3, 1), (1, 3))
    ]
    assert not rewrite(sums_over_a_broadcast, requests[:1], requests, exact=False).ops[
        "aten::einsum"
    ]


class Compares(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(48, 20)

    def forward(self, user: Tensor, items: Tensor):
        user = user.expand_as(items)
        return self.layer(torch.cat([user, items, user - items], 1))


@torch.no_grad()
def test_difference_with_large_weights_keeps_its_precision_after_an_update():
    model, user = Compares().eval(), torch.randn(1, 16) + 1000
    request = (user, user + torch.randn(9, 16) / 1000)
    fast = recfuse.optimize(torch.jit.script(model), [request])
    model.layer.weight[:, :32] /= 1000
    exact = copy.deepcopy(model).double()(*(each.double() for each in request))
    assert error_of(fast(*request), exact) <= 2 * error_of(model(*request), exact)


def test_exact_leaves_sums_to_torch():
    result = rewrite(layers(30, 20, 10), batches(30)[:1], batches(30))
    assert (result.ops["aten::linear"], result.ops["aten::batch_norm"]) == (2, 2)


def test_packed_weights_follow_updates_and_are_not_saved():
    model, (x,) = layers(200, 300, 2), batches(200)[0]
    fast, twin = (reloaded(recfuse.optimize(torch.jit.script(model), [(x,)])) for _ in range(2))
    before = twin(x)
    fast(x)
    other = layers(200, 300, 2)
    fast.load_state_dict(other.state_dict())
    assert_equal(fast(x), other(x).detach(), exact=False)
    for each in (fast, other):
        getattr(each, "1").running_var.data.mul_(2)
    fast.recfuse_refresh()
    assert_equal(fast(x), other(x).detach(), exact=False)
    assert twin(x).equal(before)
    file = io.BytesIO()
    torch.jit.save(fast, file)
    assert file.tell() < 1.3 * 4 * sum(each.numel() for each in model.parameters())


def test_models_that_differ_only_in_widths_share_no_program():
    for width in (9, 20, 9):
        fused(layers(5, width, 3), batches(5)[:3])


def test_temporaries_do_not_grow_with_the_batch():
    request = (torch.randn(4000, 8),)
    predictor = recfuse.Predictor(
        torch.jit.script(layers(8, 512, 512, 1)), [request], engine="interpreter"
    )
    predictor(*request)
    assert predictor.allocations(*request) == (1, 4000 * 4)


@pytest.mark.parametrize("dtype, folds", [(torch.double, True), (torch.bfloat16, False)])
def test_layers_left_to_torch_fold_batch_norm_only_in_a_precise_dtype(dtype, folds):
    model, x = layers(8, 16).to(dtype), torch.randn(5, 8, dtype=dtype)
    script = torch.jit.script(model)
    skip = ["fuse_dense"] if dtype == torch.bfloat16 else []
    ops = recfuse.explain(script, [(x,)], skip=skip)["fast_path"]
    assert ("aten::linear" in ops, "aten::batch_norm" in ops) == (True, not folds)
    fast = reloaded(recfuse.optimize(script, [(x,)], skip=skip, check=False))
    for each in (fast, model):
        each.state_dict()["1.running_mean"].add_(1)
    torch.testing.assert_close(fast(x), model(x), rtol=0.02, atol=0.02)


class NormsInLoop(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm, _ = layers(3, 4).double()

    def forward(self, x: Tensor, count: int):
        hidden, total = self.layer(x), torch.zeros(4)
        for _ in range(count):
            y = torch.batch_norm(
                hidden,
                None,
                None,
                self.norm.running_mean,
                self.norm.running_var,
                False,
                0.1,
                1e-5,
                True,
            )
            total = total + y.add_(1)
        return total


def test_batch_norm_in_a_loop_keeps_its_own_result():
    result = rewrite(NormsInLoop(), [(torch.randn(2, 3).double(), 3)], exact=False, static=False)
    assert not result.fired("fold_batch_norm")


def test_view_raises_for_one_layout_after_another_passed():
    def model(self, x: Tensor):
        return ((x.view(-1, 6) + 1) * 2).relu()

    layouts = [(torch.randn(3, 4, 3)[:, :2],), (torch.randn(3, 3, 2).transpose(1, 2),)]
    assert rewrite(model, layouts[:1], layouts, exact=False).raised == 1


def centres(self, x: Tensor):
    y = (x * 2 + 1).relu()
    return ((y - y.mean(0)) * 3 + 1).relu()


def transposes(self, x: Tensor):
    return ((x.t() + 1) * 2).relu().reshape(-1, 4)


def views_what_cannot_be_viewed(self, x: Tensor):
    return ((x.t() + 1) * 2).relu().view(-1)


@pytest.mark.parametrize("samples", [(1,), (4,)])
@pytest.mark.parametrize("model", [centres, transposes])
def test_step_that_mixes_rows_stays(model, samples):
    result = rewrite(model, batches(4, sizes=samples), batches(4), exact=False)
    assert result.ops["aten::mean"] + result.ops["aten::reshape"] == 1


def test_view_that_raised_still_raises():
    result = rewrite(views_what_cannot_be_viewed, batches(4, sizes=[1]), batches(4, sizes=[3]))
    assert result.raised == 1


def test_check_allows_for_large_logits_and_catches_a_dropped_bias():
    model = nn.Sequential(nn.Linear(600, 300), nn.ReLU(), nn.Linear(300, 20)).eval()
    with torch.no_grad():
        model[0].weight.mul_(3000)
    script, requests = torch.jit.script(copy.deepcopy(model)), batches(600, sizes=(1, 50))
    assert (
        recfuse.verify(script, recfuse.optimize(script, requests), requests)["largest_rounding"]
        > 1e-5
    )
    model[2].bias = None
    assert not recfuse.verify(script, recfuse.optimize(torch.jit.script(model)), requests)["ok"]


class Shares(nn.Module):
    def forward(self, x):
        return (x * 2).softmax(-1).tanh()


@pytest.mark.parametrize("width", [2, 7, 8, 17, 2048, 2049])
def test_softmax_of_any_width_keeps_its_infinities_and_nans(width):
    x = torch.randn(19, width) * 20
    x[1], x[2, 0], x[3, -1], x[4, 0], x[5, 1:] = -torch.inf, torch.inf, torch.nan, -torch.inf, -1e30
    assert (
        "= softmax"
        in fused(Shares(), [(torch.randn(3, width),), (x,), (x[:1],)]).report["programs"][0]
    )
