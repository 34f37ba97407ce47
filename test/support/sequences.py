"""Histories of ids, and a rewrite that checks its answers and its path."""

import torch

import recfuse
from support.answers import assert_equal, reloaded
from support.steps import in_steps

ITEMS, WIDTH = 200, 32


def history(batch, steps=12, left=False, lengths=None):
    """Padded ids, and their lengths."""
    lengths = torch.randint(1, steps + 1, (batch,)) if lengths is None else torch.tensor(lengths)
    real = torch.arange(steps) < lengths[:, None]
    return torch.randint(1, ITEMS, (batch, steps)) * (real.flip(1) if left else real), lengths


def at_last(x, lengths):
    return x.gather(1, (lengths - 1).view(-1, 1, 1).expand(-1, -1, x.size(2))).squeeze(1)


class Served:
    def __init__(self, model, samples, route="trace", **options):
        self.model = model.eval().requires_grad_(False)
        with torch.no_grad():
            given = {
                "trace": lambda: torch.jit.trace(model, samples[0], check_trace=False),
                "script": lambda: torch.jit.script(model),
                "export": lambda: model,
            }[route]()
        self.report = recfuse.explain(given, samples, **options)
        self.module = reloaded(recfuse.optimize(given, samples, **options))
        self.programs = "\n".join(self.report["programs"])

    def says(self, text):
        return any(text in remark["message"] for remark in self.report["remarks"])

    def check(self, *request, tolerance=2e-5):
        """Asserts that the steps ran, and gave the original's answer."""
        answer = in_steps(self.module, *request)
        with torch.no_grad():
            assert_equal(answer, self.model(*request), rtol=tolerance, atol=tolerance)
        return answer

    def set_row(self, name, row, value):
        for each in (self.model, self.module):
            each.state_dict()[name][row] = value
