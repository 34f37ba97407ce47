"""Makes TorchScript recommendation models serve faster, with the same answers.

Importing the package loads the ops, so that torch.jit.load can read a rewritten model.
"""

from recfuse import _fakes as _fakes
from recfuse._library import cmake_prefix_path, fb_library_path, serving_library_path
from recfuse._predictor import Predictor
from recfuse._regroup import RegroupAsDict
from recfuse._rewrite import MismatchError, explain, optimize, profile, verify

__all__ = [
    "MismatchError",
    "Predictor",
    "RegroupAsDict",
    "cmake_prefix_path",
    "explain",
    "fb_library_path",
    "optimize",
    "profile",
    "serving_library_path",
    "verify",
]
