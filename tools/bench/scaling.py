"""How scoring scales with the items and the threads, and attention with the padding and the length."""

from collections.abc import Callable
from functools import partial

import faiss
import torch
from torch import Tensor, nn

import recfuse
from tools.bench.memory import added_megabytes
from tools.bench.sequences import BATCHES, assert_agrees
from tools.bench.settings import Settings
from tools.bench.timing import Contender, from_python, heading, micros, race, ratio, row
from tools.models import sequence_models
from tools.models.sequence_models import BEST, WIDTH, best


class Flat(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.items = nn.Parameter(torch.randn(count, WIDTH) * 0.1)

    def forward(self, users: Tensor) -> tuple[Tensor, Tensor]:
        return best(users @ self.items.T)


def on_threads(threads: int, call: Callable[[], object]) -> Contender:
    def run(calls: int) -> list[float]:
        torch.set_num_threads(threads)
        times = from_python(call)(calls)
        torch.set_num_threads(1)
        return times

    return run


def search(index: faiss.Index, users: Tensor, blas: bool) -> tuple[Tensor, Tensor]:
    """By its own threshold FAISS would scan for each user apart, several times as slowly."""
    faiss.cvar.distance_compute_blas_threshold = 0 if blas else 2**30
    scores, items = index.search(users.numpy(), BEST)
    return torch.from_numpy(scores), torch.from_numpy(items)


@torch.no_grad()
def many_items(settings: Settings) -> None:
    columns = ("FAISS µs", "recfuse µs", "speed-up", "gain from two threads", "added MB")
    heading(f"The best {BEST} items of width {WIDTH}", "items", "batch", *columns)
    faiss.omp_set_num_threads(1)
    for count in (5_000,) if settings.quick else (100_000, 1_000_000):
        model = Flat(count).eval()
        samples = [(torch.randn(batch, WIDTH),) for batch in (3, 2)]
        fast = recfuse.optimize(torch.jit.trace(model, samples[0]), samples)
        index = faiss.IndexFlatIP(WIDTH)
        index.add(model.items.detach().numpy())
        for batch in BATCHES[1:2] if settings.quick else BATCHES:
            users = torch.randn(batch, WIDTH)
            ours = partial(fast, users)
            theirs = [partial(search, index, users, blas) for blas in (False, True)]
            added = added_megabytes(fast, *samples[0], users)
            ways = {
                "scan": from_python(theirs[0]),
                "BLAS": from_python(theirs[1]),
                "one": on_threads(1, ours),
                "two": on_threads(2, ours),
            }
            scan, blas, one, two = race(ways, settings.seconds).values()
            peer, expected = min(scan, blas), model(users)
            for call in (ours, *theirs):
                assert_agrees(call(), expected)
            row(
                f"{count:,}",
                batch,
                micros(peer),
                micros(one),
                ratio(peer, one),
                ratio(one, two),
                added,
            )


def sasrec(steps: int) -> tuple[sequence_models.Case, torch.jit.ScriptModule]:
    def make() -> sequence_models.Case:
        return sequence_models.recbole_full_sort(
            sequence_models.recbole_transformer("SASRec", steps), steps
        )

    case = sequence_models.build("", {"": make})
    short = [(case.request(batch, batch, steps=min(steps, 30)),) for batch in (5, 3)]
    return case, recfuse.optimize(torch.jit.trace(case.model, short[0], strict=False), short)


def padded(batch: int, length: int, steps: int) -> dict[str, Tensor]:
    ids = torch.randint(1, sequence_models.ITEMS, (batch, length))
    return {
        "items": nn.functional.pad(ids, (0, steps - length)),
        "length": torch.full((batch,), length),
    }


@torch.no_grad()
def long_histories(settings: Settings) -> None:
    if settings.quick:
        return
    heading(
        "recbole_sasrec_200, with histories of 20", "batch", "padded to 20 µs", "to 200 µs", "ratio"
    )
    case, fast = sasrec(200)
    for batch in BATCHES:
        requests = {str(steps): padded(batch, 20, steps) for steps in (20, 200)}
        ways = {name: from_python(partial(fast, each)) for name, each in requests.items()}
        short, long = race(ways, settings.seconds).values()
        for each in requests.values():
            assert_agrees(fast(each), case.model(each))
        row(batch, micros(short), micros(long), ratio(long, short))
    heading("SASRec at batch 2, with no padding", "history", "original's added MB", "recfuse's")
    case, fast = sasrec(4000)
    warm_up = padded(2, 10, 10)
    original = torch.jit.trace(case.model, (warm_up,), strict=False)
    for steps in (1000, 2000, 4000):
        request = padded(2, steps, steps)
        row(f"{steps:,}", *(added_megabytes(each, warm_up, request) for each in (original, fast)))
        assert_agrees(fast(request), case.model(request))
