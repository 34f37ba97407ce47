"""From the request to the joined embeddings, in the layers of the public models."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import recfuse
from tools.bench.lineup import Lineup, print_failures
from tools.bench.models import MODELS
from tools.bench.settings import BATCHES, Settings
from tools.bench.timing import (
    fastest,
    from_python,
    heading,
    micros,
    race,
    ratio,
    row,
    served,
    stock,
)
from tools.bench.torchscript import STOCK_WAYS, in_cpp, stock_in_cpp
from tools.models.public_models import Request, build, deepctr
from tools.models.sequence_models import Served

REPEATS = 1000


def of_rechub(model: Any, request: Request) -> Tensor:
    return model.embedding(request, model.deep_features, squeeze_dim=True)


def of_deepctr(model: Any, request: Request) -> Tensor:
    found = model.input_from_feature_columns(
        request, model.dnn_feature_columns, model.embedding_dict
    )
    return deepctr().inputs.combined_dnn_input(*found)


def of_torchfm(model: Any, request: Request) -> Tensor:
    return model.embedding(request)


FRONTS = {"rechub_deepfm": of_rechub, "deepctr_deepfm": of_deepctr, "torchfm_deepfm": of_torchfm}


class Copy(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.clone()


def measure(name: str, seconds: float) -> Lineup:
    case = build(name)
    model = torch.jit.trace(Served(case.model, FRONTS[name]).eval(), (case.request(32),))
    fast = recfuse.optimize(model, case.workload.samples())
    lineup = Lineup(name, model, stock_in_cpp(model) | {"recfuse": partial(in_cpp, fast, "auto")})
    for batch in BATCHES:
        request = case.request(batch)
        copy = served(stock(Copy()), model(request).detach())
        times = race(lineup.contenders(batch, (request,)) | {"copy": copy}, seconds)
        (way, best), ours = fastest(times, STOCK_WAYS), times["recfuse"]
        row(
            name,
            batch,
            way,
            micros(best),
            micros(ours),
            ratio(best, ours),
            ratio(ours, times["copy"]),
        )
    return lineup


def reading(name: str, seconds: float) -> None:
    """The guard and the reads of the dict, in a loop of their own."""
    workload = MODELS[name] if name in MODELS else build(name).workload
    fast, request = recfuse.optimize(workload.model(), workload.samples()), workload.arguments(1)
    graph: Any = fast.graph
    guard = graph.findNode("recfuse::request_matches").inputsAt(0).toIValue()
    fast_path = next(graph.findNode("prim::If").blocks())
    reads = "".join(
        f"    total += len(torch.ops.recfuse.dict_values({node.inputsAt(0).toIValue()!r}, r))\n"
        for node in fast_path.findAllNodes("recfuse::dict_values")
    )
    fast.define(f"""
def read(self, r: Dict[str, Tensor], device: Device, repeats: int) -> int:
  total = 0
  for _ in range(repeats):
    total += int(torch.ops.recfuse.request_matches({guard!r}, self.recfuse_constants, (r, device)))
{reads}  return total
""")
    with torch.jit.optimized_execution(False):
        loop = from_python(partial(fast.read, request[0], torch.device("cpu"), REPEATS))
        each = race({"loop": loop}, seconds)["loop"] / REPEATS
    row(name, len(request[0]), f"{each:.2f}", f"{each * 1000 / len(request[0]):.0f}")


def fields(settings: Settings) -> None:
    columns = ("fastest stock way", "µs", "recfuse µs", "speed-up", "time / copy")
    heading("From the request to joined embeddings", "model", "batch", *columns)
    names = list(FRONTS)[:1] if settings.quick else FRONTS
    print_failures([measure(name, settings.seconds) for name in names])
    heading("The guard and the reads of the request", "model", "tensors", "µs", "ns for each")
    for name in ["rechub_deepfm"] if settings.quick else ["rechub_deepfm", "small_dlrm", "din"]:
        reading(name, settings.seconds)
