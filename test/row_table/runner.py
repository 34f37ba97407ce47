"""python -m row_table.runner FOLDER: serves the cases saved there, and prints those that fail."""

import os
import re
import sys
import warnings
from pathlib import Path

import fbgemm_gpu  # noqa: F401
import torch
from torch import Tensor, nn

from recfuse._models import take
from recfuse._rewrite import _rewrite
from row_table.cases import CASES
from row_table.operands import INPUTS, WEIGHTS, Sizes, operand
from support.rewriting import without_methods
from support.steps import no_fallback

TOLERANCE = 2e-5
# Batches and padded lengths. No request has those of a sample.
SAMPLES = ((3, 6), (4, 10))
HISTORIES = ((0, 5), (1, 0), (2, 0), (1, 1), (2, 1), (1, 19), (2, 2), (13, 11))
NAME = re.compile(r"(?<![\w.'])\w+(?![\w'=])")


def source_of(case):
    """Three exact steps follow the spelling, since fewer are not worth a program."""

    def at(width):
        names = {name: f"r['{name}_{width}']" for name in INPUTS} | {"W": str(width)}
        names |= {name: f"self.{name}_{width}" for name in WEIGHTS}
        return NAME.sub(lambda name: names.get(name[0], name[0]), case.spelling)

    results = ", ".join(f"({at(width)}) * 0.5 * 4.0 * 0.5" for width in case.widths)
    return f"def forward(self, r: Dict[str, Tensor]) -> List[Tensor]:\n  return [{results}]\n"


def operands(case, kinds, batch=0, steps=None):
    steps = steps if case.history else None
    return {
        f"{name}_{width}": operand(name, Sizes(batch, steps, width, case.depth))
        for name in NAME.findall(case.spelling)
        if name in kinds
        for width in case.widths
    }


def eager(case):
    scope = {"torch": torch, "Tensor": Tensor, "Dict": dict, "List": list}
    exec(source_of(case), scope)
    model = type("Model", (nn.Module,), {"forward": scope["forward"]})().eval()
    for name, weight in operands(case, WEIGHTS).items():
        setattr(model, name, weight)
    return model


def rewrite(case):
    """The rewritten module, and the report."""
    samples = [(operands(case, INPUTS, *sizes),) for sizes in SAMPLES]
    if case.traced:
        model = torch.jit.trace(eager(case), samples[0], strict=False, check_trace=False)
    else:
        model = without_methods(eager(case))
        model.define(source_of(case))
    # That pass would turn the forms in place into plain ones.
    return _rewrite(take(model, samples), False, (), ["drop_in_place"])


def can_be_saved(case):
    """torch cannot load a 4-bit table that it saved."""
    return "nibbles" not in case.spelling


def is_close(actual, expected):
    same_kind = actual.shape == expected.shape and actual.dtype == expected.dtype
    return same_kind and actual.allclose(expected, TOLERANCE, TOLERANCE, equal_nan=True)


def answered(case):
    """The sizes, request and answer of each request that eager torch answers."""
    model = eager(case)
    shapes = HISTORIES if case.history else ()
    if not case.history or len(case.batches) > len(HISTORIES):
        shapes += tuple((batch, 3 if case.history else None) for batch in case.batches)
    for batch, steps in shapes:
        if not case.empty and 0 in (batch, steps):
            continue
        request = operands(case, INPUTS, batch, steps)
        try:
            yield (batch, steps), request, model(request)
        except (RuntimeError, IndexError):
            # Such as a maximum of nothing.
            if batch != 0 and steps != 0:
                raise


def check(case, module):
    requests = list(answered(case))
    for sizes, request, expected in requests:
        try:
            with no_fallback():
                actual = module(request)
            for width, ours, theirs in zip(case.widths, actual, expected, strict=True):
                assert is_close(ours, theirs), f"width {width} differs"
        except Exception as error:
            return f"at batch and steps {sizes}: {str(error).strip()[-300:]}"
    if os.environ.get("RECFUSE_ROWS") == "evaluate":
        return None
    # A path with no row program counts no fallback either, but has torch multiply.
    with torch.autograd.profiler.profile() as profile:
        for _, request, _ in requests:
            module(request)
    is_torchs = any(each.name() == "aten::mul" for each in profile.kineto_results.events())
    return "ran outside its row program" if is_torchs else None


def main(folder):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    # The executor's own optimizations would only take time.
    torch._C._set_graph_executor_optimize(False)
    failed = 0
    for index, case in enumerate(CASES):
        file = folder / f"{index}.pt"
        if problem := check(case, torch.jit.load(file) if can_be_saved(case) else rewrite(case)[0]):
            print(case, problem, flush=True)
            failed += 1
    print(f"{len(CASES) - failed} cases passed with {torch.ops.recfuse.simd()}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
