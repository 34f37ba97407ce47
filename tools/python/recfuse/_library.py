"""Loads the native libraries."""

from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

import torch

from recfuse_command import check_torch, native_root


def serving_library_path() -> Path:
    """librecfuse.so: all that a process needs to run a rewritten model."""
    return native_root() / "lib" / "librecfuse.so"


def fb_library_path() -> Path:
    """librecfuse_fb.so: the unfused fb:: ops. Load it only where nothing else defines them."""
    return native_root() / "lib" / "librecfuse_fb.so"


def cmake_prefix_path() -> Path:
    """For CMAKE_PREFIX_PATH, so that find_package(recfuse) finds the installed package."""
    return native_root()


def fallbacks() -> dict[str, int]:
    """How often a row program in this process has left a request to torch, by reason."""
    return dict(ops.fallbacks())


def _extension(name: str) -> ModuleType | None:
    """None if the build had no headers for this Python."""
    spec = PathFinder.find_spec(name, [str(native_root() / "lib")])
    if spec is None or spec.loader is None:
        return None
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


check_torch(torch.__version__)
torch.ops.load_library(str(serving_library_path()))
torch.ops.load_library(str(native_root() / "lib" / "librecfuse_tools.so"))
ops = torch.ops.recfuse
tools = torch.ops.recfuse_tools
quick_call = _extension("recfuse_quick_call")
