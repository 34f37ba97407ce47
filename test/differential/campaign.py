"""python -m differential.campaign [--programs N] [--first-seed S] [--jobs J]"""

import argparse
import faulthandler
import functools
import io
import multiprocessing
import random
import sys
import warnings
from collections import Counter
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from copy import deepcopy

import fbgemm_gpu  # noqa: F401
import torch

import recfuse
from differential.host import compile_program, make_request, odd_requests, source_of
from differential.programs import Program
from support.answers import assert_equal, assert_same_outcome, run

BATCH = 100
# enable_out_variant, optimize_memory, manage_output_tensors
PLANNERS = [(False, False, False), (True, False, False), (True, True, False), (True, True, True)]


def load_libraries():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.ops.load_library(str(recfuse.fb_library_path()))
    torch.ops.load_library(str(recfuse.fb_library_path().with_name("librecfuse_testing.so")))


def saved(module):
    buffer = io.BytesIO()
    torch.jit.save(module, buffer)
    return buffer.getvalue()


def compare(model, requests, expected):
    """Also checks that no later request disturbs an earlier result."""
    outcomes = []
    for request, wanted in zip(requests, expected, strict=True):
        outcome = run(model, request)
        assert_same_outcome(outcome, wanted)
        outcomes.append((outcome.result, wanted.result))
    for result, wanted in outcomes:
        assert_equal(result, wanted)


def compare_writes(original, module, requests):
    """A call from Python copies dicts and objects, and so hides what the model stores in them."""
    try:
        differences = recfuse.verify(original, module, requests, exact=True)["differences"]
    except RuntimeError as error:
        if "every request raises" not in str(error):
            raise
    else:
        assert not differences, differences


def check(body, seed):
    """Returns the passes that fired, and how many requests raised. Asserts the same answers."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    original = compile_program(body)
    sizes = [make_request(batch) for batch in (2, 23, 1)]
    requests = sizes + odd_requests(rng, body)
    samples = [make_request(batch) for batch in rng.choice([(), (3,), (3, 4), (4, 1)])]
    options = {"stock_ops": seed % 10 == 9, "passes": (), "skip": ()}
    module, report = recfuse._rewrite._rewrite(original, samples, **options)
    file = saved(module)

    def load():
        return torch.jit.load(io.BytesIO(file))

    # Each engine must start from the saved state, if the program changes it.
    has_state = any(f"self.{name}" in body for name in ("history", "counter", "warning"))
    fresh = load if has_state else functools.cache(load)

    # torch's default executor drops dead code, and its errors, before its first run. Its other
    # optimizations only take time here.
    torch._C._jit_pass_inline(original.graph)
    torch._C._jit_pass_constant_propagation_immutable_types(original.graph)
    torch._C._jit_pass_dce_graph(original.graph)
    if "given" in body or '"] = ' in body:
        compare_writes(original, load(), requests)
    with torch.jit.optimized_execution(False):
        expected = [deepcopy(run(original, request)) for request in requests]
    # Without an op of ours, Static Runtime cannot call the counter.
    for planner in [] if "prim::CallMethod" in report["after"] else PLANNERS:
        static = torch.classes.recfuse_testing.StaticModel(fresh()._c, *planner)
        compare(lambda *arguments, static=static: static.run(arguments), sizes, expected[:3])
    compare(recfuse.Predictor(fresh()), requests, expected)
    compare(fresh(), requests, expected)
    fired = {remark["pass"] for remark in report["remarks"] if remark["applied"]}
    return fired, sum(outcome.error is not None for outcome in expected), len(requests)


def check_or_describe(seed):
    body = Program(seed).body
    try:
        return check(body, seed)
    except Exception as error:
        return (
            f"seed {seed} fails:\n{source_of(body)}\n{type(error).__name__}: {str(error)[-1500:]}"
        )


def outcomes_of(seeds, jobs):
    """In worker processes, so that a crash names its seeds, and what torch leaks is returned."""
    for first in range(0, len(seeds), BATCH):
        batch = seeds[first : first + BATCH]
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
            futures = [pool.submit(check_or_describe, seed) for seed in batch]
            try:
                for seed, future in zip(batch, futures, strict=True):
                    if isinstance(future.exception(), BrokenProcessPool):
                        yield f"seed {seed}, or one that ran beside it, crashes:\n{source_of(Program(seed).body)}"
                        break
                    yield future.result()
            finally:
                pool.shutdown(cancel_futures=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--keep-going", action="store_true")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.programs)
    faulthandler.enable()
    load_libraries()
    fired, totals = Counter(), Counter()
    for outcome in outcomes_of(seeds, options.jobs):
        if isinstance(outcome, str):
            print(outcome, flush=True)
            totals["failed"] += 1
            if not options.keep_going:
                return 1
            continue
        fired.update(outcome[0])
        totals.update(passed=1, raised=outcome[1], requests=outcome[2])
    for name, count in sorted(fired.items()):
        print(f"{name:<24}fired in {count / len(seeds):6.1%}")
    print(f"{totals['raised']} of {totals['requests']} requests raised, in both models")
    print(f"{totals['passed']} passed, {totals['failed']} failed")
    return 1 if totals["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
