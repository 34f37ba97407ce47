"""Plain multi-layer perceptrons, against the core's peak and the stock ways, called from Python."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch

import recfuse
from tools.bench.lineup import Lineup, print_failures
from tools.bench.settings import BATCHES, Settings
from tools.bench.timing import (
    WARM_UP_CALLS,
    Contender,
    fastest,
    from_python,
    heading,
    micros,
    race,
    ratio,
    row,
)
from tools.bench.torchscript import STOCK_WAYS, in_python, stock_in_python
from tools.models.rankers import mlp

SIMD_FLAGS = {"avx512": ["-mavx512bw", "-mfma"], "avx2": ["-mavx2", "-mfma"], "portable": []}
PEAK_ROUNDS = 50_000
# The second has 30 MB of weights.
WIDTHS = [(512, 256, 128, 64), (2048, 2048, 1024, 1024, 256)]


def peak_loop(in_int8: bool = False) -> Callable[[], int]:
    """It returns how many operations it made."""
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder) / "peak.so", Path(__file__).with_name("peak.cpp")
        flags = ["-O2", "-ffp-contract=fast", "-shared", *SIMD_FLAGS[torch.ops.recfuse.simd()]]
        subprocess.run(["c++", *flags, source, "-o", library], check=True)
        loop = ctypes.CDLL(str(library))["multiplyBytes" if in_int8 else "multiplyAndAdd"]
    loop.restype = ctypes.c_int64
    if in_int8:
        has_vnni = "vnni" in torch.ops.recfuse.product_kernel("int8")
        return partial(loop, ctypes.c_int64(PEAK_ROUNDS), ctypes.c_bool(has_vnni))
    result = ctypes.pointer(ctypes.c_float())
    return partial(loop, ctypes.c_int64(PEAK_ROUNDS), ctypes.c_float(0.5), result)


def on_two_threads(contender: Contender) -> Contender:
    def run(calls: int) -> list[float]:
        torch.set_num_threads(2)
        # The first calls wake the other thread, and fill its cache.
        times = contender(calls + WARM_UP_CALLS)[WARM_UP_CALLS:]
        torch.set_num_threads(1)
        return times

    return run


def twice_at_once(loop: Callable[[], int]) -> float:
    """What two threads gain on this machine, which may give them one core."""
    with ThreadPoolExecutor(2) as pool:

        def run(threads: int) -> None:
            list(pool.map(lambda _: [loop() for _ in range(20)], range(threads)))

        one, two = race({each: from_python(partial(run, int(each))) for each in "12"}, 0).values()
    return 2 * one / two


def measure(widths: tuple[int, ...], peak: Callable[[], int], seconds: float) -> Lineup:
    model = torch.jit.script(mlp(*widths).eval())
    fast = recfuse.optimize(model, [(torch.randn(4, widths[0]),)])
    ways = stock_in_python(model) | {"recfuse": partial(in_python, fast.forward)}
    lineup = Lineup("-".join(map(str, widths)), model, ways)
    for batch in BATCHES:
        with torch.inference_mode():
            contenders = lineup.contenders(batch, (torch.randn(batch, widths[0]),))
            contenders |= {"peak": from_python(peak), "two": on_two_threads(contenders["recfuse"])}
            times = race(contenders, seconds)
        (way, stock), ours, best = (
            fastest(times, STOCK_WAYS),
            times["recfuse"],
            peak() / times["peak"],
        )
        work = 2 * batch * sum(a * b for a, b in pairwise(widths))
        shares = (f"{work / each / best:.0%}" for each in (stock, ours))
        speeds = (micros(stock), micros(ours), ratio(stock, ours), f"{best / 1000:.0f}")
        row(lineup.name, batch, way, *speeds, *shares, ratio(ours, times["two"]))
    return lineup


def dense(settings: Settings) -> None:
    heading(
        "Multi-layer perceptrons",
        "widths",
        "batch",
        "fastest stock way",
        "µs",
        "recfuse µs",
        "speed-up",
        "peak GFLOP/s",
        "stock's share",
        "recfuse's share",
        "gain from two threads",
    )
    peak = peak_loop()
    chosen = WIDTHS[:1] if settings.quick else WIDTHS
    print_failures([measure(widths, peak, settings.seconds) for widths in chosen])
    print(f"\nThe loop that measures the peak gains {twice_at_once(peak):.2f}x from two threads.")
