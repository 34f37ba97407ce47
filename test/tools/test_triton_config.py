"""Deploying again: versions, settings, and a config.pbtxt that the user has edited."""

import pytest
import torch
from torch import Tensor, nn

from support.command import command, refusal
from support.rewriting import as_module

EDITED = """\
# Größe: max_batch_size: 8 { "
name: 'ranker' platform: "pytorch_" "libtorch"
input { name: "x" data_type: TYPE_FP32 dims: -1 dims: -1 }  # any width
output: [ < name: "scores__0", data_type: TYPE_FP32, dims: [-1, -1] > ];
instance_group [
  {
    count: 2  # two
    kind: KIND_CPU
  }
]
parameters: { key: "INTRA_OP_THREAD_COUNT" value: { string_value: "3" } }
response_cache { enable: true }"""


def doubles(self, x: Tensor):
    return x * 2


def adds(self, x: Tensor, y: Tensor):
    return x + y


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x: Tensor):
        self.calls += 1
        return x + self.calls


@pytest.fixture
def deploy(tmp_path):
    def run(*options, model=doubles, run=command):
        module = torch.jit.script(model) if isinstance(model, nn.Module) else as_module(model)
        module.save(tmp_path / "model.pt")
        count = len(module.forward.schema.arguments) - 1
        torch.save([(torch.rand(rows, 4),) * count for rows in (2, 3)], tmp_path / "requests.pt")
        inputs = "--inputs", tmp_path / "requests.pt"
        return run("deploy", tmp_path / "model.pt", *inputs, "--triton", tmp_path / "m", *options)

    return run


@pytest.fixture
def config(tmp_path):
    (tmp_path / "m").mkdir()
    return tmp_path / "m" / "config.pbtxt"


def listed(config):
    return sorted(each.name for each in config.parent.iterdir())


def test_settings_and_versions(deploy, config):
    deploy("--device", "cuda:1", "--instances", 3, "--threads", 2, "--share-weights")
    first = config.read_text()
    assert "{ kind: KIND_GPU gpus: [ 1 ] count: 3 }" in first and "zero_data" in first
    for key, value in (
        ("INTRA_OP_THREAD_COUNT", "2"),
        ("ENABLE_WEIGHT_SHARING", "true"),
        ("DISABLE_OPTIMIZED_EXECUTION", "true"),
    ):
        assert f'key: "{key}" value: {{ string_value: "{value}" }}' in first
    deploy("--model-version", 9)
    assert "wrote version 10" in deploy().stderr
    assert (listed(config), config.read_text()) == (["1", "10", "9", "config.pbtxt"], first)


@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_edits_stay(deploy, config, mark, newline):
    text = mark + EDITED.replace("\n", newline)
    config.write_bytes(text.encode())
    deploy()
    assert config.read_bytes().decode() == text
    deploy("--instances", 4, "--threads", 1)
    assert config.read_bytes().decode() == text.replace("count: 2", "count: 4").replace(
        '"3"', '"1"'
    )


def test_new_input_is_added_unless_old_versions_may_be_served(deploy, config):
    config.write_text(EDITED + "\nversion_policy { all { } }")
    assert "version_policy may serve the old ones" in deploy(model=adds, run=refusal)
    config.write_text(EDITED)
    assert "differ from the last" in deploy(model=adds).stderr
    kept = '{ name: "x" data_type: TYPE_FP32 dims: -1 dims: -1 }'
    added = '{ name: "y" data_type: TYPE_FP32 dims: [ -1, 4 ] }'
    assert config.read_text() == EDITED.replace(kept, f"[\n  {kept},\n  {added}\n]")


def test_version_with_state_is_not_warmed_up(deploy, config):
    deploy()
    assert "model_warmup" in config.read_text()
    assert "will not warm" in deploy(model=Counts()).stderr
    assert "model_warmup" not in config.read_text()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b'backend: "pytorch\ninput {', "line 1: a string does not end"),
        (b"input [\n{ name: 'x'", "line 2: it ends too early"),
        (EDITED.encode("utf-16"), "not UTF-8"),
        (b"max_batch_size: 8", "batching is not sure to be right"),
    ],
)
def test_config_that_cannot_serve_is_left_alone(deploy, config, text, cause):
    config.write_bytes(text)
    assert cause in deploy(run=refusal)
    assert (listed(config), config.read_bytes()) == (["config.pbtxt"], text)
