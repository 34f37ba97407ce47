"""Layers in int8 and bfloat16: the choice, the tolerance, and what stays as it was."""

import copy
import json
import warnings

import pytest
import torch
from torch import nn

import recfuse
from support.answers import assert_equal, ops_run_by, reloaded
from support.command import command, refusal
from support.steps import in_steps
from tools.models import trained

PRECISIONS = ["int8", "bfloat16"]


@pytest.fixture(autouse=True)
def _emulated():
    torch.ops.recfuse_tools.emulate_precisions(True)
    with torch.no_grad():
        yield
    torch.ops.recfuse_tools.emulate_precisions(False)


def perceptron(*last):
    layers = [nn.Linear(96, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1)]
    return torch.jit.script(nn.Sequential(*layers, *last).eval())


def samples_of(*batches):
    return [(torch.randn(batch, 96),) for batch in batches or (200, 3)]


def precisions_in(report):
    return [layer["precision"] for layer in report["layers"]]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_report_gives_the_changes_of_the_saved_model(precision):
    model, samples = perceptron(nn.Sigmoid()), samples_of()
    report = recfuse.explain(model, samples, precision=precision)
    assert precisions_in(report) == [precision, precision, "float32"]
    assert [layer["name"] for layer in report["layers"]] == ["0.weight", "2.weight", "4.weight"]
    fast = reloaded(recfuse.optimize(model, samples, precision=precision))
    changes = torch.cat([in_steps(fast, *each) - model(*each) for each in samples]).abs()
    assert changes.max() > 1e-5
    assert report["changes"]["largest"] == pytest.approx(float(changes.max()), rel=0.01)
    assert report["changes"]["mean"] == pytest.approx(float(changes.mean()), rel=0.01)
    assert recfuse.verify(model, fast, samples)["changes"] == report["changes"]
    assert not recfuse.verify(model, fast, samples, exact=True)["ok"]
    assert_equal(fast.state_dict(), model.state_dict())


def test_layer_that_would_break_the_tolerance_stays_in_float32():
    model, samples = perceptron(), samples_of()
    widest = recfuse.explain(model, samples, precision="int8")["changes"]["largest"]
    for tolerance, rounded in ((widest * 1.01, 2), (widest * 0.95, 1), (1e-5, 0)):
        with warnings.catch_warnings(action="ignore"):
            serve = recfuse.Predictor(model, samples, precision=torch.int8, tolerance=tolerance)
        assert precisions_in(serve.report).count("int8") == rounded
        assert str(serve.report["layers"]).count("its tolerance is") == 2 - rounded
        assert max((serve(*each) - model(*each)).abs().max() for each in samples) <= tolerance


def test_tolerance_below_the_rounding_of_float32_gives_a_plain_rewrite():
    model, samples = perceptron(), samples_of()
    with pytest.warns(UserWarning, match="no layer is rounded"):
        fast = recfuse.optimize(model, samples, precision="int8", tolerance=0)
    assert "changes" not in recfuse.verify(model, fast, samples)


class Tasks(nn.Module):
    """The second task is a small difference of large terms, beside masked scores."""

    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(96, 64), nn.Linear(96, 64)
        self.register_buffer("mask", torch.arange(64) % 3 == 0)

    def forward(self, x):
        hidden = self.narrow(x + 100)
        return {"点击": self.wide(x) * 1000, "rare": hidden.masked_fill(self.mask, -1e9) * 1e-6}


def test_each_result_has_a_limit_of_its_own_size():
    model, samples = Tasks().eval(), samples_of()
    model.narrow.bias.copy_(-100 * model.narrow.weight.sum(1))
    model = torch.jit.script(model)
    assert precisions_in(recfuse.explain(model, samples, precision="int8")) == ["float32", "int8"]
    fast = reloaded(recfuse.optimize(model, samples, precision="int8"))
    assert recfuse.verify(model, fast, samples)["ok"]
    other = copy.deepcopy(model)
    other.narrow.bias.add_(0.5)
    assert "[rare] changes by up to" in recfuse.verify(other, fast, samples)["differences"][0]


def test_layer_that_gains_nothing_stays_in_float32():
    model, (x,) = perceptron(), samples_of()[0]
    x[:, :30] *= 1e6
    report = recfuse.explain(model, [(x,)], precision="int8")
    assert "far larger" in report["layers"][0]["reason"]
    report = recfuse.explain(model, [((x - 2).relu() * (x < 10),)], precision="int8")
    assert "zeros" in report["layers"][0]["reason"]


class Ranks(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.user, self.items, self.offset = nn.Linear(96, 64), nn.Linear(64, 500), offset
        self.user.bias.data = -offset * self.user.weight.sum(1)

    def forward(self, x):
        return self.items(self.user(x + self.offset)).topk(20)[1]


def test_top_k_tells_the_share_of_items_that_stayed():
    model, samples = torch.jit.script(Ranks(0.0).eval()), samples_of(200)
    serve = recfuse.Predictor(model, samples, precision="int8")
    stayed = (serve(*samples[0])[:, :, None] == model(*samples[0])[:, None]).sum() / 4000
    assert 0.95 < stayed < 1
    assert serve.report["changes"]["items_kept"] == pytest.approx(float(stayed))
    report = recfuse.explain(torch.jit.script(Ranks(100.0).eval()), samples, precision="int8")
    assert "of the items" in report["layers"][0]["reason"]


def test_decisions_are_not_taken_for_items():
    class Decides(Ranks):
        def forward(self, x):
            return (self.user(x + self.offset) > 0).long()

    report = recfuse.explain(
        torch.jit.script(Decides(100.0).eval()), samples_of(), precision="int8"
    )
    assert precisions_in(report) == ["float32"]


@pytest.mark.parametrize(("batches", "text"), [((), "nothing has checked"), ((5, 2), "7 rows")])
def test_too_few_rows_are_said_to_be(batches, text):
    model, samples = perceptron(nn.Sigmoid()), samples_of(*batches) if batches else None
    with pytest.warns(UserWarning, match=text):
        fast = recfuse.optimize(model, samples, precision="int8")
    verdict = recfuse.verify(model, fast, samples_of())
    assert verdict["ok"] and verdict["changes"]["largest"] > 1e-5


@pytest.mark.parametrize("precision", PRECISIONS)
def test_answer_depends_on_neither_the_batch_nor_the_threads(precision):
    layers = [nn.Linear(96, 20), nn.Linear(20, 1024), nn.ReLU(), nn.Linear(1024, 1024)]
    model, (x,) = torch.jit.script(nn.Sequential(*layers).eval()), samples_of(120)[0]
    fast = recfuse.optimize(model, [(x,)], precision=precision, tolerance=1)
    x[3] *= 1e5
    expected = in_steps(fast, x)
    torch.set_num_threads(2)
    try:
        for rows in (slice(None), slice(0, 1), slice(3, 4), slice(2, 9)):
            assert_equal(fast(x[rows]), expected[rows])
    finally:
        torch.set_num_threads(1)


def test_updates_are_rounded_anew_and_a_nan_in_them_shows():
    model, samples = perceptron(), samples_of()
    serve = recfuse.Predictor(copy.deepcopy(model), samples, precision="int8")
    weight = model.state_dict()["2.weight"].normal_(0, 0.1)
    serve.update({"2.weight": weight})
    assert_equal(
        serve(*samples[0]), recfuse.optimize(model, samples, precision="int8")(*samples[0])
    )
    weight[3, 5] = torch.nan
    serve.update({"2.weight": weight})
    assert serve(*samples[0]).isnan().all()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(96, 64)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls.add_(1)
        return self.layer(x.mul_(2)) + self.calls


def test_trials_leave_the_state_and_the_samples_as_they_were():
    model, samples = torch.jit.script(Counting().eval()), samples_of()
    before = copy.deepcopy(samples)
    fast = recfuse.optimize(model, samples, precision="int8")
    assert model.calls == fast.calls == 0
    assert_equal(samples, before)
    assert recfuse.verify(model, fast, samples)["changes"]["largest"] > 1e-4


@pytest.mark.parametrize("precision", PRECISIONS)
def test_without_a_fast_kernel_it_runs_in_float32(precision):
    torch.ops.recfuse_tools.emulate_precisions(False)
    model, samples = perceptron(), samples_of()
    fast = recfuse.optimize(model, samples, precision=precision)
    is_rounded = not in_steps(fast, *samples[0]).allclose(model(*samples[0]), 1e-5, 1e-6)
    assert is_rounded == bool(torch.ops.recfuse.product_kernel(precision))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"precision": "int4"}, "no precision 'int4'"),
        ({"tolerance": 0.1}, "needs a precision"),
        ({"precision": "int8", "tolerance": -1}, "not negative"),
        ({"precision": "int8", "tolerance": float("nan")}, "finite"),
        ({"precision": "int8", "exact": True}, "an exact rewrite"),
        ({"precision": "int8", "stock_ops": True}, "stock ops"),
    ],
)
def test_bad_options_are_refused(options, text):
    with pytest.raises((RuntimeError, ValueError), match=text):
        recfuse.optimize(perceptron(), **options)


def test_predictor_refuses_a_precision_that_it_cannot_give():
    with pytest.raises(RuntimeError, match="takes a rewrite of the original"):
        recfuse.Predictor(recfuse.optimize(perceptron()), precision="int8")


def test_commands_show_the_layers_and_hold_the_model_to_its_tolerance(tmp_path):
    model, fast, other, requests = (tmp_path / f"{name}.pt" for name in "mfor")
    perceptron().save(model)
    perceptron().save(other)
    torch.save(samples_of(), requests)
    inputs, quickly = ("--inputs", requests), ("--seconds", "0.01")
    rounding = ("--precision", "int8", "--tolerance", "0.05")
    output = command("optimize", model, "-o", fast, *inputs, *quickly, *rounding).stdout
    for text in ("96 x 128  int8", "too small to gain", "a tolerance of 0.05", "gain over float32"):
        assert text in output
    assert (
        json.loads(command("verify", model, fast, *inputs, "--json").stdout)["changes"]["rows"]
        == 203
    )
    assert (
        "its tolerance is 0.05"
        in command("profile", other, fast, *inputs, *quickly, status=1).stdout
    )
    assert "NOT CHECKED" in command("explain", model, *rounding).stdout
    assert "needs a precision" in refusal("optimize", model, "-o", fast, "--tolerance", "1")


def test_trained_ranker_keeps_its_auc_beside_a_raw_count():
    case = trained.train("rechub_dcn", ["count"], epochs=1)
    request, labels = trained.held_out(["count"])
    serve = recfuse.Predictor(case.torchscript(), [(case.request(512),)], precision="int8")
    assert precisions_in(serve.report).count("int8") >= 3
    before = trained.auc(case.model(request), labels)
    assert before > 0.7 and before - trained.auc(serve(request), labels) < 0.0002


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(50, 32), nn.LayerNorm(64)
        self.layers = nn.Sequential(nn.Linear(128, 64), nn.BatchNorm1d(64), nn.ReLU())
        self.head = nn.Linear(64, 1)

    def forward(self, ids, dense):
        rows = self.table(ids)
        weights = (rows @ rows[:, :1].transpose(1, 2) * 0.1).softmax(1)
        x = torch.cat([(rows * weights).sum(1), dense.to(rows.dtype)], 1)
        return self.head(self.norm(self.layers(x))).sigmoid()


def ranker_requests(dtype=torch.float32):
    return [(torch.randint(50, (batch, 4)), torch.randn(batch, 96).to(dtype)) for batch in (150, 1)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_cast", [False, True])
def test_model_in_half_precision_is_one_row_program(dtype, is_cast):
    model = torch.jit.script(Ranker().eval().to(dtype))
    samples = ranker_requests(torch.float32 if is_cast else dtype)
    fast = recfuse.optimize(model, samples)
    for request in samples:
        assert_equal(
            in_steps(fast, *request), model(*request), rtol=0, atol=3 * torch.finfo(dtype).eps
        )
    assert "aten::linear" in recfuse.explain(model, samples, exact=True)["fast_path"]
    assert "int8" in precisions_in(recfuse.explain(model, samples, precision="int8"))


def test_halves_overflow_and_compare_as_in_torch():
    class Steps(nn.Module):
        def forward(self, x, scale):
            return (x * 1e5 - x).abs() * 1e-8, (x + x - x) == 0.1, (x * scale - x) / scale

    request = torch.tensor([[0.1, 0.5, 3.0, 40000.0]] * 2).half(), torch.tensor(1e5)
    model = torch.jit.script(Steps())
    fast = recfuse.optimize(model, [request])
    assert "aten::mul" not in ops_run_by(fast, *request)
    assert_equal(fast(*request), model(*request))


def test_top_k_of_halves_keeps_the_order_of_ties():
    model, (x,) = torch.jit.script(Ranks(0.0).eval().bfloat16()), samples_of()[0]
    fast = recfuse.optimize(model, [(x.bfloat16(),)])
    assert {"aten::linear", "aten::topk"} & ops_run_by(fast, x.bfloat16()) == {"aten::topk"}


def test_dynamic_quantization_gets_a_row_program_within_a_tolerance():
    eager, samples = Ranker().eval(), ranker_requests()
    model = torch.jit.script(torch.ao.quantization.quantize_dynamic(eager, {nn.Linear}))
    kept = recfuse.explain(model, samples)
    assert kept["fast_path"]["quantized::linear_dynamic"] == 2
    assert any("With a precision" in remark["message"] for remark in kept["remarks"])
    fast = reloaded(recfuse.optimize(model, samples, precision="int8"))
    assert "quantized::linear_dynamic" not in ops_run_by(fast, *samples[0])
    assert_equal(in_steps(fast, *samples[0]), model(*samples[0]), rtol=0, atol=0.03)

    weight, bias = torch.ops.quantized.linear_unpack(model.head._packed_params._packed_params)
    for each in (model, fast):
        each.head._packed_params.set_weight_bias(weight, bias + 2)
    assert_equal(fast(*samples[0]), model(*samples[0]), rtol=0, atol=0.03)


def test_dynamic_layer_with_a_relu_and_no_bias():
    layer = torch.ao.nn.intrinsic.quantized.dynamic.LinearReLU(96, 64, bias=False)
    layer.set_weight_bias(
        torch.quantize_per_tensor(torch.randn(64, 96), 0.03, 0, torch.qint8), None
    )
    model, samples = torch.jit.script(nn.Sequential(layer).eval()), samples_of()
    fast = recfuse.optimize(model, samples, precision="int8", tolerance=2)
    assert "quantized::linear_relu_dynamic" not in ops_run_by(fast, *samples[0])
    assert_equal(fast(*samples[0]), model(*samples[0]), rtol=0, atol=2)


def test_dynamic_float16_layers_need_no_tolerance():
    eager, samples = Ranker().eval(), ranker_requests()
    model = torch.jit.script(torch.ao.quantization.quantize_dynamic(eager, {nn.Linear}, torch.half))
    fast = recfuse.optimize(model, samples)
    assert "quantized::linear_dynamic_fp16" not in ops_run_by(fast, *samples[0])
    assert_equal(in_steps(fast, *samples[0]), model(*samples[0]), rtol=1e-5, atol=1e-5)
