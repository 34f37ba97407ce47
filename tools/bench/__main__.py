import argparse
import logging
import platform
import warnings
from pathlib import Path

import torch

from tools.bench.models import models, throughput
from tools.bench.regroup import regroup, training
from tools.bench.rewriting import rewriting
from tools.bench.sparse import lookups, small_ops

USUAL = {
    each.__name__: each for each in (models, throughput, regroup, training, small_ops, lookups)
}
SECTIONS = {**USUAL, "rewriting": rewriting}


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.split(": ")[1] for line in lines if "model name" in line), platform.machine())


def main() -> None:
    parser = argparse.ArgumentParser("tools/run bench")
    parser.add_argument(
        "--only", nargs="+", choices=SECTIONS, help="rewriting takes 10 GB, and runs only if named"
    )
    parser.add_argument("--seconds", type=float, default=0.6, help="for each row")
    parser.add_argument("--quick", action="store_true", help="one small case of each section")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(f"{processor()}, {torch.ops.recfuse.simd()} kernels, torch {torch.__version__}")
    for name in options.only or (SECTIONS if options.quick else USUAL):
        SECTIONS[name](options.seconds, options.quick)


main()
