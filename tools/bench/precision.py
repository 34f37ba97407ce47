"""Speed and accuracy in int8 and bfloat16, called from Python, with the default tolerance."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

import recfuse
from tools.bench.dense import peak_loop
from tools.bench.lineup import Lineup, Makers, print_failures
from tools.bench.peers import onnx_runtime, open_vino
from tools.bench.public import Times
from tools.bench.settings import BATCHES, Settings
from tools.bench.timing import fastest, from_python, heading, micros, race, ratio, row
from tools.bench.torchscript import in_python
from tools.models import trained
from tools.models.mlperf import dlrm_v2
from tools.models.public_models import Case

OURS = {f"recfuse {each}": each for each in ("float32", "int8", "bfloat16")}
FLOAT32, INT8, BFLOAT16 = OURS
PEERS = ("ONNX Runtime int8", "OpenVINO")
OTHERS = {"dlrm_v2": dlrm_v2, "trained_sasrec": trained.train_sasrec}
LAYERS = ((256, 128), (400, 400), (1024, 512))


def assert_is_near(answer: Any, expected: Any) -> None:
    """Only to be sure that a way does the work. The table of accuracy says how near it is."""
    scores, wanted = (each[0] if isinstance(each, tuple) else each for each in (answer, expected))
    assert (scores - wanted).abs().mean() < 0.05 * wanted.abs().mean()


def lineup_of(name: str, case: Case) -> Lineup:
    model, samples = case.torchscript(), [(case.request(batch),) for batch in (512, 1, 32)]

    def ours(precision: str) -> Any:
        return in_python(recfuse.Predictor(model, samples, precision=precision))

    makers: Makers = {way: partial(ours, precision) for way, precision in OURS.items()}
    makers |= {
        PEERS[0]: partial(onnx_runtime, case, in_int8=True),
        PEERS[1]: partial(open_vino, case),
    }
    return Lineup(name, case.model, makers, assert_is_near)


@torch.inference_mode()
def print_speeds(lineup: Lineup, case: Case, batches: Sequence[int], seconds: float) -> list[Times]:
    races = [lineup.race(batch, (case.request(batch),), seconds) for batch in batches]
    for batch, times in zip(batches, races, strict=True):
        gains = [ratio(times[FLOAT32], times[way]) for way in (INT8, BFLOAT16)]
        over_peers = ratio(fastest(times, PEERS)[1], times[INT8])
        row(
            lineup.name,
            batch,
            *(micros(times[way]) for way in (FLOAT32, INT8, *PEERS)),
            *gains,
            over_peers,
        )
    return races


@torch.inference_mode()
def accuracy_of(
    lineup: Lineup, request: trained.Columns, score: Callable[[Any], float]
) -> list[str]:
    """The original's score, and what each way loses of it. Requests have 512 rows."""
    rows = range(0, len(next(iter(request.values()))), 512)
    parts = [
        {name: column[first : first + 512] for name, column in request.items()} for first in rows
    ]

    def score_by(answer: Callable[[Any], Any]) -> float:
        answers = map(answer, parts)
        return score(torch.cat([each[1] if isinstance(each, tuple) else each for each in answers]))

    def loss_by(way: str) -> str:
        if way not in lineup.ways:
            return "fails"
        return f"{original - score_by(lambda part: lineup.ways[way]((part,)).answer()):.5f}"

    original = score_by(lineup.original)
    return [f"{original:.5f}", *map(loss_by, (INT8, BFLOAT16, *PEERS))]


def precision(settings: Settings) -> None:
    names = settings.choose([*trained.MODELS, *OTHERS], ["rechub_dcn"])
    if not names:
        return
    kernels = (
        f"{each}: {torch.ops.recfuse.product_kernel(each) or 'none'}"
        for each in ("int8", "bfloat16")
    )
    times = (f"{way} µs" for way in ("float32", "int8", *PEERS))
    gains = ("int8 over float32", "bfloat16 over float32", "int8 over the faster peer")
    heading(f"Precision (kernels for {', '.join(kernels)})", "model", "batch", *times, *gains)
    lineups, accuracies, largest = [], [], []
    for name in names:
        if name in OTHERS:
            case = OTHERS[name]()
            lineups.append(lineup_of(name, case))
            print_speeds(lineups[-1], case, (1, 32, 256), settings.seconds)
            if name == "trained_sasrec":
                request, films = trained.next_films(trained.ratings()[2])
                accuracies.append(
                    [
                        name,
                        "NDCG@10",
                        *accuracy_of(lineups[-1], request, partial(trained.ndcg, wanted=films)),
                    ]
                )
            continue
        for raw in [[]] if settings.quick else [[], *([each] for each in trained.RAW)]:
            case = trained.train(name, raw, epochs=1 if settings.quick else 2)
            lineups.append(lineup_of(" with ".join([name, *raw]), case))
            request, labels = trained.held_out(raw)
            accuracies.append(
                [
                    lineups[-1].name,
                    "AUC",
                    *accuracy_of(lineups[-1], request, partial(trained.auc, labels=labels)),
                ]
            )
            if not raw:
                largest.append(print_speeds(lineups[-1], case, BATCHES, settings.seconds)[-1])
    if largest:
        means = (
            statistics.geometric_mean(fastest(each, others)[1] / each[ours] for each in largest)
            for others, ours in (([FLOAT32], INT8), ([FLOAT32], BFLOAT16), (PEERS, INT8))
        )
        row(
            "trained rankers, geometric mean",
            BATCHES[-1],
            *[""] * 4,
            *(f"{mean:.2f}x" for mean in means),
        )
    losses = (f"lost by {way}" for way in ("int8", "bfloat16", *PEERS))
    heading("Accuracy on held-out ratings", "model", "measure", "original", *losses)
    for cells in accuracies:
        row(*cells)
    print_failures(lineups)


def torchs_int8(layer: nn.Linear, engine: str) -> Callable[[torch.Tensor], object]:
    torch.backends.quantized.engine = engine
    weights = torch.quantize_per_tensor(layer.weight.detach(), 0.001, 0, torch.qint8)
    packed = torch.ops.quantized.linear_prepack(weights, layer.bias.detach())
    torch.backends.quantized.engine = "x86"
    return lambda x: torch.ops.quantized.linear_relu_dynamic.default(x, packed, True)


@torch.no_grad()
def int8_layers(settings: Settings) -> None:
    """One layer with its ReLU, and with the rounding of its input."""
    if not torch.ops.recfuse.product_kernel("int8"):
        return
    ways = ("float32", "int8", "fbgemm", "onednn")
    heading(
        "One layer in int8",
        "layer",
        "batch",
        *(f"{way} µs" for way in ways),
        "peak GOP/s",
        "our share",
    )
    peak = peak_loop(in_int8=True)
    for depth, width in LAYERS[: 1 if settings.quick else None]:
        layer = nn.Linear(depth, width)
        model = torch.jit.script(nn.Sequential(layer, nn.ReLU()).eval())
        calls: dict[str, Callable[[torch.Tensor], object]] = {
            way: recfuse.Predictor(model, [(torch.randn(128, depth),)], precision=way)
            for way in ways[:2]
        }
        calls |= {way: torchs_int8(layer, way) for way in ways[2:]}
        for batch in BATCHES:
            x = torch.randn(batch, depth)
            contenders = {way: from_python(partial(call, x)) for way, call in calls.items()}
            times = race(contenders | {"peak": from_python(peak)}, settings.seconds)
            best = peak() / times["peak"]
            share = 2 * batch * depth * width / times["int8"] / best
            row(
                f"{depth} x {width}",
                batch,
                *(micros(times[way]) for way in ways),
                f"{best / 1000:.0f}",
                f"{share:.0%}",
            )
