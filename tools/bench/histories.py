"""What computing a user once and skipping padding gain, and how a DIN takes its histories' lengths."""

import statistics
from functools import partial

import torch

import recfuse
from tools.bench.lineup import TOLERANCE, Lineup, print_failures
from tools.bench.models import request
from tools.bench.settings import BATCHES, Settings
from tools.bench.timing import WARM_UP_CALLS, heading, micros, race, ratio, row
from tools.bench.torchscript import in_cpp
from tools.models.padded_din import PaddedDin
from tools.models.rankers import CLICKS, RANKERS
from tools.models.workloads import ROWS, Arguments


def with_clicks(lengths: list[int]) -> Arguments:
    data, device = request("din", len(lengths))
    for key in CLICKS:
        data[f"{key}.lengths"] = torch.tensor(lengths)
        data[f"{key}.values"] = torch.randint(ROWS, (sum(lengths),))
    return data, device


def against_itself(name: str, seconds: float) -> Lineup:
    model, samples = RANKERS[name].model(), RANKERS[name].samples()
    skips = {"recfuse, skipped": ["compute_once", "skip_padding"], "recfuse": []}
    ways = {
        way: partial(in_cpp, recfuse.optimize(model, samples, skip=skip), "auto")
        for way, skip in skips.items()
    }
    lineup = Lineup(name, model, {**ways})
    for batch in BATCHES:
        skipped, ours = lineup.race(batch, request(name, batch), seconds).values()
        row(name, batch, micros(skipped), micros(ours), ratio(skipped, ours))
    return lineup


def scaling(lineup: Lineup, seconds: float) -> None:
    heading("din at batch 512", "512 of 11 µs", "1 of 500, 511 of 10 µs", "ratio")
    even, skewed = race(
        {
            name: lineup.contenders(512, with_clicks(lengths))["recfuse"]
            for name, lengths in (("even", [11] * 512), ("skewed", [500] + [10] * 511))
        },
        seconds,
    ).values()
    row(micros(even), micros(skewed), ratio(skewed, even))
    heading("Peak of din's tensors at batch 512", "original MB", "recfuse MB")
    model, arguments = RANKERS["din"].model(), request("din", 512)
    predictors = recfuse.Predictor(model, rewrite=False), recfuse.Predictor(model, [arguments])
    row(*(f"{each.allocations(*arguments)[1] / 1e6:.1f}" for each in predictors))


@torch.no_grad()
def new_lengths(count: int) -> None:
    """Each request is timed once at the first sight of its padded length, and once in a second pass."""
    torch.manual_seed(0)
    model = PaddedDin().eval()
    samples = [model.request(8, 20), model.request(4, 50)]
    predictor = recfuse.Predictor(torch.jit.script(model), samples)
    # Packs the weights, at a length that does not come again.
    predictor.time(*model.request(8, count + 1), calls=WARM_UP_CALLS)
    requests = [model.request(8, steps + 1) for steps in torch.randperm(count).tolist()]
    first, again = (
        statistics.quantiles([predictor.time(*each, calls=1)[0] for each in requests], n=100)[-1]
        for _ in range(2)
    )
    for each in requests:
        torch.testing.assert_close(predictor(*each), model(*each), rtol=TOLERANCE, atol=TOLERANCE)
    columns = ("p99 at first sight µs", "p99 when seen before µs", "ratio")
    heading(f"A padded DIN at batch 8, with {count:,} lengths in random order", *columns)
    row(micros(first), micros(again), ratio(first, again))


def histories(settings: Settings) -> None:
    names = settings.choose(["din", "din_tiled_ids", "din_one_user"], ["din_one_user"])
    if not names:
        return
    columns = ("without the two passes µs", "with them µs", "speed-up")
    heading("compute_once and skip_padding", "model", "batch", *columns)
    lineups = [against_itself(name, settings.seconds) for name in names]
    if names[0] == "din":
        scaling(lineups[0], settings.seconds)
    if names[0] == "din" or settings.quick:
        new_lengths(100 if settings.quick else 1000)
    print_failures(lineups)
