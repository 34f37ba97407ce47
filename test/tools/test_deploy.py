"""The Triton model folder. test/hosts starts a server with the variables."""

import re
from typing import Optional

import pytest
import torch
from torch import Tensor

from support.answers import assert_equal
from support.command import command, refusal
from support.rewriting import as_module

ODD = 'a "b"\\\n'


def deploy(folder, forward, samples, run=command):
    as_module(forward).save(folder / "model.pt")
    torch.save(samples, folder / "requests.pt")
    inputs = "--inputs", folder / "requests.pt"
    return run("deploy", folder / "model.pt", *inputs, "--triton", folder / "models" / "ranker")


def written(folder):
    """The module, and the name, type and dims of each input and output."""
    config = (folder / "models" / "ranker" / "config.pbtxt").read_text()
    ports = re.findall(r'name: "([^"]*)" data_type: TYPE_(\w+) dims: \[ (.*) \]', config)
    unescaped = [(name.encode().decode("unicode_escape"), *rest) for name, *rest in ports]
    return torch.jit.load(folder / "models" / "ranker" / "1" / "model.pt"), unescaped


def test_signature_that_fits_needs_no_wrapper(tmp_path):
    def fits(self, x: Tensor, ids: Tensor):
        return x + 1, ids > 0

    samples = [(torch.rand(batch, 4), torch.ones(batch, batch).int()) for batch in (2, 3)]
    result = deploy(tmp_path, fits, samples)
    module, ports = written(tmp_path)
    assert (result.stderr, list(module.children())) == ("", [])
    assert result.stdout.endswith("/torch/lib\nLD_PRELOAD=\n")
    assert ports == [
        ("x", "FP32", "-1, 4"),
        ("ids", "INT32", "-1, -1"),
        ("output__0", "FP32", "-1, 4"),
        ("output__1", "BOOL", "-1, -1"),
    ]


def test_wrapper_fixes_the_device_and_returns_a_tuple(tmp_path):
    def ranker(self, fields: dict[str, Tensor], device: torch.device):
        x = fields.values()[0].to(device)
        return {"p__click": x * 2, "mean": x.mean()}

    x = torch.rand(3)
    assert "fixes device at cpu" in deploy(tmp_path, ranker, [({ODD: x}, "cpu")]).stderr
    module, ports = written(tmp_path)
    assert [name for name, *_ in ports] == [ODD, "p_click__0", "mean__1"]
    assert_equal(module({ODD: x}), (x * 2, x.mean().view(1)))


def test_wrapper_builds_containers(tmp_path):
    def nested(
        self, a: dict[str, list[Tensor]], b: tuple[Tensor, int], c: Optional[Tensor] = None
    ) -> list[Optional[Tensor]]:
        return [c, a["k"][1] * b[0] + b[1]]

    x, scale = torch.rand(3), torch.tensor(2.0)
    deploy(tmp_path, nested, [({"k": [x, x]}, (scale, 7))])
    module, ports = written(tmp_path)
    assert [name for name, *_ in ports] == ["a.k.0", "a.k.1", "b.0", "output__0"]
    assert_equal(module({"a.k.0": -x, "a.k.1": x, "b.0": scale.view(1)}), (x * 2 + 7,))


def scales(self, x: Tensor, scale: int):
    return x * scale


def counts(self, x: Tensor, scale: int):
    return {"count": len(x)}


@pytest.mark.parametrize(
    ("forward", "other", "cause"),
    [(scales, 2, "scale is no tensor, and differs"), (counts, 1, "count is a int")],
)
def test_no_wrapper_fits(tmp_path, forward, other, cause):
    samples = [(torch.ones(2), 1), (torch.ones(2), other)]
    assert cause in deploy(tmp_path, forward, samples, refusal)
    assert not (tmp_path / "models").exists()
