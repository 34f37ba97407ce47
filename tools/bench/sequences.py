"""Sequential and retrieval models, and newer rankers, against the peers, all called from Python."""

import statistics
from functools import partial

import torch

import recfuse
from tools.bench.lineup import Lineup, Makers, print_failures
from tools.bench.peers import aot_inductor, onnx_runtime
from tools.bench.public import OURS, Times, mean_speed_up
from tools.bench.settings import Settings
from tools.bench.timing import fastest, heading, micros, ratio, row
from tools.bench.torchscript import frozen, in_python
from tools.models import public_models, sequence_models
from tools.models.more_sequence_models import MORE_CASES
from tools.models.sequence_models import Answer, Case, agree

BATCHES = (1, 32, 256)
# A user's time follows the length of the history, so a batch of 1 is the mean over this many.
USERS = 8
# The two exporters give different graphs, and each has models that only it can take.
ONNX_RUNTIME = {"ONNX Runtime, traced": False, "ONNX Runtime, exported": True}
AOT_INDUCTOR = "AOTInductor"
PEERS = (*ONNX_RUNTIME, AOT_INDUCTOR)
ALL_CASES = sequence_models.CASES | MORE_CASES
RANKERS = ("rechub_bst", "rechub_dien", "fuxictr_transact", "paper_rankmixer")
RETRIEVAL = [name for name in sequence_models.CASES if name not in RANKERS]


def assert_agrees(answer: Answer, expected: Answer) -> None:
    assert agree(expected, answer), "its scores or its items differ"


def samples_of(case: Case) -> list[tuple[object, ...]]:
    return [(case.request(batch, seed=batch),) for batch in (32, 1, 7)]


def makers(case: Case, quick: bool) -> Makers:
    model = case.torchscript()
    rewritten = recfuse.optimize(model, samples_of(case))
    for_peers = public_models.Case(case.model, case.request)
    found: Makers = {
        "stock": lambda: in_python(frozen(model).forward),
        OURS[0]: lambda: in_python(rewritten.forward),
        OURS[1]: lambda: in_python(recfuse.Predictor(rewritten)),
    }
    for way, exported in ONNX_RUNTIME.items():
        if not (quick and exported):
            found[way] = partial(onnx_runtime, for_peers, exported)
    return found if quick else found | {AOT_INDUCTOR: partial(aot_inductor, for_peers, False)}


@torch.inference_mode()
def race_users(lineup: Lineup, case: Case, batch: int, settings: Settings) -> Times:
    seeds = range(100, 100 + (USERS if batch == 1 and not settings.quick else 1))
    races = [
        lineup.race(batch, (case.request(batch, seed),), settings.seconds / len(seeds))
        for seed in seeds
    ]
    return {way: statistics.fmean(each[way] for each in races) for way in races[0]}


def against_peers(title: str, names: list[str], settings: Settings) -> None:
    if not names:
        return
    columns = ("stock µs", "ONNX Runtime µs", "AOTInductor µs", "recfuse µs")
    heading(title, "model", "batch", *columns, "speed-up over stock", "over the fastest peer")
    lineups = []
    races: dict[int, list[Times]] = {batch: [] for batch in BATCHES[: 2 if settings.quick else 3]}
    for name in names:
        case = sequence_models.build(name, ALL_CASES)
        lineups.append(Lineup(name, case.model, makers(case, settings.quick), assert_agrees))
        for batch, earlier in races.items():
            times = race_users(lineups[-1], case, batch, settings)
            earlier.append(times)
            ours = fastest(times, OURS)[1]
            row(
                name,
                batch,
                micros(times["stock"]),
                micros(fastest(times, list(ONNX_RUNTIME))[1]),
                "not run" if settings.quick else micros(times[AOT_INDUCTOR]),
                micros(ours),
                ratio(times["stock"], ours),
                ratio(fastest(times, PEERS)[1], ours),
            )
    heading(f"{title}, geometric means", "batch", "speed-up over stock", "over the fastest peer")
    for batch, each in races.items():
        row(batch, mean_speed_up(each, ("stock",)), mean_speed_up(each, PEERS))
    print_failures(lineups)


def retrieval(settings: Settings) -> None:
    against_peers("Retrieval", settings.choose(RETRIEVAL, ["recbole_gru4rec"]), settings)


def sequence_rankers(settings: Settings) -> None:
    against_peers("Rankers of sequences", settings.choose(RANKERS, []), settings)


def more_retrieval(settings: Settings) -> None:
    against_peers("More retrieval", settings.choose(MORE_CASES, []), settings)
