"""What a rewritten model pays: to follow its weights, and for a request that misses the guard."""

import sys
from collections.abc import Callable
from functools import partial

import torch
from torch.jit import ScriptModule

import recfuse
from tools.bench.lineup import Lineup, Makers, print_failures
from tools.bench.models import MODELS, request
from tools.bench.settings import Settings
from tools.bench.timing import from_python, heading, micros, race, ratio, row
from tools.bench.torchscript import in_cpp, in_python
from tools.models.workloads import Request

REPEATS = 1000


def following(module: ScriptModule, seconds: float) -> float:
    """The microseconds of the op that begins each request, repeated in a loop of its own."""
    module.define("""
def follow(self, repeats: int) -> int:
  total = 0
  for _ in range(repeats):
    total += len(torch.ops.recfuse.current_weights(self.recfuse_weights, self))
  return total
""")
    with torch.jit.optimized_execution(False):
        loop = from_python(partial(module.follow, REPEATS))
        return race({"loop": loop}, seconds)["loop"] / REPEATS


def ids_as(dtype: torch.dtype, suffix: str) -> Callable[[Request], Request]:
    return lambda fields: {
        key: each.to(dtype) if key.endswith(suffix) else each for key, each in fields.items()
    }


def emptied(fields: Request) -> Request:
    return {key: each[:0] for key, each in fields.items()}


# A request that is valid, and unlike the samples.
MISSES = {
    "towers": emptied,
    "dlrm": emptied,
    "dlrm_int8": ids_as(torch.int64, "values"),
    "ranker_int8": ids_as(torch.int32, "values"),
}


def misses(module: ScriptModule, fields: Request) -> bool:
    """Whether the request reaches the call of the general path."""
    report = recfuse.profile(module, module, inputs=[(fields,)], engine="interpreter", seconds=0)
    return any(op["kind"] == "prim::CallMethod" for op in report["models"][0]["ops"])


def measure(name: str, seconds: float) -> Lineup:
    model = MODELS[name].model()
    fast = recfuse.optimize(model, MODELS[name].samples())
    fields = MISSES[name](request(name, 1)[0])
    if not misses(fast, fields):
        sys.exit(f"the request to {name} does not miss its guard.")
    ways: Makers = {
        "original": partial(in_python, model.forward),
        "recfuse": partial(in_python, fast.forward),
        "recfuse, interpreter": partial(in_cpp, fast),
        "recfuse, Predictor": partial(in_cpp, fast, engine="auto"),
    }
    lineup = Lineup(name, model, ways)
    with torch.no_grad():
        original, module, interpreter, predictor = lineup.race(1, (fields,), seconds).values()
    ratios = ratio(module, original), ratio(predictor, interpreter)
    row(name, f"{following(fast, seconds):.2f}", micros(original), *ratios)
    return lineup


def overheads(settings: Settings) -> None:
    heading(
        "Following the weights, and a request that misses the guard",
        "model",
        "following µs",
        "original µs",
        "rewritten / original",
        "Predictor / rewritten",
    )
    names = settings.choose(MISSES, ["dlrm_int8"])
    print_failures([measure(name, settings.seconds) for name in names])
