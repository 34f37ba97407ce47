"""A random ranker as an eager module, through torch.export and through torch.compile."""

import logging
import random
from logging.handlers import BufferingHandler

import torch
from torch import Tensor, nn

import recfuse
from differential.rankers import Ranker
from differential.rounding import assert_rounds_alike
from support.answers import run


def eager(ranker):
    """Its request has the batch, since export would take a number for a constant."""
    scope = {"torch": torch, "Tensor": Tensor, "Dict": dict, "List": list}
    exec(ranker.source, scope)
    body = scope["forward"]
    model = type(
        "Model", (nn.Module,), {"forward": lambda self, r: body(self, r, r["x"].size(0))}
    )()
    for name, weight in ranker.weights.items():
        model.register_buffer(name, weight.clone())
    return model.eval()


@torch.no_grad()
def check_routes(seed):
    """Returns the routes that took it, and how many requests raised, of how many."""
    rng = random.Random(f"routes {seed}")
    torch.manual_seed(seed)
    ranker = Ranker(seed)
    model, sizes, scripted = eager(ranker), ranker.sizes, ranker.compile()
    log = logging.getLogger("recfuse")
    log.handlers, log.propagate = [left := BufferingHandler(100)], False
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True
    torch.compiler.reset()
    routes = {"torch.compile": torch.compile(model, backend="recfuse")}
    try:
        samples = [sizes.arguments(batch, shortest=1)[:1] for batch in (6, 3)]
        routes["torch.export"] = recfuse.Predictor(model, samples)
    except recfuse.ExportError as error:
        assert "cannot export" in str(error), error
    short = sizes.steps if ranker.fixes_steps else 1
    requests = [sizes.arguments(*each) for each in ((5,), (1,), (0,), (rng.choice([1, 7]), short))]
    raised = 0
    for request in requests:
        expected = run(model, request[:1])
        raised += expected.error is not None
        for serve in routes.values():
            assert_rounds_alike(run(serve, request[:1]), expected, scripted, request)
    return set(routes) - ({"torch.compile"} if left.buffer else set()), raised, len(requests)
