"""Measures the check: what it catches of small faults, and whether it passes right rewrites.

PYTHONPATH=test:. python -m support.planted_layers [MODEL ...]
"""

import sys
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import recfuse
from support.answers import reloaded
from tools.models.more_models import MORE_CASES
from tools.models.public_models import CASES, HISTORY, build
from tools.models.rankers import RANKERS

MODELS = [*CASES, *MORE_CASES, *RANKERS]
FAULT, BATCH, EMPTY_ROWS = 1.001, 32, 8
# A fault must be caught if its effect is this many times the original's own rounding.
VISIBLE = 10


class InFloat64(TorchDispatchMode):
    """Keeps every float wide from the request to the result, and shares no code with the check."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def wide(each):
            if isinstance(each, Tensor) and each.is_floating_point():
                return each.double()
            return torch.float64 if each is torch.float32 else each

        if func.namespace == "aten":
            args, kwargs = tree_map(wide, (args, kwargs))
        else:
            args = tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, args)
        result = func(*args, **(kwargs or {}))
        return tree_map_only(Tensor, wide, result)


def empty_histories(name, request):
    if name == "deepctr_din":
        request[:EMPTY_ROWS, 5 : 6 + 2 * HISTORY] = 0
    for key in list(request) if isinstance(request, dict) else []:
        if key.startswith("hist_"):
            request[key][:EMPTY_ROWS] = 0
        elif key.startswith("clicks") and key.endswith(".lengths") and len(request[key]) > 1:
            values = key.replace("lengths", "values")
            request[values] = request[values][int(request[key][:EMPTY_ROWS].sum()) :]
            request[key][:EMPTY_ROWS] = 0


def huge_column(name, request, model):
    """Raw counts of up to a million. A model with no dense feature gets them in a table."""
    if isinstance(request, dict):
        columns = [request[key] for key in ("I1", "dense0.values", "dense") if key in request]
    else:
        columns = [request[:, 4 if name == "deepctr_din" else 26 :]] * request.is_floating_point()
    column = next(iter(columns or layers_of(model).values()))
    column = column if column.dim() == 1 else column[:, 0]
    # A request reads dozens of a table's rows, and should not always meet a huge one.
    chosen = torch.rand(len(column)) < (1 if columns else 0.02)
    column.mul_(1e6 ** (torch.rand(len(column)) * chosen))


def layers_of(model):
    """The weights of all products, norms and activations, and of the first two tables."""
    weights = {
        name: each
        for name, each in model.state_dict().items()
        if each.is_floating_point()
        and each.numel()
        and not name.endswith(("bias", "_mean", "_var"))
    }
    tables = [name for name, each in weights.items() if each.dim() == 2 and len(each) >= 1000]
    return {name: each for name, each in weights.items() if name not in tables[2:]}


@dataclass
class Planted:
    layer: str
    # The largest change of a result, over the largest error of the original in that result.
    effect: float
    caught: bool


@torch.no_grad()
def plant_in_each_layer(name, huge):
    """Scales one layer of the rewritten model at a time. The model as it is must pass."""
    torch.manual_seed(0)
    workload = RANKERS[name] if name in RANKERS else build(name, CASES | MORE_CASES).workload
    model, request = reloaded(workload.model()), workload.arguments(BATCH)
    empty_histories(name, request[0])
    if huge:
        huge_column(name, request[0], model)
    faulty = reloaded(model)
    fast = recfuse.optimize(faulty, [request, workload.arguments(7)])

    def results(module):
        with torch.jit.optimized_execution(False):
            return tree_leaves(module(*request))

    def distances(others):
        return torch.stack([(a - b).abs().max() for a, b in zip(right, others, strict=True)])

    right = results(model)
    # Else autograd takes some ops apart before they are widened.
    with torch._C._AutoDispatchBelowAutograd(), InFloat64():
        own = distances(results(model)).clamp_min(1e-300)
    for layer, weight in layers_of(faulty).items():
        saved = weight.clone()
        weight.mul_(FAULT)
        effect = float((distances(results(faulty)) / own).max())
        yield Planted(layer, effect, not recfuse.verify(model, fast, [request])["ok"])
        weight.copy_(saved)


class Retrieval(nn.Module):
    def __init__(self, items):
        super().__init__()
        self.items = nn.Embedding(items, 64)
        self.tower = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 64))

    def forward(self, history):
        scores, ids = (self.tower(self.items(history).mean(1)) @ self.items.weight.T).topk(100)
        return scores, ids


@torch.no_grad()
def ids_swapped_by_a_right_rewrite(seed, items=50_000, batch=256):
    """Raises if the check refuses it."""
    torch.manual_seed(seed)
    model, history = torch.jit.script(Retrieval(items).eval()), torch.randint(items, (batch, 50))
    fast = recfuse.optimize(model, [(history,), (history[:1],)])
    return int((fast(history)[1] != model(history)[1]).sum())


def main(names):
    torch.set_num_threads(1)
    for name in names or MODELS:
        faults = [each for huge in (False, True) for each in plant_in_each_layer(name, huge)]
        visible = [each for each in faults if each.effect > VISIBLE]
        passed = max((each.effect for each in faults if not each.caught), default=0)
        print(
            f"{name}: {len(faults)} faults, {len(visible)} visible,",
            f"{sum(each.caught for each in visible)} of those caught;",
            f"the largest effect that passed is {passed:.1f}",
            flush=True,
        )
    if not names:
        swapped = [ids_swapped_by_a_right_rewrite(seed) for seed in range(100)]
        print(f"100 top-k rewrites passed; {sum(map(bool, swapped))} of them swap ids")


if __name__ == "__main__":
    main(sys.argv[1:])
