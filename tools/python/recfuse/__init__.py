"""Makes PyTorch recommendation models serve faster, with the same answers.

Importing the package loads the ops, so that torch.jit.load can read a rewritten model.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from recfuse import _fakes as _fakes
from recfuse import _optimizers as _optimizers
from recfuse._library import cmake_prefix_path, fallbacks, fb_library_path, serving_library_path
from recfuse._lowering.source import ExportError, ExportWarning
from recfuse._predictor import Predictor
from recfuse._rewrite import MismatchError, explain, optimize, profile, verify
from recfuse._watching import counters, tables

if TYPE_CHECKING:
    from recfuse._regroup import RegroupAsDict

__all__ = [
    "ExportError",
    "ExportWarning",
    "MismatchError",
    "Predictor",
    "cmake_prefix_path",
    "counters",
    "explain",
    "fallbacks",
    "fb_library_path",
    "optimize",
    "profile",
    "serving_library_path",
    "tables",
    "verify",
]
# TorchRec is optional, and slow to import.
if find_spec("torchrec"):
    __all__ += ["RegroupAsDict"]


def __getattr__(name: str) -> object:
    if name != "RegroupAsDict":
        raise AttributeError(f"module 'recfuse' has no attribute {name!r}")
    from recfuse._regroup import RegroupAsDict

    return RegroupAsDict
