"""Reference models, exported the way TorchRec users export theirs.

    python -m tools.models.workloads OUT_DIR [NAME ...]

writes NAME.pt (TorchScript, not frozen) and NAME.requests.pt (a list of argument
tuples for forward, saved with torch.save). Needs torch, torchrec and fbgemm_gpu.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.fx import Tracer
from torchrec.inference.modules import quantize_inference_model, shard_quant_model
from torchrec.models.dlrm import DLRM
from torchrec.modules.regroup import KTRegroupAsDict

ROWS = 1000
Request = dict[str, Tensor]
Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class Workload:
    model: Callable[[], torch.jit.ScriptModule]
    request: Callable[[int], Request | Tensor]
    # What forward takes after the request.
    other_arguments: Arguments = ()

    def arguments(self, batch: int) -> Arguments:
        return self.request(batch), *self.other_arguments

    def samples(self) -> list[Arguments]:
        """Requests to guide a rewrite. Their batches differ, so that it assumes none."""
        return [self.arguments(batch) for batch in (32, 1, 7)]


def names(count: int, prefix: str = "f") -> list[str]:
    return [f"{prefix}{i}" for i in range(count)]


def bags(keys: list[str], dims: list[int]) -> EmbeddingBagCollection:
    """One table per key; the widths cycle through dims."""
    return EmbeddingBagCollection(
        [
            EmbeddingBagConfig(
                name=f"t_{key}",
                embedding_dim=dims[i % len(dims)],
                num_embeddings=ROWS,
                feature_names=[key],
            )
            for i, key in enumerate(keys)
        ]
    )


def jagged(count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Lengths of 0 to 3 ids for each of count bags, and the ids."""
    lengths = torch.randint(0, 4, (count,), dtype=dtype)
    return lengths, torch.randint(0, ROWS, (int(lengths.sum()),), dtype=dtype)


def packed_request(features: int, batch: int) -> Request:
    lengths, values = jagged(features * batch, torch.int32)
    return {"dense": torch.randn(batch, 13), "lengths": lengths, "values": values}


def joined_ids(request: Request, keys: list[str]) -> KeyedJaggedTensor:
    """From a request that has two tensors for each feature."""
    values = [request[f"{key}.values"] for key in keys]
    lengths = [request[f"{key}.lengths"] for key in keys]
    return KeyedJaggedTensor(
        keys=keys,
        values=torch.cat(values, dim=-1),
        lengths=torch.cat(lengths, dim=-1),
        stride=lengths[0].size(0),
        length_per_key=[part.numel() for part in values],
    )


def export(model: nn.Module, *warm_up: object) -> torch.jit.ScriptModule:
    """TorchRec's inference recipe: one warm-up call, an FX trace, then script."""
    model.eval()(*warm_up)
    graph = Tracer(leaf_modules=["IntNBitTableBatchedEmbeddingBagsCodegen"]).trace(model)
    return torch.jit.script(torch.fx.GraphModule(model, graph)).eval()


class OffsetsTail(nn.Module):
    """Every feature casts its lengths, scans them and pools on its own."""

    def __init__(self, keys: list[str]) -> None:
        super().__init__()
        self.keys = keys
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(ROWS, 16, mode="sum", include_last_offset=True) for _ in keys
        )
        self.head = nn.Linear(16 * len(keys), 1)

    def forward(self, request: Request) -> Tensor:
        pooled = []
        for key, table in zip(self.keys, self.tables, strict=True):
            lengths = request[f"{key}.lengths"].to(torch.int64)
            offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
            pooled.append(table(request[f"{key}.values"], offsets))
        return self.head(torch.cat(pooled, dim=1)).sigmoid()


def tail_request(batch: int) -> Request:
    request = {}
    for key in names(43):
        lengths, request[f"{key}.values"] = jagged(batch, torch.int64)
        request[f"{key}.lengths"] = lengths.int()
    return request


class Dlrm(nn.Module):
    """TorchRec's DLRM with the 13 dense and 26 sparse features of Criteo."""

    def __init__(self) -> None:
        super().__init__()
        self.keys = names(26)
        self.dlrm = DLRM(bags(self.keys, [64]), 13, [512, 256, 64], [512, 512, 256, 1])

    def forward(self, request: Request) -> Tensor:
        ids = KeyedJaggedTensor(self.keys, request["values"], lengths=request["lengths"])
        return self.dlrm(request["dense"], ids).sigmoid()


class Towers(nn.Module):
    """80 features from two collections, regrouped into a user and an item tower."""

    def __init__(self, cached: bool) -> None:
        super().__init__()
        self.keys = names(80)
        self.narrow = bags(self.keys[:40], [16])
        self.wide = bags(self.keys[40:], [32])
        self.groups = [self.keys[0::2], self.keys[1::2]]
        self.regroup = KTRegroupAsDict(self.groups, ["user", "item"]) if cached else None
        self.user = nn.Linear(960, 32)
        self.item = nn.Linear(960, 32)

    def forward(self, request: Request) -> Tensor:
        ids = KeyedJaggedTensor(self.keys, request["values"], lengths=request["lengths"])
        pooled = [self.narrow(ids), self.wide(ids)]
        if self.regroup is None:
            towers = KeyedTensor.regroup_as_dict(pooled, self.groups, ["user", "item"])
        else:
            towers = self.regroup(pooled)
        return (self.user(towers["user"]) * self.item(towers["item"])).sum(dim=1)


class Ranker(nn.Module):
    """One user against a batch of items.

    Each feature arrives in tensors of its own and not in table order. User features are
    pooled once and tiled. The two groups share features, and one of them is dense.
    """

    USER, ITEM = names(80, "u"), names(120, "i")

    def __init__(self) -> None:
        super().__init__()
        self.user = bags(self.USER, [8, 16])
        self.item = bags(self.ITEM, [16, 4, 8])
        self.groups = [self.USER + self.ITEM + ["dense"], self.ITEM[::3] + self.USER[::2]]
        self.deep = nn.Sequential(nn.Linear(2093, 64), nn.ReLU(), nn.Linear(64, 1))
        self.wide = nn.Linear(960, 1)

    def forward(self, request: Request) -> dict[str, Tensor]:
        dense = request["dense"]
        user = self.user(joined_ids(request, sorted(self.USER)))
        pooled = [
            self.item(joined_ids(request, sorted(self.ITEM))),
            KeyedTensor(user.keys(), user.length_per_key(), user.values().tile(dense.size(0), 1)),
            KeyedTensor(["dense"], [13], dense),
        ]
        groups = KeyedTensor.regroup_as_dict(pooled, self.groups, ["deep", "wide"])
        logits = (self.deep(groups["deep"]) + self.wide(groups["wide"])).squeeze(1)
        return {"logits": logits, "probs": logits.sigmoid()}


def ranker_request(batch: int) -> Request:
    request = {"dense": torch.randn(batch, 13)}
    for keys, count in ((Ranker.USER, 1), (Ranker.ITEM, batch)):
        for key in keys:
            request[f"{key}.lengths"], request[f"{key}.values"] = jagged(count, torch.int64)
    return request


def sharded(model: nn.Module) -> nn.Module:
    set_propogate_device(True)
    quantized = quantize_inference_model(model)
    return shard_quant_model(quantized, compute_device="cpu", sharding_device="cpu")[0]


def workload(
    model: Callable[[], nn.Module], request: Callable[[int], Request], *other_arguments: object
) -> Workload:
    return Workload(lambda: export(model(), request(4), *other_arguments), request, other_arguments)


def dlrm_request(batch: int) -> Request:
    return packed_request(26, batch)


def towers_request(batch: int) -> Request:
    return packed_request(80, batch)


WORKLOADS = {
    "offsets_tail": workload(lambda: OffsetsTail(names(43)), tail_request),
    "towers": workload(lambda: Towers(cached=False), towers_request),
    "towers_cached": workload(lambda: Towers(cached=True), towers_request),
    "towers_int8": workload(lambda: quantize_inference_model(Towers(cached=True)), towers_request),
    "dlrm": workload(Dlrm, dlrm_request),
    "dlrm_int8": workload(lambda: quantize_inference_model(Dlrm()), dlrm_request),
    "dlrm_sharded": workload(lambda: sharded(Dlrm()), dlrm_request),
    "ranker_int8": workload(lambda: quantize_inference_model(Ranker()), ranker_request),
}


def write(name: str, chosen: Workload, folder: Path) -> None:
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    chosen.model().save(str(folder / f"{name}.pt"))
    torch.save(chosen.samples(), folder / f"{name}.requests.pt")


def main(workloads: Mapping[str, Workload], usage: str) -> None:
    if len(sys.argv) < 2:
        sys.exit(usage)
    for name in sys.argv[2:] or workloads:
        write(name, workloads[name], Path(sys.argv[1]))
        print(name)


if __name__ == "__main__":
    main(WORKLOADS, __doc__)
