"""What optimize and profile say about the gain, and which files they may replace."""

import json
import re
import shutil

import pytest
import torch
from torch import Tensor, nn

import recfuse
from support.command import command, refusal
from support.rewriting import as_module


@pytest.fixture
def files(tmp_path):
    layers = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
    torch.jit.script(layers.eval()).save(tmp_path / "model.pt")
    torch.save([(torch.randn(batch, 6),) for batch in (9, 2, 9)], tmp_path / "requests.pt")
    return tmp_path / "model.pt", tmp_path / "requests.pt"


def test_optimize_ends_with_a_summary(files, tmp_path):
    model, requests = files
    printed = command("optimize", model, "-o", tmp_path / "out.pt", "--inputs", requests).stdout
    summary = printed[printed.index("wrote ") :]
    assert "fused into: 1 recfuse::row_program" in summary
    assert re.findall(r"batch (\d+) +[\d.]+x", summary) == ["2", "9"]
    assert re.search(r"most of the time now: .*recfuse::row_program", summary)
    before, *_, fast_path = re.search(r"total(.*)", printed)[1].split()
    assert f"{before} nodes became {fast_path}" in printed


def test_summary_follows_its_own_figures(files, tmp_path):
    def sines(self, x: Tensor):
        return torch.sin(x.repeat(1, 4000))

    model, requests = files
    as_module(sines).save(model)
    printed = command("optimize", model, "-o", model, "--inputs", requests).stdout
    assert "nothing was fused" in printed
    best = max(map(float, re.findall(r"batch \d+ +([\d.]+)x", printed)))
    assert best == 1.05 or ("nothing was gained" in printed) == (best < 1.05)


def test_timing_can_be_left_out(files):
    model, requests = files
    options = "--inputs", requests, "--seconds", 0, "--json"
    assert "profile" not in json.loads(command("optimize", model, "-o", model, *options).stdout)


def test_stock_model_runs_as_torch_freezes_it(files):
    model, requests = files
    result = recfuse.profile(model, inputs=requests, seconds=0)
    before, after = result["models"]
    assert not [op for op in before["ops"] if "batch_norm" in op["kind"]]
    assert {each["form"] for each in before["requests"]} <= {"frozen", "optimize_for_inference"}
    pairs = zip(before["requests"], after["requests"], strict=True)
    assert result["speedups"] == [a["p50_us"] / b["p50_us"] for a, b in pairs]


def test_files_of_one_name_get_different_headings(files, tmp_path):
    model, requests = files
    (tmp_path / "new").mkdir()
    other = shutil.copy(model, tmp_path / "new")
    printed = command("profile", model, other, "--inputs", requests, "--seconds", 0).stdout
    assert printed.splitlines()[0].split() == ["before:", "model.pt", "after:", "model.pt"]


def test_no_output_replaces_an_input_of_another_kind(files, tmp_path):
    model, requests = files
    link = tmp_path / "link.html"
    link.symlink_to(model)
    before = [each.read_bytes() for each in files]
    for arguments in (
        ("profile", model, "--html", model),
        ("profile", model, "--html", link),
        ("profile", model, "--html", requests),
        ("optimize", model, "-o", requests),
    ):
        assert "would replace the input" in refusal(*arguments, "--inputs", requests)
    for page in (link, requests):
        with pytest.raises(ValueError, match="would replace the input"):
            recfuse.profile(model, inputs=requests, html=page)
    assert [each.read_bytes() for each in files] == before


def test_tables_placed_on_a_gpu_are_rewritten_with_a_warning(files, tmp_path):
    # FBGEMM's words. Placing a table there takes a GPU.
    def placed(self, x: Tensor):
        if x.device.type == "cpu":
            raise RuntimeError("Expected placement != PlacementType::DEVICE to be true")
        return x

    model, requests = files
    as_module(placed).save(model)
    with pytest.warns(UserWarning, match="not verified.*placed on a GPU"):
        recfuse.optimize(model, requests)
    printed = command("optimize", model, "-o", tmp_path / "out.pt", "--inputs", requests).stdout
    assert "NOT VERIFIED" in printed
    assert "placed on a GPU" in refusal("verify", model, tmp_path / "out.pt", "--inputs", requests)
