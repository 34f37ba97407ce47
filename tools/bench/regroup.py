"""Regrouping on the CPU: the op alone, and with its backward pass."""

import torch
from torch import Tensor, nn
from torchrec import KeyedTensor
from torchrec.modules.regroup import KTRegroupAsDict

import recfuse
from tools.bench.layouts import Layout
from tools.bench.settings import Settings
from tools.bench.timing import (
    Contender,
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


class Ways(nn.Module):
    """Each stock way, with all that it needs made beforehand."""

    def __init__(self, layout: Layout, way: str) -> None:
        super().__init__()
        self.way, self.order, self.width, self.widths = (
            way,
            layout.order,
            layout.width,
            layout.group_widths,
        )
        self.half_count, self.duplicates = layout.features // 2, layout.duplicates
        self.tables = layout.permute_tables()
        arguments = torch.ops.fbgemm.kt_regroup_arguments(
            torch.empty(0), layout.keys, layout.widths, layout.groups
        )
        self.permutes = list(arguments[:3])

    def forward(self, a: Tensor, b: Tensor) -> list[Tensor]:
        if self.way == "split + cat":
            pieces = torch.split(a, self.width, 1) + torch.split(b, self.width, 1)
            chosen = [pieces[i] for i in self.order]
            return [
                torch.cat(chosen[: self.half_count], 1),
                torch.cat(chosen[self.half_count :], 1),
            ]
        if self.way == "permute_multi_embedding":
            p = self.permutes
            results: list[Tensor] = torch.ops.fbgemm.permute_multi_embedding(
                [a, b], p[0], p[1], p[2], self.widths
            )
            return results
        if self.way == "copy":
            return [a.clone(), b.clone()]
        t = self.tables
        if self.duplicates:
            permuted = torch.ops.fbgemm.permute_duplicate_pooled_embs(
                torch.cat([a, b], 1), t[0], t[1], t[2], t[3]
            )
        else:
            permuted = torch.ops.fbgemm.permute_pooled_embs(
                torch.cat([a, b], 1), t[0], t[1], t[2], t[3]
            )
        return list(torch.split(permuted, self.widths, 1))


STOCK_WAYS = ["split + cat", "permute_pooled_embs", "permute_multi_embedding"]
# batch, features, width
CASES = [
    (1, 80, 16),
    (1, 1280, 16),
    (32, 80, 16),
    (32, 80, 64),
    (32, 1280, 8),
    (512, 80, 64),
    (512, 80, 128),
    (512, 320, 8),
    (512, 320, 16),
    (512, 320, 64),
    (512, 1280, 16),
    (512, 1280, 64),
    (4096, 80, 64),
    (4096, 320, 128),
    (4096, 1280, 8),
]
CASES_WITH_DUPLICATES = [(32, 80, 16), (512, 320, 16), (512, 320, 64), (4096, 80, 128)]
CASES_ON_TWO_THREADS = [(32, 80, 16), (64, 80, 16), (512, 320, 16), (4096, 80, 64)]


def regroup_row(batch: int, layout: Layout, seconds: float) -> None:
    inputs = layout.inputs(batch)
    # It takes seconds a call at the larger sizes, and is then far behind.
    ways = STOCK_WAYS if batch * layout.features <= 512 * 320 else STOCK_WAYS[:2]
    contenders = {way: served(stock(Ways(layout, way)), *inputs) for way in [*ways, "copy"]}
    fused = recfuse.Predictor(
        torch.jit.script(Ways(layout, "permute_pooled_embs")), [tuple(inputs)], engine="interpreter"
    )
    times = race({**contenders, "recfuse": served(fused, *inputs)}, seconds)
    way, best = fastest(times, ways)
    peak = fused.allocations(*inputs)[1] / (batch * sum(layout.group_widths) * 4)
    copy = times["copy"] * len(layout.order) / layout.features
    row(
        batch,
        layout.features,
        layout.width,
        "yes" if layout.duplicates else "no",
        way,
        micros(best),
        micros(times["recfuse"]),
        ratio(best, times["recfuse"]),
        ratio(times["recfuse"], copy),
        f"{peak:.2f}",
    )


def regroup(settings: Settings) -> None:
    one_thread = [(each, False) for each in CASES] + [
        (each, True) for each in CASES_WITH_DUPLICATES
    ]
    for threads, cases in ((1, one_thread), (2, [(each, False) for each in CASES_ON_TWO_THREADS])):
        torch.set_num_threads(threads)
        heading(
            f"Regrouping, {threads} thread(s)",
            "batch",
            "features",
            "width",
            "duplicates",
            "fastest stock way",
            "µs",
            "recfuse µs",
            "speed-up",
            "time / copy",
            "allocated / outputs",
        )
        for (batch, features, width), duplicates in cases[:1] if settings.quick else cases:
            regroup_row(batch, Layout(features, width, duplicates), settings.seconds)
    torch.set_num_threads(1)


def training_ways(layout: Layout, batch: int) -> dict[str, Contender]:
    inputs = [each.requires_grad_() for each in layout.inputs(batch)]
    gradients = [torch.randn(batch, width) for width in layout.group_widths]
    names = ["user", "item"]
    modules = {
        "KTRegroupAsDict": KTRegroupAsDict(layout.groups, names),
        "KeyedTensor.regroup": lambda keyed: KeyedTensor.regroup_as_dict(
            keyed, layout.groups, names
        ),
        "recfuse": recfuse.RegroupAsDict(layout.groups, names),
    }

    def step(name: str) -> Contender:
        def run() -> None:
            keyed = [
                KeyedTensor(*each) for each in zip(layout.keys, layout.widths, inputs, strict=True)
            ]
            torch.autograd.grad(list(modules[name](keyed).values()), inputs, gradients)

        return from_python(run)

    return {name: step(name) for name in modules}


def training(settings: Settings) -> None:
    heading(
        "RegroupAsDict, forward + backward at batch 512, width 16",
        "features",
        "fastest stock way",
        "µs",
        "recfuse µs",
        "speed-up",
    )
    for features in [8] if settings.quick else [80, 320, 1280]:
        times = race(training_ways(Layout(features, 16), 512), settings.seconds)
        way, best = fastest(times, ["KTRegroupAsDict", "KeyedTensor.regroup"])
        row(features, way, micros(best), micros(times["recfuse"]), ratio(best, times["recfuse"]))
