"""Listing tables, and updating quantized ones. The oracle is a fresh export of the new floats."""

import copy
import json

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from torch import Tensor, nn
from torch.ao import quantization
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.fx import symbolic_trace
from torchrec.inference.modules import quantize_embeddings, quantize_inference_model
from torchrec.quant import embedding_modules as quant

import recfuse
from support.answers import assert_equal, reloaded
from support.command import command
from support.quantized import pruned
from tools.models import workloads
from tools.models.workloads import export

ROWS = 20
# In another order than the tables.
KEYS = ["clicks", "item", "seen", "user"]
REQUEST = torch.arange(ROWS).repeat(4), torch.ones(4 * ROWS, dtype=torch.int64)
IDS = torch.tensor([7, 0, ROWS - 1])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = EmbeddingBagCollection(
            [
                EmbeddingBagConfig(ROWS, 8, name="users", feature_names=["user"]),
                EmbeddingBagConfig(ROWS, 16, name="goods", feature_names=["item", "seen"]),
            ]
        )
        self.rows = EmbeddingCollection(
            [EmbeddingConfig(ROWS, 8, name="history", feature_names=["clicks"])]
        )

    def forward(self, ids: Tensor, lengths: Tensor):
        clicks, others = KeyedJaggedTensor(KEYS, ids, lengths=lengths).split([1, 3])
        return self.bags(others).values(), self.rows(clicks)["clicks"].values()


def nameless(dtype):
    def make(model):
        mapping = {EmbeddingCollection: quant.EmbeddingCollection}
        quantized = quantize_embeddings(model, dtype, True, list(mapping), mapping)
        return torch.jit.script(symbolic_trace(quantized.eval()))

    return make


def rows_by_table(model):
    return {
        spec[0]: rows
        for each in model.modules()
        if hasattr(each, "embedding_specs")
        for spec, (rows, _) in zip(
            each.embedding_specs, each.split_embedding_weights(False), strict=True
        )
    }


def sharded(model):
    """Sharding leaves the rows to be loaded."""
    quantized = rows_by_table(quantize_inference_model(copy.deepcopy(model)))
    shards = workloads.sharded(model)
    for name, rows in rows_by_table(shards).items():
        rows.copy_(quantized[name][:, : rows.size(1)])
    return export(shards, *REQUEST)


EXPORTS = {
    "int8": lambda model: export(quantize_inference_model(model), *REQUEST),
    "sharded": sharded,
    "nameless int8": nameless(torch.qint8),
    "nameless int4": nameless(torch.quint4x2),
    "nameless float16": nameless(torch.float16),
}


@pytest.mark.parametrize("way", EXPORTS)
def test_updated_rows_are_those_of_a_fresh_export(way):
    floats = Model()
    fast = reloaded(recfuse.optimize(EXPORTS[way](copy.deepcopy(floats)), [REQUEST]))
    predictor = recfuse.Predictor(fast)
    tables = {tuple(sorted(each["features"])): each for each in predictor.tables()}
    assert {key: (each["rows"], each["width"]) for key, each in tables.items()} == {
        ("user",): (ROWS, 8),
        ("item", "seen"): (ROWS, 16),
        ("clicks",): (ROWS, 8),
    }
    assert {each["dtype"] for each in tables.values()} == {
        way.split()[-1].replace("sharded", "int8")
    }
    trained = list(floats.state_dict())
    names = ["user", "seen", "clicks"] if "nameless" in way else [trained[0], "goods", trained[2]]
    if "nameless" not in way:
        assert sorted(each["name"] for each in tables.values()) == sorted(trained)
    weights = dict(zip(names, floats.state_dict().values(), strict=True))
    before = predictor(*REQUEST)
    for weight in weights.values():
        weight[IDS] = torch.randn(len(IDS), weight.size(1))
    weights[names[0]].normal_()
    values = {name: weights[name][IDS] for name in names[1:]} | {names[0]: weights[names[0]]}
    predictor.update(values, rows=dict.fromkeys(names[1:], IDS))
    fresh = EXPORTS[way](floats)
    assert not any(map(torch.equal, before, predictor(*REQUEST)))
    assert_equal(predictor(*REQUEST), fresh(*REQUEST))
    assert_equal(reloaded(fast)(*REQUEST), fresh(*REQUEST))
    assert predictor.counters()["misses"] == {}


@pytest.fixture(scope="module")
def int8():
    return recfuse.Predictor(EXPORTS["int8"](Model()), [REQUEST])


@pytest.mark.parametrize(
    ("name", "values", "rows", "message"),
    [
        ("itme", torch.ones(1, 16), [0], "no such tensor, table or feature"),
        ("item", torch.ones(1, 8), [0], r"shape \[1, 8\], not \[1, 16\]"),
        ("item", torch.ones(1, 16), [ROWS], "row 20 is not among its 20 rows"),
        ("item", torch.ones(1, 16).byte(), [0], "are Byte, not floats"),
        ("item", torch.ones(2, 16) / torch.tensor([[1], [0]]), [3, 4], "row 4 holds NaN"),
    ],
)
def test_bad_rows_change_nothing(int8, name, values, rows, message):
    before = int8(*REQUEST)
    with pytest.raises(RuntimeError, match=message):
        int8.update({"user": torch.ones(ROWS, 8), name: values}, rows={name: torch.tensor(rows)})
    assert_equal(int8(*REQUEST), before)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Embedding(ROWS, 8), nn.EmbeddingBag(ROWS, 8)

    def forward(self, fields: dict[str, Tensor]):
        return self.left(fields["id"]).sum(1) + self.right(fields["id"])


@pytest.mark.parametrize("bits", ["", "_4bit"])
def test_tables_of_torch_ao(bits):
    def exported(model):
        config = getattr(quantization, f"float_qparams_weight_only_qconfig{bits}")
        # torch's own EmbeddingBag takes no 4 bits this way.
        configs = {
            nn.Embedding: config,
            nn.EmbeddingBag: quantization.float_qparams_weight_only_qconfig,
        }
        quantized = quantization.quantize_dynamic(model, configs)
        quantized.left.dtype = config.weight().dtype
        return torch.jit.script(quantized)

    floats, request = Towers().eval().requires_grad_(False), {"id": torch.arange(ROWS).view(-1, 2)}
    fast = recfuse.optimize(exported(floats), [(request,)])
    predictor = recfuse.Predictor(fast)
    with pytest.raises(RuntimeError, match=r"could be left\.weight or right\.weight"):
        predictor.update({"id": floats.left.weight})
    for name, weight in floats.state_dict().items():
        weight[IDS] = torch.randn(len(IDS), 8)
        predictor.update({name: weight[IDS]}, rows={name: IDS})
    assert_equal(predictor(request), exported(floats)(request), exact=False)
    # torch cannot load what it saves of 4 bits.
    saved = fast if bits else reloaded(fast)
    assert_equal(saved(request), exported(floats)(request), exact=False)


class Pruned(nn.Module):
    def __init__(self, by_array):
        super().__init__()
        self.tables = pruned([(8, SparseType.FP32)] * 2, by_array, torch.int32)

    def forward(self, fields: dict[str, Tensor]):
        ids = torch.cat([fields["a.values"], fields["b.values"]])
        return self.tables(ids, torch.arange(len(ids) + 1, dtype=torch.int32))


@pytest.mark.parametrize("by_array", [True, False])
def test_ids_of_a_pruned_table_are_those_before_pruning(by_array):
    ids = torch.arange(10, dtype=torch.int32)
    request = {"a.values": ids, "b.values": ids}
    predictor = recfuse.Predictor(torch.jit.script(Pruned(by_array).eval()), [(request,)])
    before, new = predictor(request), torch.randn(10, 8)
    predictor.update({"b": new}, rows={"b": ids})
    is_kept = before[:, 8:].any(1, keepdim=True)
    assert 0 < is_kept.sum() < 10
    assert_equal(predictor(request), torch.cat([before[:, :8], new * is_kept], 1))


def test_command_lists_the_tables_of_an_original(workload_file):
    path = workload_file("din")
    tables = json.loads(command("tables", path, "--json").stdout)
    assert tables == recfuse.tables(path) and len(tables) == 22
    line = "pooled.embedding_bags.t_item6.weight 1000 16 int8 item6"
    assert line in " ".join(command("tables", path).stdout.split())
