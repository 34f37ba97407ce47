"""Packs a request for a model of `recfuse deploy --packed`. It needs NumPy, and pack.json."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

LAYOUT = Path(__file__).with_name("pack.json")


@cache
def _read(layout: str | Path) -> tuple[int, list[tuple[str, np.dtype[Any], int, str]]]:
    saved = json.loads(Path(layout).read_bytes())
    return saved["checksum"], [
        (each["name"], np.dtype(each["dtype"]), each["rank"], f"packed_{each['dtype']}")
        for each in saved["inputs"]
    ]


def pack(
    request: Mapping[str, NDArray[Any]], layout: str | Path = LAYOUT
) -> dict[str, NDArray[Any]]:
    """Takes an array for each named input, and returns the arrays to send, by their names."""
    checksum, inputs = _read(layout)
    head = [checksum]
    packs: dict[str, list[Any]] = {"packed_int64": [None]}
    for name, dtype, rank, place in inputs:
        array = request.get(name)
        if not isinstance(array, np.ndarray) or array.dtype != dtype or array.ndim != rank:
            raise ValueError(f"the input {name!r} must be a {rank}-D array of {dtype}")
        head += array.shape
        packs.setdefault(place, []).append(array.ravel())
    if len(request) > len(inputs):
        unknown = set(request) - {name for name, *_ in inputs}
        raise ValueError(f"the model has no inputs {sorted(unknown)}")
    packs["packed_int64"][0] = np.array(head, np.int64)
    return {place: np.concatenate(arrays) for place, arrays in packs.items()}
