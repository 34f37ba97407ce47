"""Rankers in the shape that production TorchRec pipelines, such as TorchEasyRec's, export.

    python -m tools.models.rankers OUT_DIR [NAME ...]

Each is `forward(data, device)`, with two tensors for each feature in `data`. Pooled tables are
int8 unless the name says otherwise, and the tables of sequences are float32. A user's history
has 1 to 50 clicks. Files are as in workloads.py.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
    quant,
)
from torchrec.inference.modules import quantize_inference_model

from tools.models.workloads import ROWS, Workload, bags, joined_ids, main, names, workload

Data = dict[str, Tensor]
CPU = torch.device("cpu")
WIDTH = 16
USER, ITEM, CLICKS = names(9, "user"), names(7, "item"), names(3, "clicks")
DENSE, SPARSE = names(13, "dense"), names(26, "sparse")


@torch.fx.wrap
def scalar(value: Tensor) -> int:
    return int(value.item())


@torch.fx.wrap
def within(lengths: Tensor, steps: int) -> Tensor:
    return torch.arange(steps, device=lengths.device).unsqueeze(0) < lengths.unsqueeze(1)


def gather(data: Data, keys: list[str], device: torch.device) -> KeyedJaggedTensor:
    return joined_ids(data, keys).to(device, non_blocking=True)


def numbers(data: Data, device: torch.device) -> Tensor:
    return torch.cat([data[f"{key}.values"] for key in DENSE], dim=-1).to(device, non_blocking=True)


def sequences(keys: list[str]) -> EmbeddingCollection:
    return EmbeddingCollection(
        [
            EmbeddingConfig(
                name=f"s_{key}", embedding_dim=WIDTH, num_embeddings=ROWS, feature_names=[key]
            )
            for key in keys
        ]
    )


def mlp(*widths: int) -> nn.Sequential:
    pairs = pairwise(widths)
    return nn.Sequential(*(layer for a, b in pairs for layer in (nn.Linear(a, b), nn.ReLU())))


def scores(logits: Tensor, task: str = "") -> Data:
    logits = logits.squeeze(1)
    return {f"logits{task}": logits, f"probs{task}": logits.sigmoid()}


def summed(found: dict[str, JaggedTensor], keys: list[str]) -> Tensor:
    parts = [
        torch.segment_reduce(found[k].values(), "sum", lengths=found[k].lengths()) for k in keys
    ]
    return torch.cat(parts, dim=1)


def padded(found: dict[str, JaggedTensor]) -> tuple[list[Tensor], Tensor]:
    """Each feature of the history as [batch, longest, WIDTH], and the lengths."""
    lengths = found[CLICKS[0]].lengths()
    steps = scalar(lengths.max())
    return [found[key].to_padded_dense(steps) for key in CLICKS], lengths


class Attention(nn.Module):
    """DIN's: a small network scores each click against the item, and a mask hides the padding."""

    def __init__(self) -> None:
        super().__init__()
        self.score = nn.Sequential(mlp(12 * WIDTH, 256, 64), nn.Linear(64, 1))

    def forward(self, item: Tensor, clicks: Tensor, lengths: Tensor) -> Tensor:
        steps = clicks.size(1)
        item = item.unsqueeze(1).expand(-1, steps, -1)
        score = self.score(torch.cat([item, clicks, item - clicks, item * clicks], dim=-1))
        score = score.transpose(1, 2)
        hidden = torch.ones_like(score) * -(2**31 - 1)
        score = torch.where(within(lengths, steps).unsqueeze(1), score, hidden)
        return torch.matmul(score.softmax(dim=-1), clicks).squeeze(1)


class Din(nn.Module):
    """Every row has its own user. With `tile_ids`, one user's ids are repeated for each item."""

    def __init__(self, tile_ids: bool = False) -> None:
        super().__init__()
        self.tile_ids = tile_ids
        self.pooled = bags(USER + ITEM, [WIDTH])
        self.unpooled = sequences(ITEM[:3] + CLICKS)
        self.deep = mlp(16 * WIDTH, 512, 256, 128)
        self.attention = Attention()
        self.head = nn.Sequential(mlp(128 + 3 * WIDTH, 64), nn.Linear(64, 1))

    def finish(self, pooled: Tensor, item: Tensor, clicks: list[Tensor], lengths: Tensor) -> Data:
        interest = self.attention(item, torch.cat(clicks, dim=-1), lengths)
        return scores(self.head(torch.cat([self.deep(pooled), interest], dim=-1)))

    def forward(self, data: Data, device: torch.device) -> Data:
        if self.tile_ids:
            rows = scalar(data["batch_size"])
            data = {
                name: data[name] if key in ITEM else data[name].tile(rows)
                for key in USER + ITEM + CLICKS
                for name in (f"{key}.values", f"{key}.lengths")
            }
        ids = gather(data, USER + ITEM + CLICKS, device)
        found = self.unpooled(ids)
        return self.finish(self.pooled(ids).values(), summed(found, ITEM[:3]), *padded(found))


class OneUserDin(Din):
    """One user against many items. The user is looked up once, and the embeddings are repeated."""

    def __init__(self) -> None:
        super().__init__()
        self.pooled, self.unpooled = bags(ITEM, [WIDTH]), sequences(ITEM[:3])
        self.user_pooled, self.user_unpooled = bags(USER, [WIDTH]), sequences(CLICKS)

    def forward(self, data: Data, device: torch.device) -> Data:
        rows = scalar(data["batch_size"])
        user, item = gather(data, USER + CLICKS, device), gather(data, ITEM, device)
        pooled = [self.user_pooled(user).values().tile(rows, 1), self.pooled(item).values()]
        clicks, lengths = padded(self.user_unpooled(user))
        return self.finish(
            torch.cat(pooled, dim=1),
            summed(self.unpooled(item), ITEM[:3]),
            [part.tile(rows, 1, 1) for part in clicks],
            lengths.tile(rows),
        )


class UserTower(nn.Module):
    """The user's half of a two-tower model. The history is padded, summed and divided."""

    def __init__(self) -> None:
        super().__init__()
        self.pooled, self.unpooled = bags(USER, [WIDTH]), sequences(CLICKS)
        self.tower = nn.Sequential(mlp(12 * WIDTH, 512, 256, 128), nn.Linear(128, 64))

    def forward(self, data: Data, device: torch.device) -> Data:
        ids = gather(data, USER + CLICKS, device)
        clicks, lengths = padded(self.unpooled(ids))
        mean = torch.cat(clicks, dim=-1).sum(dim=1) / lengths.clamp_min(1).unsqueeze(1)
        return {"user": self.tower(torch.cat([self.pooled(ids).values(), mean], dim=-1))}


class Mmoe(nn.Module):
    """Three experts and two gates read one input."""

    def __init__(self) -> None:
        super().__init__()
        self.pooled = bags(USER + ITEM, [WIDTH])
        self.experts = nn.ModuleList(mlp(16 * WIDTH, 512, 256, 128) for _ in range(3))
        self.gates = nn.ModuleList(nn.Linear(16 * WIDTH, 3) for _ in range(2))
        self.towers = nn.ModuleList(
            nn.Sequential(mlp(128, 256, 128, 64), nn.Linear(64, 1)) for _ in range(2)
        )

    def forward(self, data: Data, device: torch.device) -> Data:
        x = self.pooled(gather(data, ITEM + USER, device)).values()
        experts = torch.stack([expert(x) for expert in self.experts], dim=1)
        result: Data = {}
        for task, gate, tower in zip(("_click", "_buy"), self.gates, self.towers, strict=True):
            mixed = torch.matmul(gate(x).softmax(dim=1).unsqueeze(1), experts).squeeze(1)
            result |= scores(tower(mixed), task)
        return result


class SmallDlrm(nn.Module):
    """Narrow layers, so that lookups and the dot interaction take most of the time."""

    left: Tensor
    right: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.pooled = bags(SPARSE, [WIDTH])
        self.bottom = mlp(13, 64, WIDTH)
        self.top = nn.Sequential(mlp(351 + 27 * WIDTH, 64, 32), nn.Linear(32, 1))
        for name, index in zip(("left", "right"), torch.triu_indices(27, 27, 1), strict=True):
            self.register_buffer(name, index)

    def forward(self, data: Data, device: torch.device) -> Data:
        sparse = self.pooled(gather(data, SPARSE, device)).values()
        dense = self.bottom(numbers(data, device))
        fields = torch.cat([dense.unsqueeze(1), sparse.reshape(-1, 26, WIDTH)], dim=1)
        dots = torch.bmm(fields, fields.transpose(1, 2))[:, self.left, self.right]
        return scores(self.top(torch.cat([torch.cat([dots, dense], dim=-1), sparse], dim=-1)))


def request(batch: int, one_user: bool = False) -> Data:
    data = {f"{key}.values": torch.randn(batch, 1) for key in DENSE}
    users = 1 if one_user else batch
    clicks = torch.randint(1, 51, (users,)) if users != 1 else torch.tensor([30])
    for key in USER + ITEM + CLICKS + SPARSE:
        count = users if key in USER else batch
        lengths = clicks.clone() if key in CLICKS else torch.ones(count, dtype=torch.int64)
        data[f"{key}.lengths"] = lengths
        data[f"{key}.values"] = torch.randint(0, ROWS, (int(lengths.sum()),))
    return data | {"batch_size": torch.tensor(batch)}


def int8(model: nn.Module) -> nn.Module:
    """Quantizes the pooled tables alone."""
    source = f"{EmbeddingBagCollection.__module__}.EmbeddingBagCollection"
    mapping = {source: quant.EmbeddingBagCollection}
    return quantize_inference_model(
        model, quantization_mapping=mapping, quantization_dtype=torch.int8
    )


def ranker(
    build: Callable[[], nn.Module],
    keys: list[str],
    prepare: Callable[[nn.Module], nn.Module] = int8,
    one_user: bool = False,
) -> Workload:
    def features(batch: int) -> Data:
        data = request(batch, one_user)
        wanted = keys + ["batch_size"] * one_user
        return {name: value for name, value in data.items() if name.split(".")[0] in wanted}

    def prepared() -> nn.Module:
        model = build()
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                nn.init.normal_(module.weight, std=0.5)
        return prepare(model)

    return workload(prepared, features, CPU)


RANKERS = {
    "small_dlrm": ranker(SmallDlrm, DENSE + SPARSE),
    "small_dlrm_fp32": ranker(SmallDlrm, DENSE + SPARSE, prepare=lambda model: model),
    "mmoe": ranker(Mmoe, USER + ITEM),
    "user_tower": ranker(UserTower, USER + CLICKS),
    "din": ranker(Din, USER + ITEM + CLICKS),
    "din_tiled_ids": ranker(lambda: Din(tile_ids=True), USER + ITEM + CLICKS, one_user=True),
    "din_one_user": ranker(OneUserDin, USER + ITEM + CLICKS, one_user=True),
}

if __name__ == "__main__":
    main(RANKERS, __doc__)
