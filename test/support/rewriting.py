"""The helper that every test of a pass uses. It always compares answers too."""

from collections import Counter
from dataclasses import dataclass

import torch

import recfuse
from support.answers import assert_same_outcome, reloaded, run


class Wrapper(torch.nn.Module):
    pass


def as_module(function):
    """A scripted module whose forward is `function`, which takes `self` first."""
    return torch.jit.script(type("Model", (Wrapper,), {"forward": function})().eval())


def without_methods(module):
    """The module's attributes, scripted. The caller adds methods from source text with define()."""
    return torch.jit._recursive.create_script_module(module, lambda _: [], share_types=False)


def from_source(source, weights):
    """A scripted module with those methods, and a copy of each weight as a buffer."""
    host = torch.nn.Module()
    for name, weight in weights.items():
        host.register_buffer(name, weight.clone())
    module = without_methods(host.eval())
    module.define(source)
    return module


@dataclass
class Rewritten:
    module: torch.jit.ScriptModule
    report: dict
    raised: int

    @property
    def ops(self):
        """The nodes of the fast path, by kind."""
        return Counter(self.report["fast_path"])

    def fired(self, name):
        return any(each["applied"] and each["pass"] == name for each in self.report["remarks"])

    def declined(self, text):
        """The remarks on near matches that mention `text`."""
        remarks = self.report["remarks"]
        return [each for each in remarks if not each["applied"] and text in each["message"]]


def rewrite(model, samples, unlike=(), *, guide=True, exact=True, static=True, **options):
    """Rewrites, saves and loads. Then runs the samples, the requests unlike them, and the samples
    again, beside the original: in the interpreter, and in a stock StaticModule. With `exact`, the
    rewrite is exact, and so must its answers be."""
    if not isinstance(model, torch.nn.Module):
        model = as_module(model)
    model = reloaded(torch.jit.script(model.eval()))
    guides = list(samples) if guide else None
    report = recfuse.explain(model, guides, exact=exact, **options)
    module = reloaded(recfuse.optimize(model, guides, check=False, exact=exact, **options))
    original, interpreted = reloaded(model), reloaded(module)
    planned = recfuse.Predictor(reloaded(module), engine="static") if static else None
    raised = 0
    for request in [*samples, *unlike, *samples]:
        expected = run(original, request)
        raised += expected.error is not None
        assert_same_outcome(run(interpreted, request), expected, exact)
        if planned is not None:
            assert_same_outcome(run(planned, request), expected, exact)
    assert raised < 2 * len(samples) + len(unlike), expected.error
    return Rewritten(module, report, raised)


def jagged(count, rows=10, dtype=torch.int64, longest=3):
    """Lengths, and as many ids as they add up to."""
    lengths = torch.randint(0, longest + 1, (count,), dtype=dtype)
    return lengths, torch.randint(0, rows, (int(lengths.sum()),), dtype=dtype)
