"""The Triton model folder. test/hosts starts a server with the variables."""

import re
import runpy
import subprocess
from typing import Optional

import pytest
import torch
from torch import Tensor, nn

import recfuse
from support.answers import assert_equal
from support.command import command, refusal
from support.rewriting import as_module

ODD = 'a "b"\\\n'


def deploy(folder, forward, samples, run=command, options=()):
    (forward if isinstance(forward, nn.Module) else as_module(forward)).save(folder / "model.pt")
    torch.save(samples, folder / "requests.pt")
    inputs = "--inputs", folder / "requests.pt"
    return run(
        "deploy", folder / "model.pt", *inputs, "--triton", folder / "models" / "ranker", *options
    )


def written(folder):
    """The module, and the name, type and dims of each input and output."""
    config = (folder / "models" / "ranker" / "config.pbtxt").read_text()
    ports = re.findall(r'name: "([^"]*)" data_type: TYPE_(\w+) dims: \[ ([^]]*) \]', config)
    unescaped = [(name.encode().decode("unicode_escape"), *rest) for name, *rest in ports]
    return torch.jit.load(folder / "models" / "ranker" / "1" / "model.pt"), unescaped


def test_signature_that_fits_needs_no_wrapper(tmp_path):
    def fits(self, x: Tensor, ids: Tensor):
        return x + 1, ids > 0

    samples = [(torch.rand(batch, 4), torch.ones(batch, batch).int()) for batch in (2, 3)]
    result = deploy(tmp_path, fits, samples)
    module, ports = written(tmp_path)
    assert (result.stderr, list(module.children())) == ("", [])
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


def test_variables_keep_the_library_path(tmp_path):
    as_module(scales).save(tmp_path / "model.pt")
    printed = command("deploy", tmp_path / "model.pt", env={"LD_LIBRARY_PATH": "/here"}).stdout

    def path_after(script, had):
        shell = ["sh", "-c", f"{script} printenv LD_LIBRARY_PATH", printed]
        return (
            subprocess.check_output(shell, text=True, env={"LD_LIBRARY_PATH": had})
            .strip()
            .split(":")
        )

    assert path_after('eval "$0";', "/a b")[1:] == ["/here", "/a b"]
    assert "" not in path_after('eval "$0";', "")
    torchs, inherited, *_ = path_after("env $0", "")
    assert torchs.endswith("/torch/lib") and inherited == "/here"


def joins(self, fields: dict[str, Tensor]):
    return torch.cat(fields.values())


def test_dict_gets_the_order_of_the_samples(tmp_path):
    a, b = torch.zeros(1), torch.ones(1)
    deploy(tmp_path, joins, [({"a": a, "b": b},)])
    assert_equal(written(tmp_path)[0]({"b": b, "a": a}), (torch.cat([a, b]),))
    samples = [({"a": a, "b": b},), ({"b": b, "a": a},)]
    assert "depend on the order of a dict" in deploy(tmp_path, joins, samples, refusal)


def test_optional_tensor_becomes_a_tensor(tmp_path):
    def weighs(self, x: Tensor, weights: Optional[Tensor] = None):
        return x if weights is None else x * weights

    deploy(tmp_path, weighs, [(torch.ones(2), torch.ones(2))])
    arguments = written(tmp_path)[0].forward.schema.arguments[1:]
    assert [each.type.kind() for each in arguments] == ["TensorType"] * 2


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    def mixes(self, fields: dict[str, Tensor], scale: Tensor):
        return fields.values()[0] * 2, fields["x"].t() * scale, ~fields["mask"], fields["ids"] + 1

    folder = tmp_path_factory.mktemp("packed")
    fields = {
        ODD: torch.arange(4).int(),
        "x": torch.rand(2, 3),
        "mask": torch.rand(2, 1, 2) > 0.5,
        "ids": torch.arange(0),
    }
    deploy(folder, mixes, [(fields, torch.tensor(2.0))], options=["--packed"])
    request = {f"fields.{key}": each.numpy() for key, each in fields.items()}
    request["scale"] = torch.tensor([2.0]).numpy()
    pack = runpy.run_path(str(folder / "models" / "ranker" / "pack.py"))["pack"]
    return written(folder)[0], pack, request, as_module(mixes)(fields, torch.tensor(2.0))


def test_packed_request_gives_the_answers(packed):
    module, pack, request, expected = packed
    packs = {name: torch.from_numpy(each) for name, each in pack(request).items()}
    assert sorted(packs) == ["packed_bool", "packed_float32", "packed_int32", "packed_int64"]
    assert_equal(module(**packs), expected)
    with pytest.raises(ValueError, match="'scale' must be a 1-D array of float32"):
        pack(request | {"scale": request["scale"].astype("float64")})
    with pytest.raises(ValueError, match="has no inputs"):
        pack(request | {"other": request["scale"]})


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("packed_int64", lambda head: head[:3], "too short"),
        ("packed_int64", lambda head: head + 1, "not made with the pack.json"),
        ("packed_int64", lambda head: head.index_fill(0, torch.tensor(1), -4), "negative"),
        ("packed_int64", lambda head: head.index_fill(0, torch.tensor(1), 2**62), "another length"),
        ("packed_float32", lambda floats: floats[1:], "packed_float32 has another length"),
    ],
)
def test_malformed_pack_is_refused(packed, name, damage, cause):
    module, pack, request, _ = packed
    packs = {name: torch.from_numpy(each) for name, each in pack(request).items()}
    with pytest.raises(torch.jit.Error, match=f"AssertionError: malformed pack: .*{cause}"):
        module(**packs | {name: damage(packs[name])})


class Scores(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.table, self.head, self.ending = nn.Embedding(9, 4), nn.Linear(8, 4), ending

    def forward(self, ids: Tensor):
        x = self.head(self.table(ids).flatten(1))
        if self.ending == "centres":
            x = x - x.mean(0)
        if self.ending == "counts":
            x = x + (x.size(0) // 100)
        if self.ending == "branches" and x.size(0) > 100:
            x = -x
        if self.ending == "numbers":
            x = x + (torch.arange(x.size(0)) > 100).unsqueeze(1)
        return x[:, :1].sigmoid().squeeze() if self.ending == "squeezes" else x.sum(1)


def deploy_batched(folder, ending, run):
    samples = [(torch.randint(9, (rows, 2)),) for rows in (4, 7)]
    fast = recfuse.optimize(torch.jit.script(Scores(ending).eval()), samples)
    return deploy(folder, fast, samples, run, ["--max-batch", 64])


def test_rows_that_stay_apart_may_be_batched(tmp_path):
    deploy_batched(tmp_path, "", command)
    assert written(tmp_path)[1] == [("ids", "INT64", "2"), ("output__0", "FP32", "1")]
    config = (tmp_path / "models" / "ranker" / "config.pbtxt").read_text()
    assert all(each in config for each in ("max_batch_size: 64", "dynamic_batching", "reshape"))


@pytest.mark.parametrize("ending", ["centres", "counts", "branches", "numbers", "squeezes"])
def test_batching_is_refused_where_it_may_be_wrong(tmp_path, ending):
    assert "batching is not sure to be right" in deploy_batched(tmp_path, ending, refusal)
    assert not (tmp_path / "models").exists()
