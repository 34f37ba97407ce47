"""The reference models and the rankers, rewritten and stock, and Predictor's throughput."""

import copy
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

import recfuse
from tools.bench.lineup import Lineup, print_failures
from tools.bench.settings import BATCHES, Settings
from tools.bench.timing import fastest, heading, micros, race, ratio, row
from tools.bench.torchscript import STOCK_WAYS, in_cpp, stock_in_cpp
from tools.models.rankers import RANKERS
from tools.models.workloads import WORKLOADS, Arguments

MODELS = WORKLOADS | RANKERS
OURS = ("recfuse", "recfuse, interpreter", "recfuse, stock ops")
INT8_AND_FP32 = ("small_dlrm", "small_dlrm_fp32")


@cache
def lineup(name: str) -> Lineup:
    torch.manual_seed(0)
    model, samples = MODELS[name].model(), MODELS[name].samples()
    rewritten = cache(lambda: recfuse.optimize(model, samples))
    ours = {
        OURS[0]: lambda: in_cpp(rewritten(), engine="auto"),
        OURS[1]: lambda: in_cpp(rewritten()),
        OURS[2]: lambda: in_cpp(recfuse.optimize(model, samples, stock_ops=True)),
    }
    return Lineup(name, model, stock_in_cpp(model) | ours)


def request(name: str, batch: int) -> Arguments:
    """The same whichever models ran before."""
    torch.manual_seed(batch)
    return MODELS[name].arguments(batch)


def against_stock(title: str, names: list[str], batches: Sequence[int], seconds: float) -> None:
    if not names:
        return
    heading(
        title,
        "model",
        "batch",
        "fastest stock way",
        "µs",
        "Predictor µs",
        "speed-up",
        "in the interpreter",
        "--stock-ops",
    )
    for name in names:
        for batch in batches:
            times = lineup(name).race(batch, request(name, batch), seconds)
            way, best = fastest(times, STOCK_WAYS)
            ratios = [ratio(best, times[each]) for each in OURS]
            row(name, batch, way, micros(best), micros(times["recfuse"]), *ratios)
    print_failures(map(lineup, names))


def models(settings: Settings) -> None:
    names = settings.choose(WORKLOADS, ["dlrm_int8"])
    for threads, batches in ((1, BATCHES), (2, (512,))):
        torch.set_num_threads(threads)
        against_stock(f"Models, {threads} thread(s)", names, batches, settings.seconds)
    torch.set_num_threads(1)


def rankers(settings: Settings) -> None:
    names = settings.choose(RANKERS, INT8_AND_FP32)
    against_stock("Rankers", names, BATCHES, settings.seconds)
    if not set(INT8_AND_FP32) <= set(names):
        return
    columns = (f"{name} µs" for name in INT8_AND_FP32)
    heading("Int8 against float32 tables, both rewritten", "batch", *columns, "time, int8 / fp32")
    for batch in BATCHES:
        contenders = {
            name: lineup(name).ways["recfuse"](request(name, batch)).contender
            for name in INT8_AND_FP32
        }
        int8, fp32 = race(contenders, settings.seconds).values()
        row(batch, micros(int8), micros(fp32), ratio(int8, fp32))


def load(name: str, way: str, clients: int, seconds: float) -> tuple[str, str]:
    """Requests per second, and p99."""
    arguments, enter = request(name, 32), lineup(name).ways[way]
    calls = max(10, int(seconds * 1e6 / enter(arguments).contender(5)[-1]))

    def client(own: Arguments) -> list[float]:
        torch.set_num_threads(1)
        return enter(own).contender(calls)

    copies = [copy.deepcopy(arguments) for _ in range(clients)]
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        times = [each for result in pool.map(client, copies) for each in result]
    return f"{len(times) / (time.perf_counter() - start):,.0f}", micros(
        statistics.quantiles(times, n=100)[-1]
    )


def throughput(settings: Settings) -> None:
    names = settings.choose(["towers", "dlrm_int8", "ranker_int8"], ["dlrm_int8"])
    if not names:
        return
    heading(
        "Predictor at batch 32",
        "model",
        "client threads",
        "fastest stock way",
        "stock requests/s",
        "stock p99 µs",
        "requests/s",
        "p99 µs",
    )
    for name in names:
        times = lineup(name).race(32, request(name, 32), settings.seconds)
        stock, _ = fastest(times, STOCK_WAYS)
        for clients in (1, 2):
            before, after = (
                load(name, way, clients, settings.seconds) for way in (stock, "recfuse")
            )
            row(name, clients, stock, *before, *after)
    print_failures(map(lineup, names))
