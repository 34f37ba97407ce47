"""Models from public libraries, in their own unmodified code, with random weights.

    case = build("rechub_deepfm")
    case.model(case.request(32))    # a request is one argument: a tensor, or a dict of tensors
    case.workload               # the same as TorchScript, for tools.models.workloads.write

They need tools/bench/requirements.txt, installed with --no-deps beside torch, TorchRec and FBGEMM.
"""

import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.fx import Tracer
from torchrec.models.dlrm import DLRM

from tools.models.workloads import Workload

Request = Tensor | dict[str, Tensor]

VOCAB, WIDTH, HISTORY = 1000, 16, 50
CRITEO_DENSE = [f"I{i}" for i in range(1, 14)]
CRITEO_SPARSE = [f"C{i}" for i in range(1, 27)]
AVAZU_SPARSE = [f"A{i}" for i in range(1, 23)]


@dataclass
class Case:
    model: nn.Module
    request: Callable[[int], Request]
    # How the library's users make TorchScript. None means torch.jit.trace.
    script: Callable[[], torch.jit.ScriptModule] | None = None
    # What the peers export, if they cannot take `model`. Same weights and answers.
    portable: nn.Module | None = None

    def torchscript(self) -> torch.jit.ScriptModule:
        if self.script:
            return self.script()
        return torch.jit.trace(self.model, (self.request(32),), strict=False)

    def exported(self) -> torch.export.ExportedProgram:
        """With a dynamic batch. The example's is not the width of any layer."""
        example = self.request(41)
        batch = torch.utils._pytree.tree_map(lambda _: {0: torch.export.Dim.DYNAMIC}, example)
        return torch.export.export(self.model, (example,), dynamic_shapes=(batch,))

    @property
    def workload(self) -> Workload:
        return Workload(self.torchscript, self.request)


CASES: dict[str, Callable[[], Case]] = {}


def case(function: Callable[[], Case]) -> Callable[[], Case]:
    CASES[function.__name__] = function
    return function


def build(name: str, cases: dict[str, Callable[[], Case]] = CASES) -> Case:
    torch.manual_seed(0)
    made = cases[name]()
    randomize(made.model.eval())
    return made


@torch.no_grad()
def randomize(model: nn.Module) -> None:
    """The libraries start near zero, where any answer would pass for right."""
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.weight.normal_(0, 0.1)
        elif isinstance(module, nn.Linear):
            module.weight.normal_(0, module.in_features**-0.5)
            if module.bias is not None:
                module.bias.normal_(0, 0.1)
        elif isinstance(module, nn.BatchNorm1d):
            assert module.running_mean is not None and module.running_var is not None
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.5, 1.5)
            if module.affine:
                module.weight.uniform_(0.5, 1.5)
                module.bias.normal_(0, 0.2)


def ids(*shape: int) -> Tensor:
    return torch.randint(1, VOCAB, shape)


def history_lengths(batch: int) -> Tensor:
    return torch.randint(1, HISTORY + 1, (batch,))


def history(lengths: Tensor) -> Tensor:
    """Ids padded with zeros to [batch, HISTORY]."""
    return ids(len(lengths), HISTORY) * (torch.arange(HISTORY) < lengths[:, None])


def columns(sparse: list[str], dense: list[str], batch: int) -> dict[str, Tensor]:
    return {name: torch.rand(batch) for name in dense} | {name: ids(batch) for name in sparse}


def criteo_dict(batch: int) -> Request:
    return columns(CRITEO_SPARSE, CRITEO_DENSE, batch)


# torch-rechub: a dict with one tensor for each feature.


def rechub_features(sparse: list[str], dense: Sequence[str] = ()) -> tuple[list[Any], list[Any]]:
    from torch_rechub.basic.features import DenseFeature, SparseFeature

    return [SparseFeature(n, VOCAB, WIDTH) for n in sparse], [DenseFeature(n) for n in dense]


def rechub_history(name: str, table: str, pooling: str) -> Any:
    from torch_rechub.basic.features import SequenceFeature

    return SequenceFeature(name, VOCAB, WIDTH, pooling, shared_with=table, padding_idx=0)


@case
def rechub_deepfm() -> Case:
    from torch_rechub.models.ranking import DeepFM

    sparse, dense = rechub_features(CRITEO_SPARSE, CRITEO_DENSE)
    return Case(DeepFM(dense + sparse, sparse, {"dims": [256, 128], "dropout": 0.2}), criteo_dict)


@case
def rechub_din() -> Case:
    from torch_rechub.models.ranking import DIN

    (user, item, cate), _ = rechub_features(["user", "item", "cate"])
    seen = [rechub_history(f"hist_{name}", name, "concat") for name in ("item", "cate")]

    def request(batch: int) -> Request:
        lengths = history_lengths(batch)
        past = {feature.name: history(lengths) for feature in seen}
        return columns(["user", "item", "cate"], [], batch) | past

    return Case(DIN([user], seen, [item, cate], {"dims": [256, 128]}, {"dims": [36]}), request)


@case
def rechub_mmoe() -> Case:
    from torch_rechub.models.multi_task import MMOE

    sparse, _ = rechub_features(AVAZU_SPARSE)
    model = MMOE(sparse, ["classification"] * 2, 4, {"dims": [128, 64]}, [{"dims": [32]}] * 2)
    return Case(model, lambda batch: columns(AVAZU_SPARSE, [], batch))


@case
def rechub_dssm() -> Case:
    from torch_rechub.models.matching import DSSM

    users, items = ["user", "gender", "age", "occupation", "zip"], ["item", "cate"]
    user = rechub_features(users)[0] + [rechub_history("hist_item", "item", "mean")]
    tower = {"dims": [256, 128, 64], "activation": "prelu"}

    def request(batch: int) -> Request:
        return columns(users + items, [], batch) | {"hist_item": history(history_lengths(batch))}

    return Case(DSSM(user, rechub_features(items)[0], tower, tower), request)


# DeepCTR-Torch: one float matrix, with the ids among its columns.


def deepctr() -> types.ModuleType:
    """Imports DeepCTR-Torch without the version check that it sends to PyPI."""
    utils = types.ModuleType("deepctr_torch.utils")
    vars(utils)["check_version"] = lambda version: None
    sys.modules.setdefault(utils.__name__, utils)
    import deepctr_torch.inputs

    return deepctr_torch


def deepctr_criteo(model: str, **options: Any) -> Case:
    library = deepctr()
    features = [library.inputs.SparseFeat(name, VOCAB, WIDTH) for name in CRITEO_SPARSE]
    features += [library.inputs.DenseFeat(name, 1) for name in CRITEO_DENSE]
    return Case(
        getattr(library.models, model)(features, features, **options),
        lambda batch: torch.cat([ids(batch, 26).float(), torch.rand(batch, 13)], dim=1),
    )


@case
def deepctr_deepfm() -> Case:
    return deepctr_criteo("DeepFM")


@case
def deepctr_din() -> Case:
    library = deepctr()
    Sparse, VarLen = library.inputs.SparseFeat, library.inputs.VarLenSparseFeat
    features = [Sparse(name, VOCAB, WIDTH) for name in ("user", "gender", "item", "cate")]
    features += [library.inputs.DenseFeat("score", 1)]
    features += [
        VarLen(Sparse(f"hist_{n}", VOCAB, WIDTH, embedding_name=n), HISTORY, length_name="length")
        for n in ("item", "cate")
    ]

    def request(batch: int) -> Request:
        lengths = history_lengths(batch)
        parts = [ids(batch, 4), torch.rand(batch, 1), history(lengths), lengths[:, None]]
        return torch.cat([part.float() for part in [*parts, history(lengths)]], dim=1)

    return Case(library.models.DIN(features, ["item", "cate"]), request)


# torchfm: one integer matrix into one shared table.


@case
def torchfm_deepfm() -> Case:
    from torchfm.model.dfm import DeepFactorizationMachineModel

    model = DeepFactorizationMachineModel([VOCAB] * 39, WIDTH, (400, 400, 400), 0.2)
    return Case(model, lambda batch: ids(batch, 39))


# TorchRec: a KeyedJaggedTensor, with Criteo's one id for each feature.


class ServedDlrm(nn.Module):
    def __init__(self, dlrm: DLRM) -> None:
        super().__init__()
        self.dlrm = dlrm

    def forward(self, request: dict[str, Tensor]) -> Tensor:
        sparse = KeyedJaggedTensor(CRITEO_SPARSE, request["values"], lengths=request["lengths"])
        return self.dlrm(request["dense"], sparse).sigmoid()

    def script(self) -> torch.jit.ScriptModule:
        return torch.jit.script(torch.fx.GraphModule(self, Tracer().trace(self))).eval()


@case
def torchrec_dlrm() -> Case:
    tables = [
        EmbeddingBagConfig(name=n, embedding_dim=WIDTH, num_embeddings=VOCAB, feature_names=[n])
        for n in CRITEO_SPARSE
    ]
    # The layers of facebookresearch/dlrm's Criteo Kaggle run.
    dlrm = DLRM(EmbeddingBagCollection(tables), 13, [512, 256, 64, WIDTH], [512, 256, 1])

    class OneHot(ServedDlrm):
        """Plain lookups in place of the KeyedJaggedTensor. Right only when every length is 1."""

        def forward(self, request: dict[str, Tensor]) -> Tensor:
            bags = self.dlrm.sparse_arch.embedding_bag_collection.embedding_bags.values()
            rows = request["values"].view(len(bags), -1)
            sparse = [nn.functional.embedding(rows[i], bag.weight) for i, bag in enumerate(bags)]
            dense = self.dlrm.dense_arch(request["dense"])
            return self.dlrm.over_arch(
                self.dlrm.inter_arch(dense, torch.stack(sparse, 1))
            ).sigmoid()

    def request(batch: int) -> Request:
        lengths = torch.ones(26 * batch, dtype=torch.int64)
        return {"dense": torch.rand(batch, 13), "values": ids(26 * batch), "lengths": lengths}

    model = ServedDlrm(dlrm)
    return Case(model, request, model.script, OneHot(dlrm).eval())
