"""The reference models, rewritten and stock, and Predictor's throughput."""

import contextlib
import functools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import recfuse
from tools.bench.timing import fastest, heading, micros, race, ratio, row, served
from tools.workloads import WORKLOADS


@functools.cache
def predictors(name: str) -> dict[str, recfuse.Predictor]:
    workload = WORKLOADS[name]
    model = workload.model()
    samples = [(workload.request(batch),) for batch in (32, 1, 7)]
    rewritten = recfuse.optimize(model, samples)
    found = {
        "interpreter": recfuse.Predictor(model, engine="interpreter", rewrite=False),
        "recfuse": recfuse.Predictor(rewritten),
        "recfuse, interpreter": recfuse.Predictor(rewritten, engine="interpreter"),
        "stock ops": recfuse.Predictor(
            recfuse.optimize(model, samples, stock_ops=True), engine="interpreter"
        ),
    }
    with contextlib.suppress(RuntimeError):  # it refuses the quantized models
        found["Static Runtime"] = recfuse.Predictor(model, engine="static", rewrite=False)
    return found


def models(seconds: float, quick: bool) -> None:
    for threads in (1, 2):
        torch.set_num_threads(threads)
        heading(
            f"Models, {threads} thread(s)",
            "model",
            "batch",
            "fastest stock way",
            "µs",
            "Predictor µs",
            "speed-up",
            "in the interpreter",
            "--stock-ops",
        )
        for name in ["dlrm_int8"] if quick else WORKLOADS:
            for batch in (1, 32, 512) if threads == 1 else (512,):
                request = WORKLOADS[name].request(batch)
                times = race(
                    {way: served(each, request) for way, each in predictors(name).items()}, seconds
                )
                way, best = fastest(times, ["interpreter", "Static Runtime"])
                ratios = [
                    ratio(best, times[each])
                    for each in ("recfuse", "recfuse, interpreter", "stock ops")
                ]
                row(name, batch, way, micros(best), micros(times["recfuse"]), *ratios)
    torch.set_num_threads(1)


def load(predictor: recfuse.Predictor, name: str, clients: int, seconds: float) -> tuple[str, str]:
    """Requests per second, and p99."""
    request = WORKLOADS[name].request(32)
    calls = max(10, int(seconds * 1e6 / predictor.time(request, calls=5)[-1]))

    def client(_: int) -> list[float]:
        torch.set_num_threads(1)
        return predictor.time({key: value.clone() for key, value in request.items()}, calls=calls)

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        times = [each for result in pool.map(client, range(clients)) for each in result]
    return f"{len(times) / (time.perf_counter() - start):,.0f}", micros(
        statistics.quantiles(times, n=100)[-1]
    )


def throughput(seconds: float, quick: bool) -> None:
    heading(
        "Predictor at batch 32",
        "model",
        "client threads",
        "stock requests/s",
        "stock p99 µs",
        "requests/s",
        "p99 µs",
    )
    for name in ["dlrm_int8"] if quick else ["towers", "dlrm_int8", "ranker_int8"]:
        for clients in (1, 2):
            before, after = (
                load(predictors(name)[way], name, clients, seconds)
                for way in ("interpreter", "recfuse")
            )
            row(name, clients, *before, *after)
