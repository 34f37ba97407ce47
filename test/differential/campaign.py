"""python -m differential.campaign [--programs N] [--first-seed S] [--jobs J]"""

import argparse
import faulthandler
import multiprocessing
import sys
from collections import Counter
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import fbgemm_gpu  # noqa: F401

from differential import rankers
from differential.checks import (
    check,
    check_export,
    check_layer,
    check_ranker,
    check_sequencer,
    load_libraries,
)
from differential.exports import Export
from differential.host import source_of
from differential.layers import Layer
from differential.programs import Program
from differential.routes import check_routes
from differential.sequences import Sequencer

BATCH = 100


def is_layer(seed):
    return seed % 14 == 3


def is_export(seed):
    return seed % 14 == 10


def takes_routes(seed):
    """Few do, since each takes seconds."""
    return seed % 140 == 33


def is_sequencer(seed):
    return seed % 7 == 4


def is_ranker(seed):
    return seed % 7 >= 5


def source_for(seed):
    if is_layer(seed):
        return Layer(seed).source
    if is_export(seed):
        return Export(seed).source
    if is_sequencer(seed):
        return Sequencer(seed).source
    return rankers.Ranker(seed).source if is_ranker(seed) else source_of(Program(seed).body)


def check_or_describe(seed):
    try:
        if takes_routes(seed):
            return check_routes(seed)
        if is_layer(seed):
            return check_layer(seed)
        if is_export(seed):
            return check_export(seed)
        if is_sequencer(seed):
            return check_sequencer(seed)
        return check_ranker(seed) if is_ranker(seed) else check(Program(seed).body, seed)
    except Exception as error:
        return (
            f"seed {seed} fails:\n{source_for(seed)}\n{type(error).__name__}: {str(error)[-1500:]}"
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
                        yield f"seed {seed}, or one that ran beside it, crashes:\n{source_for(seed)}"
                        break
                    yield future.result()
            finally:
                pool.shutdown(cancel_futures=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--sequences", action="store_true", help="only the seeds of those models")
    parser.add_argument("--exports", action="store_true", help="only those with keyed features")
    parser.add_argument("--layers", action="store_true", help="only those in int8 and bfloat16")
    parser.add_argument(
        "--routes", action="store_true", help="only those through export and torch.compile"
    )
    parser.add_argument("--keep-going", action="store_true")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.programs)
    seeds = list(filter(is_sequencer, seeds)) if options.sequences else seeds
    seeds = list(filter(is_export, seeds)) if options.exports else seeds
    seeds = list(filter(is_layer, seeds)) if options.layers else seeds
    seeds = list(filter(takes_routes, seeds)) if options.routes else seeds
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
