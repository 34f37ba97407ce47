"""The life around a request: a start, an update, and counting."""

import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import torch

import recfuse
from recfuse_command import native_root
from tools.bench.settings import BATCHES, Settings
from tools.bench.timing import from_python, heading, micros, ratio, row
from tools.models import workloads
from tools.models.rankers import RANKERS
from tools.models.workloads import Arguments

TABLE_ROWS = 200_000
UPDATED_ROWS = 100_000
# A table's row has a scale and a bias, and is padded.
ROW_BYTES = 32


def once(call: Callable[[], object]) -> float:
    return from_python(call)(1)[0]


def usual(call: Callable[[], object]) -> float:
    return statistics.median(from_python(call)(30))


def start(path: Path, requests: list[Arguments]) -> list[float]:
    begun = time.perf_counter()
    predictor = recfuse.Predictor(path)
    loading = time.perf_counter() - begun
    calls = [partial(predictor, *request) for request in requests]
    return [loading, *map(once, calls), *map(usual, calls)]


def starts(name: str, path: Path, repeats: int) -> None:
    requests = [RANKERS[name].arguments(batch) for batch in BATCHES]
    times = [start(path, requests) for _ in range(repeats)]
    loading, *medians = map(statistics.median, zip(*times, strict=True))
    pairs = zip(medians[: len(BATCHES)], medians[len(BATCHES) :], strict=True)
    row(name, f"{loading:.2f}", *(f"{micros(a)} / {micros(b)} = {ratio(a, b)}" for a, b in pairs))


def measure_update(
    predictor: recfuse.Predictor, make: Callable[[], Arguments], update: Callable[[], None]
) -> tuple[float, float, float]:
    """The microseconds of the update and of its hold, and the next request over a usual one."""

    def serve_new() -> float:
        return once(partial(predictor, *make()))

    before = predictor.counters()["held_seconds"]
    steady = statistics.median(serve_new() for _ in range(15))
    whole = once(update)
    slowdown = serve_new() / steady
    return whole, (predictor.counters()["held_seconds"] - before) * 1e6, slowdown


def updates(name: str, path: Path, repeats: int) -> None:
    predictor, state = recfuse.Predictor(path), torch.jit.load(path).state_dict()
    table = next(each for each in predictor.tables() if each["dtype"] == "int8")
    layers = [key for key in state if key.endswith(".weight") and "embed" not in key]
    layer = max(layers, key=lambda key: state[key].numel())
    ids = torch.randperm(TABLE_ROWS)[:UPDATED_ROWS]
    floats = torch.randn(UPDATED_ROWS, table["width"])
    plain = torch.zeros(TABLE_ROWS, ROW_BYTES, dtype=torch.uint8)
    copy = partial(plain.index_copy_, 0, ids, plain[:UPDATED_ROWS] + 1)
    kinds = {
        f"{UPDATED_ROWS:,} int8 rows": partial(
            predictor.update, {table["name"]: floats}, rows={table["name"]: ids}
        ),
        "the largest layer": partial(predictor.update, {layer: state[layer] + 1e-3}),
    }
    for (kind, update), batch in product(kinds.items(), (1, 512)):
        make = partial(RANKERS[name].arguments, batch)
        times = [[once(copy), *measure_update(predictor, make, update)] for _ in range(repeats)]
        copying, whole, held, slowdown = map(statistics.median, zip(*times, strict=True))
        against = ratio(held, copying) if "rows" in kind else "-"
        row(
            name,
            kind,
            batch,
            micros(whole),
            micros(held),
            against,
            f"{slowdown:.2f}x",
        )


def counting(folder: Path) -> None:
    library, program = native_root() / "lib", folder / "counting"
    source = Path(__file__).with_name("counting.cpp")
    link = f"-L{library}", f"-Wl,-rpath,{library}", "-lrecfuse"
    subprocess.run(
        ["c++", "-std=c++20", "-O2", f"-I{source.parents[2]}", source, *link, "-o", program],
        check=True,
    )
    heading("Counting a request, in nanoseconds on its thread", "1 thread", "8 threads")
    row(*subprocess.check_output([program], text=True).split())


def serving(settings: Settings) -> None:
    names = settings.choose(["din", "small_dlrm"], ["small_dlrm"])
    repeats = 1 if settings.quick else 7
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        for name in names:
            with mock.patch.object(workloads, "ROWS", TABLE_ROWS):
                model = RANKERS[name].model()
            recfuse.optimize(model, RANKERS[name].samples(), check=False).save(folder / name)
        heading(
            "The first request / a later one, µs",
            "model",
            "constructor s",
            *(f"batch {each}" for each in BATCHES),
        )
        for name in names:
            starts(name, folder / name, repeats)
        heading(
            "An update",
            "model",
            "of",
            "batch",
            "in all µs",
            "held µs",
            "held / index_copy_",
            "next request / usual",
        )
        for name in names:
            updates(name, folder / name, repeats)
        counting(folder)
