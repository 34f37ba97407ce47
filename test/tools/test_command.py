"""The recfuse command, on files as people bring them."""

import json
import os
import resource
import shutil
import subprocess
import zipfile

import pytest
import torch
from torch import Tensor, nn

from recfuse_command import native_root
from support.command import command, refusal
from support.rewriting import as_module, without_methods
from tools.models.rankers import RANKERS

X = torch.randn(3, 6)


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.5)
        self.head = nn.Linear(4, 2)

    def forward(self, x: Tensor, scale: float = 2.0):
        return self.head(self.dropout(torch.cat([x[:, 4:6], x[:, 0:2]], 1))) * scale

    @torch.jit.export
    def width(self) -> int:
        return self.head.weight.size(1)


@pytest.fixture
def files(tmp_path):
    model, requests = tmp_path / "modèle un.pt", tmp_path / "requêtes.pt"
    torch.jit.script(Small()).save(model, _extra_files={"meta/config.json": b"\x00\xff{}"})
    torch.save([(X,), (X[:1], 3)], requests)
    return model, requests


def rezipped(source, target, edit):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(name, old.read(name)))
    return target


def test_optimize_in_place_keeps_the_interface(files):
    model, requests = files
    original = torch.jit.load(model).eval()
    printed = command("optimize", model, "-o", model, "--inputs", requests).stdout
    assert "recfuse::regroup_1" in printed
    assert "training mode" in printed
    assert "verified on 2 requests" in printed
    extras = {"meta/config.json": ""}
    module = torch.jit.load(model, _extra_files=extras)
    assert extras["meta/config.json"] == b"\x00\xff{}"
    assert module.width() == 4
    torch.testing.assert_close(module(x=X), original(X))
    assert "already rewritten" in command("optimize", model, "-o", model).stdout
    torch.testing.assert_close(torch.jit.load(model)(X, scale=1.0), original(X, 1.0))
    assert sorted(model.parent.iterdir()) == sorted(files)


def test_frozen_model_and_fbgemm_without_a_flag(workload_file, tmp_path):
    path = workload_file("towers_int8")
    torch.jit.freeze(torch.jit.load(path)).save(tmp_path / "frozen.pt")
    requests = path.with_suffix(".requests.pt")
    report = json.loads(
        command(
            "optimize",
            tmp_path / "frozen.pt",
            "-o",
            tmp_path / "out.pt",
            "--inputs",
            requests,
            "--json",
        ).stdout
    )
    assert report["verify"]["ok"]
    assert report["fast_path"]["recfuse::quantized_lookup_2"] == 1
    assert "prim::If" not in report["fast_path"]
    assert (tmp_path / "out.pt").stat().st_size <= path.stat().st_size * 1.1 + 2**20


@pytest.mark.parametrize("name", RANKERS)
def test_rankers_are_rewritten_verified_and_profiled(workload_file, tmp_path, name):
    model, fast, exact = workload_file(name), tmp_path / "fast.pt", name.startswith("din_")
    inputs = "--inputs", model.with_suffix(".requests.pt")
    command("optimize", model, "-o", fast, "--seconds", 0, *["--exact"][:exact], *inputs)
    command("verify", model, fast, *["--exact"][:exact], *inputs)
    assert "_lookup_1" in command("profile", model, fast, "--seconds", 0, *inputs).stdout


@pytest.mark.parametrize(
    "saved",
    [X, (X, 1.0), {"x": X}, [{"x": X, "scale": 1}], [X, X]],
    ids=["tensor", "tuple", "dict", "dicts", "tensors"],
)
def test_forms_of_requests(files, saved):
    model, requests = files
    torch.save(saved, requests)
    assert json.loads(command("verify", model, model, "--inputs", requests, "--json").stdout)["ok"]


def test_mismatch_writes_nothing(tmp_path):
    def reads_the_clock(self, x: Tensor):
        return x + float(torch.ops.prim.TimePoint() % 1000003)

    as_module(reads_the_clock).save(tmp_path / "model.pt")
    torch.save(X, tmp_path / "requests.pt")
    printed = command(
        "optimize",
        tmp_path / "model.pt",
        "-o",
        tmp_path / "out.pt",
        "--inputs",
        tmp_path / "requests.pt",
        status=1,
    ).stdout
    assert "MISMATCH" in printed
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model.pt", "requests.pt"]


def writes_to_its_input(self, x: Tensor):
    return x.add_(0.5) - x


def raises(self, x: Tensor):
    return x.view(7)


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (writes_to_its_input, "afterwards, argument[0] differs"),
        (raises, "only the second model raises"),
    ],
)
def test_verify_sees_more_than_results(tmp_path, other, difference):
    def zeros(self, x: Tensor):
        return x - x

    as_module(zeros).save(tmp_path / "a.pt")
    as_module(other).save(tmp_path / "b.pt")
    torch.save(X, tmp_path / "requests.pt")
    assert (
        difference
        in command(
            "verify",
            tmp_path / "a.pt",
            tmp_path / "b.pt",
            "--inputs",
            tmp_path / "requests.pt",
            status=1,
        ).stdout
    )


def test_explain_gives_source_lines_and_writes_nothing(files):
    model, _ = files
    printed = command("explain", model).stdout
    assert "+ fuse_regroup" in printed
    assert "test_command.py:" in printed
    assert "torch.cat([x[:, 4:6]" in printed
    assert (
        "fuse_regroup"
        not in command("explain", model, "--skip", "fuse_regroup,fuse_offsets").stdout
    )
    assert "no pass 'fuse_all'" in refusal("explain", model, "--passes", "fuse_all")


def test_profile_and_its_page(files, tmp_path):
    model, requests = files
    hostile = shutil.copy(model, tmp_path / "<script>alert(1)<.pt")
    page = tmp_path / "profile.html"
    result = json.loads(
        command(
            "profile",
            hostile,
            "--inputs",
            requests,
            "--seconds",
            0,
            "--engine",
            "static",
            "--json",
            "--html",
            page,
        ).stdout
    )
    before, after = result["models"]
    assert {op["kind"]: op["mode"] for op in after["ops"]}["recfuse::regroup_1"] == "out variant"
    assert [request["batch"] for request in before["requests"]] == [3, 1]
    assert 0 < after["nodes_run"] < after["nodes_in_graph"]
    assert after["p50_us"] <= after["p99_us"]
    assert "<script" not in page.read_text()
    assert "&#60;script&#62;alert(1)" in page.read_text()
    assert (
        "nodes run per request"
        in command("profile", model, model, "--inputs", requests, "--seconds", 0).stdout
    )


def test_files_that_are_not_models(files, tmp_path):
    model, _ = files
    (tmp_path / "cut.pt").write_bytes(model.read_bytes()[:999])
    (tmp_path / "text.pt").write_text("weights")
    torch.save(Small().state_dict(), tmp_path / "state.pt")
    rezipped(
        model,
        tmp_path / "newer.pt",
        lambda name, data: b"99\n" if name.endswith("/version") else data,
    )
    causes = {
        "absent.pt": "no such file",
        "cut.pt": "truncated",
        "text.pt": "not a TorchScript file",
        "state.pt": "state_dict",
        "newer.pt": "newer torch",
    }
    for name, cause in causes.items():
        message = refusal("optimize", tmp_path / name, "-o", tmp_path / "out.pt")
        assert name in message
        assert cause in message
    assert not (tmp_path / "out.pt").exists()


def test_model_saved_on_cuda(files, tmp_path):
    model, _ = files
    on_cuda = rezipped(
        model,
        tmp_path / "cuda.pt",
        lambda name, data: data.replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:0"),
    )
    assert "saved on CUDA" in command("optimize", on_cuda, "-o", tmp_path / "out.pt").stderr


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"v1 ', b'"v2 ', "newer recfuse"),
        (b"regroup_1", b"regroup_next", "newer recfuse"),
        (b'"v1 ', b'"v1 99 ', "damaged plan"),
    ],
)
def test_rewritten_model_that_cannot_be_read(files, tmp_path, old, new, cause):
    model, _ = files
    command("optimize", model, "-o", model)
    edited = rezipped(
        model,
        tmp_path / "edited.pt",
        lambda name, data: data.replace(old, new) if name.endswith(".py") else data,
    )
    assert cause in refusal("explain", edited)


def test_missing_op_library(tmp_path):
    def model(self, x: Tensor):
        return torch.ops.fb.lengths_to_offsets(x, True)

    as_module(model).save(tmp_path / "model.pt")
    assert "needs fb::lengths_to_offsets" in refusal("explain", tmp_path / "model.pt")
    assert "cannot load this library" in refusal(
        "explain", tmp_path / "model.pt", "--load", "absent.so"
    )
    assert (
        "fused scan"
        in command(
            "explain", "--load", native_root() / "lib" / "librecfuse_fb.so", tmp_path / "model.pt"
        ).stdout
    )


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ([(X, "two")], "scale should be float, but is str"),
        ([(X, 1.0, X)], "it has 3 arguments"),
        ([], "holds no requests"),
        (Small(), "is not a file of requests"),
    ],
    ids=["type", "count", "empty", "module"],
)
def test_requests_that_do_not_fit(files, saved, cause):
    model, requests = files
    torch.save(saved, requests)
    message = refusal("optimize", model, "-o", model, "--inputs", requests)
    assert requests.name in message
    assert cause in message


def test_requests_that_all_raise_verify_nothing(files):
    model, requests = files
    torch.save(X[0], requests)
    assert "every request raises" in refusal("optimize", model, "-o", model, "--inputs", requests)


def test_full_disk_leaves_the_old_output(files, tmp_path):
    model, _ = files
    output = tmp_path / "out.pt"
    output.write_text("old")
    message = refusal(
        "optimize",
        model,
        "-o",
        output,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)),
    )
    assert "out.pt: cannot be written" in message
    assert output.read_text() == "old"
    assert sorted(tmp_path.iterdir()) == sorted([*files, output])


def test_kill_leaves_the_old_output(workload_file, tmp_path):
    output = tmp_path / "out.pt"
    output.write_text("old")
    with subprocess.Popen(
        [native_root() / "bin" / "recfuse", "optimize", workload_file("towers"), "-o", output]
    ) as process:
        while len(os.listdir(tmp_path)) == 1:
            assert process.poll() is None
        process.kill()
    assert output.read_text() == "old"


def nested(depth):
    lines = [f"{'  ' * (i + 1)}if bool(x.sum() > {i}):" for i in range(depth)]
    return "\n".join([*lines, f"{'  ' * (depth + 1)}x = x + 1", "  return x"])


@pytest.mark.parametrize(
    ("body", "remark"),
    [
        (
            "  for i in range(1000000000):\n    x = x + i\n  return x",
            "unrolled, it has over 256 nodes",
        ),
        ("  n = 0\n  while n >= 0:\n    n = (n + 1) % 7\n  return x", "it has over 100000 trips"),
        (
            "  n = 0\n  for i in range(90000):\n    for j in range(90000):\n      n += j\n  return x + n",
            "all loops stay",
        ),
        ("  return x + torch.zeros([100000, 100000]).sum()", "nodes became"),
        (nested(210), "nested more than 200 deep"),
    ],
    ids=["nodes", "trips", "steps", "tensor", "nesting"],
)
def test_past_a_limit_it_declines_under_a_cap_on_time_and_memory(tmp_path, body, remark):
    module = without_methods(nn.Module())
    module.define(f"def forward(self, x: Tensor):\n{body}\n")
    module.save(tmp_path / "model.pt")
    limit = (6 << 30,) * 2
    printed = command(
        "explain",
        tmp_path / "model.pt",
        timeout=300,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, limit),
    ).stdout
    assert remark in printed
