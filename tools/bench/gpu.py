"""The kernels on a GPU: python -m tools.bench.gpu LIBRECFUSE_SO. It needs only torch.

Without a GPU it makes a short run on the CPU, whose figures say nothing of a GPU.
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from tools.bench import gpu_tasks
from tools.bench.gpu_tasks import Task, Way
from tools.bench.layouts import Layout

ROUNDS = 5
CALLS = 10


def host_microseconds(way: Way) -> float:
    """Until the calls return, not until the device is done."""
    start = time.perf_counter()
    for _ in range(CALLS):
        way()
    return (time.perf_counter() - start) * 1e6 / CALLS


def device_timer(way: Way) -> Callable[[], float]:
    """Replays a CUDA graph, so that the host cannot be what is timed."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            way()

    def replay() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / CALLS

    return replay


def peak_megabytes(way: Way) -> float:
    """With the inputs."""
    torch.cuda.reset_peak_memory_stats()
    way()
    return torch.cuda.max_memory_allocated() / 1e6


def measure(batch: int, task: Task, device: str) -> None:
    ours, oracle, *_ = task.ways.values()
    torch.testing.assert_close(ours(), oracle(), rtol=1e-5, atol=1e-5)
    on_gpu = device == "cuda"
    peaks = {name: f"{peak_megabytes(way):,.1f}" for name, way in task.ways.items() if on_gpu}
    # Zeros may move faster than data.
    copied = torch.randn(task.moved_bytes // 8, device=device)
    ways = task.ways | {"copy": lambda: [copied.clone()]}
    timers = {
        name: device_timer(way)
        if on_gpu and (name == "copy" or not task.reads_back)
        else partial(host_microseconds, way)
        for name, way in ways.items()
    }
    host: dict[str, list[float]] = {name: [] for name in ways}
    on_device: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, way in ways.items():
            host[name].append(host_microseconds(way))
            on_device[name].append(timers[name]())
    medians = {name: statistics.median(times) for name, times in on_device.items()}
    for name, median in medians.items():
        print(
            f"| {task.name} | {batch} | {task.moved_bytes / 1e6:,.1f} | {name} "
            f"| {statistics.median(host[name]):,.1f} | {median:,.1f} "
            f"| {median / medians['recfuse']:.2f}x | {medians['copy'] / median:.0%} "
            f"| {peaks.get(name, '-')} |",
            flush=True,
        )


def tasks(batch: int, device: str) -> Iterator[Task]:
    on_gpu = device == "cuda"
    for features in (80, 1280) if on_gpu else (80,):
        yield gpu_tasks.regroup(batch, Layout(features, 64), device)
    # On a GPU, the tables outgrow its cache.
    for features, width, rows in (
        ((200, 16, 100_000), (26, 128, 100_000)) if on_gpu else ((4, 16, 99),)
    ):
        yield gpu_tasks.lookup(batch, features, width, rows, device)
    yield gpu_tasks.scan(200 * batch, device)
    yield gpu_tasks.permute(batch, 200, device)
    yield gpu_tasks.ranges(200 * batch, device)


@torch.no_grad()
def main() -> None:
    torch.ops.load_library(sys.argv[1])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(torch.cuda.get_device_name() if device == "cuda" else "No GPU: a short run on the CPU.")
    print(
        "| task | batch | MB moved | way | host µs | device µs | time / recfuse | of copy bandwidth | peak MB |"
    )
    print("|---" * 9 + "|")
    for batch in (1, 32, 512, 4096) if device == "cuda" else (32,):
        for task in tasks(batch, device):
            measure(batch, task, device)


if __name__ == "__main__":
    main()
