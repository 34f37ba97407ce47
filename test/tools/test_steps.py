"""What the command shows of row programs, on the model that docs/rows.md follows."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

from support.command import command

PAGE = Path(__file__).parents[2] / "docs" / "rows.md"


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(1000, 16)
        self.hidden, self.score = nn.Linear(32, 24), nn.Linear(24, 1)

    def forward(self, item, history):
        clicks = self.items(history)
        both = torch.cat([self.items(item).unsqueeze(1).expand_as(clicks), clicks], 2)
        scores = self.score(self.hidden(both).relu()).squeeze(2)
        return scores.masked_fill(history == 0, 0.0).sum(1)


@pytest.fixture
def files(tmp_path):
    model, inputs = tmp_path / "model.pt", tmp_path / "requests.pt"
    torch.jit.script(Ranker().eval()).save(model)
    sizes = ((8, 20), (4, 50))
    torch.save([(torch.randint(1000, (b,)), torch.randint(1000, (b, t))) for b, t in sizes], inputs)
    return model, "--inputs", inputs


def test_explain_prints_the_calls_the_ir_and_the_steps_of_the_docs(files):
    printed = command("explain", *files, "--steps").stdout
    forms = re.findall(r"^```\n(\w.*?)```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    assert len(forms) == 3
    for title, form in zip(("calls", "IR", "steps"), forms, strict=True):
        assert f"# {title}\n{form}" in printed
    assert "# IR" not in command("explain", *files).stdout


class Scales(nn.Module):
    def forward(self, x, scale):
        return ((x * scale + 1) * 2).relu()


def test_profile_says_why_a_request_is_left_to_torch(tmp_path):
    model, inputs = tmp_path / "model.pt", tmp_path / "requests.pt"
    torch.jit.script(Scales().eval()).save(model)
    x = torch.randn(9, 4)
    torch.save([(x, x), (x[:2], x[:2].double())], inputs)
    arguments = "profile", model, "--inputs", inputs, "--seconds", 0
    reason = "in aten::mul, it computes in Double"
    models = json.loads(command(*arguments, "--json").stdout)["models"]
    assert [each["fallbacks"] for each in models] == [{}, {reason: 1}]
    assert reason in command(*arguments).stdout


def test_profile_times_each_step_and_notices_a_shared_core(workload_file, tmp_path):
    path = workload_file("small_dlrm")
    core = min(os.sched_getaffinity(0))
    pinned = {"preexec_fn": lambda: os.sched_setaffinity(0, {core})}
    inputs = "--inputs", path.with_suffix(".requests.pt"), "--seconds", 0.5
    with subprocess.Popen(["sh", "-c", "while :; do :; done"], **pinned) as rival:
        try:
            printed = command(
                "profile", path, *inputs, "--html", tmp_path / "page", **pinned
            ).stdout
        finally:
            rival.kill()
    for text in (printed, (tmp_path / "page").read_text()):
        assert "% of a core" in text and "teps of row program 0" in text
        assert "multiply by" in text.partition("teps of row program 0")[2]
