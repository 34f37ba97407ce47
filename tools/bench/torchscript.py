"""The ways to run a TorchScript model, timed in C++ or from Python."""

from collections.abc import Callable
from functools import partial

import torch
from torch.jit import ScriptModule

import recfuse
from tools.bench.lineup import Entry, Makers, Way
from tools.bench.timing import from_python, served
from tools.models.workloads import Arguments

STOCK_WAYS = ("frozen", "optimize_for_inference", "Static Runtime")


def in_cpp(module: ScriptModule, engine: str = "interpreter") -> Way:
    predictor = recfuse.Predictor(module, engine=engine, rewrite=False)
    return lambda arguments: Entry(partial(predictor, *arguments), served(predictor, *arguments))


def in_python(function: Callable[..., object]) -> Way:
    def enter(arguments: Arguments) -> Entry:
        call = partial(function, *arguments)
        return Entry(call, from_python(call))

    return enter


def frozen(model: ScriptModule) -> ScriptModule:
    """A new copy each time, since Static Runtime and optimize_for_inference edit theirs."""
    return torch.jit.freeze(model.eval())


def stock_ways(
    model: ScriptModule,
    interpreted: Callable[[ScriptModule], Way],
    static: Callable[[ScriptModule], Way],
) -> Makers:
    return {
        "frozen": lambda: interpreted(frozen(model)),
        "optimize_for_inference": lambda: interpreted(
            torch.jit.optimize_for_inference(frozen(model))
        ),
        "Static Runtime": lambda: static(frozen(model)),
    }


def stock_in_cpp(model: ScriptModule) -> Makers:
    return stock_ways(model, in_cpp, partial(in_cpp, engine="static"))


def stock_in_python(model: ScriptModule) -> Makers:
    return stock_ways(
        model,
        lambda module: in_python(module.forward),
        lambda module: in_python(torch._C._jit_to_static_module(module._c)),
    )
