"""The public models, against stock TorchScript and the peers, all called from Python."""

import math
import statistics
from collections.abc import Callable
from functools import cache, partial

import torch

import recfuse
from tools.bench.lineup import Lineup, Makers, print_failures
from tools.bench.peers import aot_inductor, onnx_runtime
from tools.bench.settings import BATCHES, Settings
from tools.bench.timing import fastest, heading, micros, ratio, row
from tools.bench.torchscript import STOCK_WAYS, in_python, stock_in_python
from tools.models.more_models import MORE_CASES
from tools.models.public_models import CASES, Case, build

ONNX_RUNTIME = "ONNX Runtime"
# Each with whether it tunes its own matrix products, which helps some models and hurts others.
AOT_INDUCTOR = {"AOTInductor": False, "AOTInductor, max-autotune": True}
PEERS = (ONNX_RUNTIME, *AOT_INDUCTOR)
OURS = ("recfuse module", "recfuse Predictor")
Times = dict[str, float]


def makers(case: Case, quick: bool) -> Makers:
    model, samples = case.workload.model(), case.workload.samples()
    rewritten = cache(lambda: recfuse.optimize(model, samples))
    found: Makers = stock_in_python(model) | {
        OURS[0]: lambda: in_python(rewritten().forward),
        OURS[1]: lambda: in_python(recfuse.Predictor(rewritten())),
        ONNX_RUNTIME: partial(onnx_runtime, case),
    }
    if not quick:
        found |= {way: partial(aot_inductor, case, tuned) for way, tuned in AOT_INDUCTOR.items()}
    return found


def print_row(name: str, batch: int, times: Times, quick: bool) -> None:
    stock_way, stock = fastest(times, STOCK_WAYS)
    our_way, ours = fastest(times, OURS)
    row(
        name,
        batch,
        stock_way,
        micros(stock),
        micros(times[ONNX_RUNTIME]),
        "not run" if quick else micros(fastest(times, list(AOT_INDUCTOR))[1]),
        our_way.removeprefix("recfuse "),
        micros(ours),
        ratio(stock, ours),
        ratio(fastest(times, PEERS)[1], ours),
    )


def mean_speed_up(races: list[Times], others: tuple[str, ...]) -> str:
    """Over the models that both sides can run."""
    pairs = [(fastest(times, others)[1], fastest(times, OURS)[1]) for times in races]
    ratios = [theirs / ours for theirs, ours in pairs if math.isfinite(theirs + ours)]
    if not ratios:
        return "-"
    return f"{statistics.geometric_mean(ratios):.2f}x ({len(ratios)} of {len(races)} models)"


def public(settings: Settings) -> None:
    against_peers("Public models", CASES, settings.choose(CASES, ["rechub_dssm"]), settings)


def more_public(settings: Settings) -> None:
    against_peers("More public models", MORE_CASES, settings.choose(MORE_CASES, []), settings)


def against_peers(
    title: str, cases: dict[str, Callable[[], Case]], names: list[str], settings: Settings
) -> None:
    if not names:
        return
    ratios = ("speed-up over stock", "over the fastest peer")
    heading(
        f"{title}, called from Python",
        "model",
        "batch",
        "fastest stock way",
        "µs",
        "ONNX Runtime µs",
        "AOTInductor µs",
        "recfuse's way",
        "recfuse µs",
        *ratios,
    )
    lineups = []
    races: dict[int, list[Times]] = {batch: [] for batch in BATCHES}
    for name in names:
        case = build(name, cases)
        # Drawn first, since compiling draws random numbers and a cache hit does not.
        requests = {batch: case.workload.arguments(batch) for batch in BATCHES}
        lineups.append(Lineup(name, case.model, makers(case, settings.quick)))
        for batch, arguments in requests.items():
            with torch.inference_mode():
                races[batch].append(lineups[-1].race(batch, arguments, settings.seconds))
            print_row(name, batch, races[batch][-1], settings.quick)
    heading(f"{title}, geometric means", "batch", *ratios)
    for batch, each in races.items():
        row(batch, mean_speed_up(each, STOCK_WAYS), mean_speed_up(each, PEERS))
    print_failures(lineups)
