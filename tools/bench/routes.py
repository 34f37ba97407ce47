"""The ways into recfuse from Python: a .pt2 beside TorchScript, and Predictor beside the module."""

import tempfile
from functools import partial
from pathlib import Path

import torch

import recfuse
from tools.bench.lineup import Lineup, Makers, print_failures
from tools.bench.settings import BATCHES, Settings
from tools.bench.timing import heading, micros, ratio, row
from tools.bench.torchscript import in_cpp, in_python
from tools.models.public_models import CASES, build
from tools.models.rankers import RANKERS
from tools.models.workloads import WORKLOADS

# Export may refuse a batch of 1.
_BATCHES = (2, *BATCHES[1:])


def exported(settings: Settings) -> None:
    heading(
        "Time from a .pt2, over that from TorchScript", "model", *(f"batch {b}" for b in _BATCHES)
    )
    lineups = []
    for name in settings.choose(CASES, ["rechub_dssm"]):
        case = build(name)
        samples = case.workload.samples()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.pt2"
            torch.export.save(case.exported(), path)
            routes = {"recfuse, .pt2": path, "recfuse, TorchScript": case.workload.model()}
            ways: Makers = {
                route: partial(in_python, recfuse.Predictor(model, samples))
                for route, model in routes.items()
            }
        lineups.append(Lineup(name, case.model, ways))
        races = [
            lineups[-1].race(b, case.workload.arguments(b), settings.seconds) for b in _BATCHES
        ]
        row(name, *(ratio(*times.values()) for times in races))
    print_failures(lineups)


def python_calls(settings: Settings) -> None:
    columns = "tensors", "module µs", "Predictor µs", "in C++ µs", "added µs", "allowed µs"
    heading("A request of batch 1 from Python", "model", *columns)
    lineups = []
    others = WORKLOADS | RANKERS
    for name in settings.choose({**CASES, **others}, ["rechub_dssm"]):
        workload = others[name] if name in others else build(name).workload
        model, arguments = workload.model(), workload.arguments(1)
        fast = recfuse.optimize(model, workload.samples())
        ways: Makers = {
            "recfuse module": partial(in_python, fast.forward),
            "recfuse Predictor": partial(in_python, recfuse.Predictor(fast)),
            "recfuse in C++": partial(in_cpp, fast, engine="auto"),
        }
        lineups.append(Lineup(name, model, ways))
        with torch.inference_mode():
            module, python, cpp = lineups[-1].race(1, arguments, settings.seconds).values()
            leaves = torch.utils._pytree.tree_leaves((arguments, fast(*arguments)))
        tensors = sum(isinstance(leaf, torch.Tensor) for leaf in leaves)
        row(name, tensors, *map(micros, (module, python, cpp, python - cpp, 3 + 0.3 * tensors)))
    print_failures(lineups)
