import argparse
import logging
import warnings
from pathlib import Path

import torch

from tools.bench import machine
from tools.bench.compiled import through_compile
from tools.bench.dense import dense
from tools.bench.fields import fields
from tools.bench.histories import histories
from tools.bench.lookups import lookups
from tools.bench.models import models, rankers, throughput
from tools.bench.overheads import overheads
from tools.bench.precision import OTHERS, int8_layers, precision
from tools.bench.public import more_public, public
from tools.bench.quantized import quantized
from tools.bench.regroup import regroup, training
from tools.bench.released import released
from tools.bench.rewriting import rewriting
from tools.bench.routes import exported, python_calls
from tools.bench.scaling import long_histories, many_items
from tools.bench.sequences import ALL_CASES, more_retrieval, retrieval, sequence_rankers
from tools.bench.serving import serving
from tools.bench.settings import Settings
from tools.bench.sparse import small_ops
from tools.models import trained
from tools.models.more_models import MORE_CASES
from tools.models.public_models import CASES
from tools.models.rankers import RANKERS
from tools.models.workloads import WORKLOADS

OF_MODELS = {
    each.__name__: each
    for each in (
        public,
        more_public,
        retrieval,
        more_retrieval,
        sequence_rankers,
        precision,
        rankers,
        histories,
        models,
        throughput,
        serving,
        overheads,
        exported,
        through_compile,
        python_calls,
    )
}
OF_OPS = {
    each.__name__: each
    for each in (
        many_items,
        long_histories,
        dense,
        int8_layers,
        fields,
        regroup,
        training,
        small_ops,
        lookups,
        quantized,
    )
}
USUAL = {**OF_MODELS, **OF_OPS}
QUICK = {**USUAL, "rewriting": rewriting}
SECTIONS = {**QUICK, "released": released}


def main() -> None:
    parser = argparse.ArgumentParser("tools/run bench")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=SECTIONS,
        help="rewriting, which takes 10 GB, and released run only if named",
    )
    parser.add_argument(
        "--against",
        type=Path,
        metavar="PATH",
        help="for released: another checkout, with its own build/",
    )
    parser.add_argument(
        "--models",
        nargs="+",
        default=[],
        choices=list(
            dict.fromkeys(
                [*CASES, *MORE_CASES, *ALL_CASES, *trained.MODELS, *OTHERS, *RANKERS, *WORKLOADS]
            )
        ),
        metavar="NAME",
        help="only the rows of these models: %(choices)s",
    )
    parser.add_argument("--seconds", type=float, default=0.6, help="for each row")
    parser.add_argument(
        "--quick", action="store_true", help="one small case of each section, and no AOTInductor"
    )
    options = parser.parse_args()
    if ("released" in (options.only or ())) != (options.against is not None):
        parser.error("--only released and --against go together")
    if options.against and not (options.against / "build" / "lib" / "librecfuse.so").exists():
        parser.error(f"{options.against} has no build. Run tools/run build there.")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(machine.description())
    by_default = OF_MODELS if options.models else QUICK if options.quick else USUAL
    for name in options.only or by_default:
        SECTIONS[name](Settings(options.seconds, options.quick, options.models, options.against))


main()
