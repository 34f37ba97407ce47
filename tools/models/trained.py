"""Public models trained on real ratings, for work where random weights mislead: accuracy and sparsity.

    case = train("rechub_deepfm")                 # under a minute on one core, and seeded
    request, labels = held_out()
    auc(case.model(request), labels)

The data is MovieLens 100K, by GroupLens (Harper and Konstan, 2015). It may not be passed on, so it is
read where the recbole package keeps it. The task is whether a user rates a film 4 or 5. The last fifth
of each user's ratings is held out.
"""

import csv
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import distribution
from typing import Any

import torch
from torch import Tensor, nn

from tools.models.public_models import Case, Request
from tools.models.sequence_models import Served, best, recbole_transformer

WIDTH, HISTORY = 32, 50
USER = ["user_id", "age", "gender", "occupation", "zip_code"]
ITEM = ["item_id", "release_year", "genres"]
# Numbers that a model may take as they are, beside its embeddings.
RAW = ["count", "timestamp"]
Columns = dict[str, Tensor]


def table(suffix: str) -> list[dict[str, str]]:
    path = distribution("recbole").locate_file(f"recbole/dataset_example/ml-100k/ml-100k.{suffix}")
    with open(str(path), encoding="latin-1") as file:
        header, *rows = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
    return [dict(zip((name.split(":")[0] for name in header), row, strict=True)) for row in rows]


@cache
def ratings() -> tuple[Columns, Tensor, Tensor]:
    """Ids from 1, the films that the user rated before, and RAW; the labels; the held-out rows."""
    users = {row["user_id"]: row for row in table("user")}
    items = {row["item_id"]: row | {"genres": row["class"]} for row in table("item")}
    rows = sorted(table("inter"), key=lambda row: (int(row["user_id"]), float(row["timestamp"])))
    rows = [users[row["user_id"]] | items[row["item_id"]] | row for row in rows]
    columns = {}
    for name in USER + ITEM:
        codes = {value: code for code, value in enumerate(sorted({row[name] for row in rows}), 1)}
        columns[name] = torch.tensor([codes[row[name]] for row in rows])
    seen: dict[int, list[int]] = defaultdict(list)
    histories, places = [], []
    for user, item in zip(columns["user_id"].tolist(), columns["item_id"].tolist(), strict=True):
        histories.append((seen[user][-HISTORY:] + [0] * HISTORY)[:HISTORY])
        places.append(len(seen[user]))
        seen[user].append(item)
    columns["history"] = torch.tensor(histories)
    counts = torch.bincount(columns["user_id"])[columns["user_id"]]
    columns["count"] = torch.bincount(columns["item_id"])[columns["item_id"]].float()
    columns["timestamp"] = torch.tensor([float(row["timestamp"]) for row in rows])
    labels = torch.tensor([float(row["rating"]) >= 4 for row in rows]).float()
    return columns, labels, torch.tensor(places) >= 0.8 * counts


def rows_at(where: Tensor, raw: Sequence[str] = ()) -> tuple[Columns, Tensor]:
    columns, labels, _ = ratings()
    return {name: columns[name][where] for name in (*USER, *ITEM, "history", *raw)}, labels[where]


def held_out(raw: Sequence[str] = ()) -> tuple[Columns, Tensor]:
    return rows_at(ratings()[2], raw)


def auc(scores: Tensor, labels: Tensor) -> float:
    from sklearn.metrics import roc_auc_score

    return roc_auc_score(labels, scores.reshape(len(labels), -1)[:, 0])


def fields(names: list[str], raw: Sequence[str] = ()) -> list[Any]:
    from torch_rechub.basic.features import DenseFeature, SparseFeature

    sparse = [SparseFeature(name, int(ratings()[0][name].max()) + 1, WIDTH) for name in names]
    return sparse + [DenseFeature(name) for name in raw]


def history(pooling: str) -> Any:
    from torch_rechub.basic.features import SequenceFeature

    size = int(ratings()[0]["item_id"].max()) + 1
    return SequenceFeature("history", size, WIDTH, pooling, shared_with="item_id", padding_idx=0)


def rechub_deepfm(raw: Sequence[str]) -> nn.Module:
    from torch_rechub.models.ranking import DeepFM

    features = fields(USER + ITEM)
    return DeepFM(features + fields([], raw), features, {"dims": [400, 400, 400], "dropout": 0.2})


def rechub_dcn(raw: Sequence[str]) -> nn.Module:
    from torch_rechub.models.ranking import DCNv2

    layers = {"dims": [256, 128], "dropout": 0.2}
    return DCNv2(fields(USER + ITEM, raw), 2, layers, use_low_rank_mixture=False)


def rechub_mmoe(raw: Sequence[str]) -> nn.Module:
    from torch_rechub.models.multi_task import MMOE

    towers = [{"dims": [32]}] * 2
    return MMOE(fields(USER + ITEM, raw), ["classification"] * 2, 4, {"dims": [256, 64]}, towers)


def rechub_din(raw: Sequence[str]) -> nn.Module:
    from torch_rechub.basic.layers import MLP
    from torch_rechub.models.ranking import DIN

    others, item = fields(USER + ITEM[1:]), fields(ITEM[:1])
    layers = {"dims": [256, 128]}
    model = DIN(others, [history("concat")], item, layers, {"dims": [36]})
    if not raw:
        return model
    # The library's DIN takes no dense feature.
    model.mlp = nn.Identity()
    head = MLP(model.all_dims + len(raw), activation="dice", **layers)

    def call(parts: Any, request: Columns) -> Tensor:
        joined: list[Tensor] = []
        with parts[0].mlp.register_forward_pre_hook(lambda _, inputs: joined.append(inputs[0])):
            parts[0](request)
        return parts[1](
            torch.cat([*joined, *(request[name][:, None] for name in raw)], 1)
        ).sigmoid()

    return Served(nn.ModuleList([model, head]), call)


class Perceptron(nn.Module):
    """ReLU with no batch norm, as in DLRM's top layers."""

    def __init__(self, raw: Sequence[str]) -> None:
        from torch_rechub.basic.layers import EmbeddingLayer
        from torchrec.modules.mlp import MLP

        super().__init__()
        self.features = fields(USER + ITEM, raw)
        self.tables = EmbeddingLayer(self.features)
        self.layers = nn.Sequential(
            MLP(len(USER + ITEM) * WIDTH + len(raw), [512, 512, 256]), nn.Linear(256, 1)
        )

    def forward(self, request: Columns) -> Tensor:
        return self.layers(self.tables(request, self.features, squeeze_dim=True)).sigmoid()


MODELS: dict[str, Callable[[Sequence[str]], nn.Module]] = {
    "rechub_deepfm": rechub_deepfm,
    "rechub_dcn": rechub_dcn,
    "rechub_mmoe": rechub_mmoe,
    "rechub_din": rechub_din,
    "torchrec_mlp": Perceptron,
}


def fit(model: nn.Module, rows: Tensor, loss_of: Callable[[Tensor], Tensor], epochs: int) -> None:
    optimizer = torch.optim.Adam(model.train().parameters(), 1e-3, fused=True)
    with torch.enable_grad():
        for _ in range(epochs):
            for batch in rows[torch.randperm(len(rows))].split(512):
                optimizer.zero_grad()
                loss_of(batch).backward()
                optimizer.step()
    model.eval()


def drawn_from(columns: Columns) -> Callable[[int], Request]:
    def request(batch: int) -> Request:
        rows = torch.randint(len(next(iter(columns.values()))), (batch,))
        return {name: column[rows] for name, column in columns.items()}

    return request


def train(name: str, raw: Sequence[str] = (), epochs: int = 2) -> Case:
    """Its requests are held-out rows."""
    torch.manual_seed(0)
    model = MODELS[name](raw)

    def loss_of(batch: Tensor) -> Tensor:
        request, labels = rows_at(batch, raw)
        scores = model(request).reshape(len(labels), -1)
        return nn.functional.binary_cross_entropy(scores, labels[:, None].expand_as(scores))

    fit(model, (~ratings()[2]).nonzero()[:, 0], loss_of, epochs)
    return Case(model, drawn_from(held_out(raw)[0]))


def next_films(where: Tensor) -> tuple[Columns, Tensor]:
    """A request for SASRec, and the film that each user rated next."""
    columns = ratings()[0]
    items = columns["history"][where]
    return {"items": items, "length": items.count_nonzero(1)}, columns["item_id"][where]


def ndcg(items: Tensor, wanted: Tensor, depth: int = 10) -> float:
    gains = (items[:, :depth] == wanted[:, None]) / torch.arange(2, depth + 2).log2()
    return float(gains.sum(1).mean())


def train_sasrec() -> Case:
    """RecBole's, with its usual sizes. It returns the best 100 films."""
    torch.manual_seed(0)
    columns, _, is_held_out = ratings()
    model = recbole_transformer("SASRec", HISTORY, int(columns["item_id"].max()) + 1, dropout=0.0)

    def loss_of(batch: Tensor) -> Tensor:
        request, films = next_films(batch)
        return nn.functional.cross_entropy(model.full_sort_predict(request), films)

    rows = (~is_held_out & columns["history"].any(1)).nonzero()[:, 0]
    fit(model, rows, loss_of, epochs=1)
    served = Served(model, lambda model, request: best(model.full_sort_predict(request)))
    return Case(served.eval(), drawn_from(next_films(is_held_out)[0]))
