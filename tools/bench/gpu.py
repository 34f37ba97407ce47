"""Regrouping on a GPU: python -m tools.bench.gpu LIBRECFUSE_SO. It needs only torch.

Without a GPU it makes a short run on the CPU, whose figures say nothing of a GPU.
"""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

from tools.bench.layouts import Layout

Way = Callable[[], list[Tensor]]
ROUNDS = 5
CALLS = 10


def ways_of(layout: Layout, inputs: list[Tensor]) -> dict[str, Way]:
    plan, half = layout.plan(), layout.features // 2
    columns = (
        torch.arange(layout.features * layout.width)
        .view(-1, layout.width)[layout.order]
        .flatten()
        .to(inputs[0].device)
    )

    def split_and_cat() -> list[Tensor]:
        pieces = [piece for each in inputs for piece in torch.split(each, layout.width, 1)]
        return [
            torch.cat([pieces[i] for i in group], 1)
            for group in (layout.order[:half], layout.order[half:])
        ]

    ways: dict[str, Way] = {
        "recfuse": lambda: torch.ops.recfuse.regroup.default(plan, inputs),
        "copy": lambda: [each.clone() for each in inputs],
        "split + cat": split_and_cat,
        "cat, index_select, split": lambda: list(
            torch.split(torch.cat(inputs, 1).index_select(1, columns), layout.group_widths, 1)
        ),
    }
    with contextlib.suppress(ImportError):
        import fbgemm_gpu

        if inputs[0].is_cpu or fbgemm_gpu.__variant__ != "cpu":
            fbgemm = torch.ops.fbgemm
            tables = layout.permute_tables(str(inputs[0].device))
            arguments = fbgemm.kt_regroup_arguments(
                inputs[0], layout.keys, layout.widths, layout.groups
            )
            ways["permute_multi_embedding"] = lambda: fbgemm.permute_multi_embedding(
                inputs, *arguments
            )
            ways["cat, permute, split"] = lambda: list(
                fbgemm.permute_pooled_embs(torch.cat(inputs, 1), *tables).split(
                    layout.group_widths, 1
                )
            )
    return ways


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


def measure(batch: int, layout: Layout, device: str) -> None:
    ways = ways_of(layout, layout.inputs(batch, device))
    for ours, expected in zip(ways["recfuse"](), ways["split + cat"](), strict=True):
        if not torch.equal(ours, expected):
            sys.exit(f"recfuse::regroup is wrong at batch {batch} with {layout}")
    on_gpu = device == "cuda"
    peaks = {name: f"{peak_megabytes(way):,.1f}" if on_gpu else "-" for name, way in ways.items()}
    timers = {name: device_timer(way) for name, way in ways.items() if on_gpu}
    host: dict[str, list[float]] = {name: [] for name in ways}
    on_device: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, way in ways.items():
            host[name].append(host_microseconds(way))
            on_device[name].append(timers[name]() if on_gpu else host[name][-1])
    medians = {name: statistics.median(times) for name, times in on_device.items()}
    size = batch * layout.features * layout.width * 4 / 1e6
    for name, median in medians.items():
        print(
            f"| {batch} | {layout.features} | {size:,.1f} | {name} | {statistics.median(host[name]):,.1f} | {median:,.1f} "
            f"| {median / medians['recfuse']:.2f}x | {medians['copy'] / median:.0%} | {peaks[name]} |",
            flush=True,
        )


def main() -> None:
    torch.ops.load_library(sys.argv[1])
    on_gpu = torch.cuda.is_available()
    print(torch.cuda.get_device_name() if on_gpu else "No GPU: a short run on the CPU instead.")
    print(
        "| batch | features | MB | way | host µs | device µs | time / recfuse | of copy bandwidth | peak MB |"
    )
    print("|---" * 9 + "|")
    for batch in (1, 32, 512, 1024, 4096) if on_gpu else (1, 32):
        for features in (80, 320, 1280) if on_gpu else (80,):
            measure(batch, Layout(features, 64), "cuda" if on_gpu else "cpu")


if __name__ == "__main__":
    main()
