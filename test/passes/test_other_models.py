"""TorchRec's own models and table kinds, which no pass was written for."""

import pytest
import torch
from torch import Tensor, nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.fx import Tracer
from torchrec.inference.modules import quantize_inference_model
from torchrec.models.deepfm import SimpleDeepFMNN
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRM_Projection

import recfuse
from support.rewriting import jagged, rewrite
from tools.models.workloads import export, names

KEYS = names(6)


def collection(kind, keys=KEYS):
    features = [keys[:2], keys[2:4], keys[4:]] if kind == "shared" else [[key] for key in keys]
    pooling = PoolingType.MEAN if kind == "mean" else PoolingType.SUM
    tables = [
        EmbeddingBagConfig(
            name=f"t{i}", embedding_dim=8, num_embeddings=10, feature_names=each, pooling=pooling
        )
        for i, each in enumerate(features)
    ]
    return EmbeddingBagCollection(tables, is_weighted=kind == "weighted")


ARCHITECTURES = {
    "dlrm": lambda tables: DLRM(tables, 4, [8], [8, 1]),
    "dcn": lambda tables: DLRM_DCN(tables, 4, [8], [8, 1], 2, 4),
    "projection": lambda tables: DLRM_Projection(tables, 4, [8], [8, 1], [16], [16]),
    "deepfm": lambda tables: SimpleDeepFMNN(4, tables, 8, 4),
}


class Served(nn.Module):
    """The request lists its keys in another order than the tables do."""

    def __init__(self, model, weighted=False):
        super().__init__()
        self.model, self.weighted, self.keys = model, weighted, KEYS[::-1]

    def forward(self, request: dict[str, Tensor]):
        weights = request["weights"] if self.weighted else None
        return self.model(
            request["dense"],
            KeyedJaggedTensor(self.keys, request["values"], weights, request["lengths"]),
        )


def request(batch, dtype=torch.int32, keys=KEYS):
    lengths, values = jagged(len(keys) * batch, dtype=dtype)
    return (
        {
            "dense": torch.randn(batch, 4),
            "lengths": lengths,
            "values": values,
            "weights": torch.rand(len(values)),
        },
    )


def check(module, *more):
    (bad,) = request(3)
    unlike = [request(0), request(2, torch.int64), ({**bad, "values": bad["values"] + 7},)]
    result = rewrite(module, [request(5), request(1)], [*unlike, *more], exact=False)
    assert not result.ops["prim::Loop"] + result.ops["prim::CreateObject"] + result.ops["prim::If"]
    return result


def lookup_nodes(result):
    return sum(count for kind, count in result.ops.items() if "pooled_lookup" in kind)


@pytest.mark.parametrize("kind", ["sum", "mean", "weighted", "shared"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_float_models(architecture, kind):
    model = Served(ARCHITECTURES[architecture](collection(kind)), kind == "weighted")
    result = check(export(model, *request(2)))
    assert (
        lookup_nodes(result),
        result.ops["aten::embedding_bag"],
        result.ops["prim::tolist"],
    ) == (1, 0, 0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.quint4x2], ids=["int8", "int4"])
@pytest.mark.parametrize(
    ("architecture", "kind"),
    [("dlrm", "weighted"), ("dcn", "mean"), ("projection", "shared"), ("deepfm", "sum")],
)
def test_quantized_models(architecture, kind, dtype):
    model = Served(ARCHITECTURES[architecture](collection(kind)), kind == "weighted")
    result = check(export(quantize_inference_model(model, quantization_dtype=dtype), *request(2)))
    assert any(op.startswith("recfuse::quantized_lookup") for op in result.ops)
    assert not [op for op in result.ops if op.startswith("fbgemm::")]


def test_scripted_without_fx():
    assert lookup_nodes(check(Served(ARCHITECTURES["dlrm"](collection("sum"))))) == 1


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = EmbeddingCollection(
            [
                EmbeddingConfig(
                    name=f"t_{key}", embedding_dim=8, num_embeddings=10, feature_names=[key]
                )
                for key in KEYS
            ]
        )

    def forward(self, dense: Tensor, ids: KeyedJaggedTensor):
        rows = self.tables(ids)
        return rows["f1"].values(), rows["f4"].values().sum(0), rows["f4"].lengths()


@pytest.mark.parametrize("quantized", [False, True])
def test_sequence_tables(quantized):
    model = quantize_inference_model(Served(Sequences())) if quantized else Served(Sequences())
    result = rewrite(
        export(model, *request(2)), [request(5), request(1)], [request(0), request(3, torch.int64)]
    )
    assert not result.ops["prim::Loop"] + result.ops["prim::CreateObject"]


def test_traced_model():
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = nn.ModuleList(nn.EmbeddingBag(10, 8, mode="sum") for _ in range(3))

        def forward(self, lengths, values):
            offsets = torch.ops.fbgemm.asynchronous_exclusive_cumsum(lengths.long())
            pooled = torch.cat([table(values, offsets) for table in self.tables], 1)
            return torch.cat([pooled[:, 8:20], pooled[:, :4]], 1).view(lengths.size(0), 4, 4)

    result = rewrite(
        torch.jit.trace(Plain().eval(), jagged(4)),
        [jagged(4, dtype=torch.int32)],
        [jagged(0), jagged(9)],
    )
    assert (lookup_nodes(result), result.ops["aten::cat"]) == (1, 0)


@pytest.mark.parametrize("quantized", [False, True])
def test_jagged_tensor_as_an_argument(quantized):
    def arguments(batch, keys=KEYS[::-1], **cached):
        lengths, values = jagged(len(keys) * batch, dtype=torch.int32)
        return torch.randn(batch, 4), KeyedJaggedTensor(keys, values, lengths=lengths, **cached)

    model = ARCHITECTURES["dlrm"](collection("sum")).eval()
    if quantized:
        model = quantize_inference_model(model)
        model(*arguments(2))
        tracer = Tracer(leaf_modules=["IntNBitTableBatchedEmbeddingBagsCodegen"])
        model = torch.fx.GraphModule(model, tracer.trace(model))
    samples = [arguments(5), arguments(1)]
    synced = arguments(3)
    synced[1].sync()
    unlike = [
        arguments(0),
        arguments(2, KEYS),
        arguments(2, KEYS[1:]),
        arguments(2, stride=2),
        synced,
    ]
    result = rewrite(model, samples, unlike, exact=False)
    assert not result.ops["prim::Loop"] + result.ops["aten::embedding_bag"]
    assert any('_keys[0] is "f5"' in line for line in result.report["guard"])
    assert recfuse.verify(torch.jit.script(model), result.module, samples + unlike)["ok"]


class Reshaped(nn.Module):
    """Does something to its jagged tensor before the lookup."""

    def __init__(self, how):
        super().__init__()
        self.how, self.keys = how, KEYS
        self.front, self.back = collection("sum", KEYS[:2]), collection("mean", KEYS[2:])

    def forward(self, request: dict[str, Tensor]):
        values, lengths = request["values"], request["lengths"]
        if self.how == "offsets":
            offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
            ids = KeyedJaggedTensor(self.keys, values, offsets=offsets)
        else:
            ids = KeyedJaggedTensor(self.keys, values, lengths=lengths)
        if self.how == "permute":
            ids = ids.permute([5, 3, 1, 0, 2, 4])
        parts = ids.split([2, 4]) if self.how in ("split", "concat") else [ids, ids]
        first, second = parts[0], parts[1]
        if self.how == "concat":
            first = second = KeyedJaggedTensor.concat([second, first])
        return torch.cat([self.back(second).values(), self.front(first).values()], 1)


@pytest.mark.parametrize("how", ["offsets", "permute", "split", "concat"])
def test_no_tensor_is_made_for_each_key(how):
    (longer,) = request(3)
    longer["values"] = longer["values"].repeat(2)
    result = check(export(Reshaped(how), *request(2)), (longer,))
    assert lookup_nodes(result) == 1
    assert not result.ops["aten::split"] + result.ops["aten::unbind"]


def test_nodes_run_do_not_grow_with_the_features():
    class Wide(nn.Module):
        def __init__(self, keys):
            super().__init__()
            self.keys, self.tables = keys, collection("sum", keys)

        def forward(self, request: dict[str, Tensor]):
            return self.tables(
                KeyedJaggedTensor(self.keys, request["values"], lengths=request["lengths"])
            ).values()

    def fast_path(keys):
        sample = request(2, keys=keys)
        return recfuse.explain(export(Wide(keys), *sample), [sample])["fast_path"]

    assert fast_path(names(8)) == fast_path(names(200))
