"""The options `precision` and `tolerance`."""

import math
import warnings
from typing import Any

import torch

Precision = str | torch.dtype


def precision_options(precision: Precision, tolerance: float | None) -> dict[str, object]:
    if tolerance is not None and not math.isfinite(tolerance):
        raise ValueError(f"the tolerance is {tolerance}. It must be a finite number.")
    return {
        "precision": str(precision).removeprefix("torch."),
        "tolerance": None if tolerance is None else float(tolerance),
    }


def warn_of_precision(report: dict[str, Any]) -> None:
    """If no layer took it, or too few rows checked it."""
    for remark in report["remarks"]:
        if remark["pass"] == "precision" and not remark["applied"]:
            warnings.warn(f"recfuse: {remark['message']}", stacklevel=3)
