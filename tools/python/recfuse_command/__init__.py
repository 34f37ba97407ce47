"""The `recfuse` command, and where the native files are. Importing torch would only slow it."""

import importlib.metadata
import os
import sys
from pathlib import Path


def native_root() -> Path:
    """The folder with bin/ and lib/: inside an installed package, or a checkout's build."""
    package = Path(__file__).parent.with_name("recfuse")
    if (package / "lib").is_dir():
        return package
    return Path(os.environ.get("RECFUSE_BUILD_DIR", package.parents[2] / "build"))


def check_torch(installed: str) -> None:
    """Raises ImportError unless `installed` is the release that the libraries were built for."""
    stamp = native_root() / "lib" / "torch_version.txt"
    if not stamp.exists():
        raise ImportError("recfuse is not built. Run tools/run build, or install it with pip.")
    built_for = stamp.read_text().strip()
    if installed.split("+")[0].split(".dev")[0].split("a")[0] != built_for:
        raise ImportError(
            f"recfuse was built for torch {built_for}, but torch {installed} is installed. "
            f"Install torch=={built_for}, or rebuild recfuse from its source with "
            "pip install --no-build-isolation --no-cache-dir --no-deps --force-reinstall."
        )


def main() -> None:
    try:
        check_torch(importlib.metadata.version("torch"))
    except ImportError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    program = native_root() / "bin" / "recfuse"
    os.environ.setdefault("RECFUSE_PYTHON", sys.executable)
    os.execv(program, [str(program), *sys.argv[1:]])
