"""The reference models, end to end."""

import subprocess
import sys

import pytest
import torch

import recfuse
from support.answers import assert_equal, reloaded
from support.quantized import fbgemm_calls
from support.rewriting import rewrite
from tools.models.rankers import CPU, RANKERS
from tools.models.workloads import ROWS, WORKLOADS

BOOKKEEPING = ("prim::Loop", "prim::CreateObject", "prim::SetAttr", "aten::_set_item", "prim::If")


def changed(request, suffix, change):
    return {key: change(value) if key.endswith(suffix) else value for key, value in request.items()}


def odd_requests(name):
    make = WORKLOADS[name].request
    request = make(5)
    odd = [
        make(0),
        make(300),
        changed(changed(request, "lengths", torch.Tensor.long), "values", torch.Tensor.long),
        changed(changed(request, "lengths", torch.Tensor.int), "values", torch.Tensor.int),
        changed(request, "lengths", torch.Tensor.float),
        changed(request, "lengths", torch.Tensor.short),
        changed(request, "lengths", lambda lengths: lengths.view(1, -1)),
        changed(request, "lengths", lambda lengths: lengths.repeat_interleave(2)[::2]),
        changed(request, "values", lambda values: values + ROWS // 2),
        changed(request, "values", torch.Tensor.float),
        changed(changed(request, "lengths", torch.zeros_like), "values", lambda values: values[:0]),
        {key: value for key, value in request.items() if key != next(reversed(request))},
    ]
    # FBGEMM's quantized ops read out of bounds on these, so the original has no answer.
    if "int8" not in name and "sharded" not in name:
        odd.append(changed(request, "values", lambda values: values[1:]))
        odd.append(changed(request, "values", lambda values: torch.cat([values, values])))
        odd.append(changed(request, "values", lambda values: values.view(-1, 1)))
        odd.append(changed(request, "lengths", lambda lengths: lengths[1:]))
    return [(each,) for each in odd]


def load(path):
    return torch.jit.load(path), torch.load(path.with_suffix(".requests.pt"))


@pytest.mark.parametrize("guide", [True, False], ids=["samples", "no samples"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_same_answers_and_no_bookkeeping(workload_file, name, guide):
    model, samples = load(workload_file(name))
    result = rewrite(model, samples, odd_requests(name), guide=guide, exact=False)
    assert result.raised > 0
    assert not [kind for kind in BOOKKEEPING if result.ops[kind]]
    assert result.ops["prim::DictConstruct"] == (name == "ranker_int8")  # its result


@pytest.mark.parametrize("name", RANKERS)
def test_rankers_keep_their_answers_and_no_branch(workload_file, name):
    model, samples = load(workload_file(name))
    request = RANKERS[name].request(5)
    odd = [
        (RANKERS[name].request(0), CPU),
        (request, torch.device("cpu", 0)),
        (changed(request, "1.values", lambda values: values + ROWS // 2), CPU),
        (changed(request, "lengths", torch.Tensor.int), CPU),
        (changed(request, "batch_size", lambda size: size + 0.5), CPU),
        (changed(request, "batch_size", torch.neg), CPU),
    ]
    result = rewrite(model, samples, odd, exact=False, static=False)
    assert not [kind for kind in BOOKKEEPING if result.ops[kind]]
    assert "device is the model's device" in result.report["guard"]


@pytest.mark.parametrize(
    "name", ["small_dlrm", "mmoe", "towers_int8", "ranker_int8", "dlrm_int8", "dlrm_sharded"]
)
def test_int8_models_run_without_fbgemm(workload_file, name):
    model, samples = load(workload_file(name))
    module = reloaded(recfuse.optimize(model, samples, exact=True))
    unfused = recfuse.optimize(model, samples, exact=True, skip=["fuse_quantized_lookups"])
    for request in samples:
        with fbgemm_calls() as calls:
            answer = module(*request)
        assert not calls
        assert_equal(answer, unfused(*request))
        assert_equal(answer, model(*request), exact=False)


def test_exact_leaves_a_piece_that_a_layer_reads_where_it_lay(workload_file):
    model, samples = load(workload_file("ranker_int8"))
    for exact in (False, True):
        remarks = recfuse.explain(model, samples, exact=exact)["remarks"]
        assert any("might round in another way" in each["message"] for each in remarks) == exact


@pytest.mark.parametrize("name", WORKLOADS)
def test_stock_static_module_accepts(workload_file, name):
    model, samples = load(workload_file(name))
    static = torch._C._jit_to_static_module(reloaded(recfuse.optimize(model, samples))._c)
    for request in samples:
        assert_equal(static(*request), model(*request), exact=False)


@pytest.mark.parametrize("name", ["towers", "dlrm_sharded", "ranker_int8"])
def test_stock_ops_need_no_plugin(workload_file, name):
    model, samples = load(workload_file(name))
    result = rewrite(model, samples, odd_requests(name), exact=False, stock_ops=True)
    assert not [kind for kind in result.report["after"] if kind.startswith("recfuse::")]
    assert not [kind for kind in BOOKKEEPING if result.ops[kind]]


def test_every_scan_of_offsets_tail_is_fused(workload_file):
    model, samples = load(workload_file("offsets_tail"))
    result = rewrite(model, samples, skip=["fuse_lookups", "group_offsets"], exact=False)
    assert result.ops["recfuse::offsets_1"] == 43
    assert result.ops["aten::to"] == 0
    assert "fbgemm::asynchronous_complete_cumsum" not in result.report["after"]


@pytest.mark.parametrize("name", ["towers", "towers_cached", "offsets_tail"])
def test_one_lookup_node_and_planned_memory(workload_file, name):
    model, samples = load(workload_file(name))
    profile = recfuse.profile(model, inputs=samples, engine="static", seconds=0)["models"][1]
    lookups = [op for op in profile["ops"] if op["kind"].startswith("recfuse::pooled_lookup")]
    assert [(round(op["runs"]), op["mode"]) for op in lookups] == [(1, "out variant")]
    assert profile["nodes_run"] <= 30
    assert profile["allocations"] == 2  # the arena and the result


def test_long_general_path_loads_in_little_memory(workload_file, tmp_path):
    recfuse.optimize(*load(workload_file("towers"))).save(tmp_path / "fast.pt")
    script = """
import re, sys, fbgemm_gpu, recfuse, torch
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
before = peak()
torch.jit.load(sys.argv[1])
print(peak() - before)
"""
    megabytes = subprocess.check_output([sys.executable, "-c", script, tmp_path / "fast.pt"])
    assert int(megabytes) < 100


def test_bad_id_names_its_feature(workload_file):
    model, samples = load(workload_file("towers"))
    (request,) = samples[0]
    request["values"][-1] = ROWS
    with pytest.raises(RuntimeError, match=r"feature '.*t_f79.weight'.*1000"):
        recfuse.optimize(model)(request)


def test_no_device_is_baked_in(workload_file):
    """Loaded onto another device, a model must take its tensors along."""
    for name in ("towers", "towers_int8"):
        model, samples = load(workload_file(name))
        graph = reloaded(recfuse.optimize(model, samples)).graph
        constants = [node.output() for node in graph.findAllNodes("prim::Constant")]
        assert not [value for value in constants if str(value.type()) in ("Device", "Tensor")]
        assert len(graph.findAllNodes("recfuse::request_matches")) == 2
