"""For the command: python -m recfuse._lowering MODEL.pt2 MODEL.pt SAMPLES.pt [LIBRARY]...

On a refusal the status is 2, and MODEL.pt holds the reason.
"""

import sys
import warnings
from pathlib import Path

import torch

from recfuse._lowering.source import ExportError, ExportWarning
from recfuse._lowering.taking import from_file


def main(exported: str, model: str, samples: str, *libraries: str) -> int:
    for library in libraries:
        torch.ops.load_library(library)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", ExportWarning)
            lowered = from_file(exported)
            Path(model).write_bytes(lowered.module.save_to_buffer(_extra_files=lowered.extra_files))
    except ExportError as error:
        Path(model).write_text(str(error))
        return 2
    if lowered.samples:
        with open(samples, "wb") as file:
            torch.save(lowered.samples, file)
    for warning in caught:
        print(f"recfuse: {exported}: {warning.message}", file=sys.stderr)
    return 0


sys.exit(main(*sys.argv[1:]))
