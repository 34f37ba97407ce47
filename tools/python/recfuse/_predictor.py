import json
from typing import Any

import torch

from recfuse._arguments import Model, Requests, native_model, native_requests, native_value


class Predictor:
    """Serves one model to many threads; calls release the GIL.

    It rewrites the model if need be, unless `rewrite` is false. `engine` is "static" for Static
    Runtime, "interpreter", or "auto" for the first where that is safe.
    """

    def __init__(
        self,
        model: Model,
        example_inputs: Requests | None = None,
        *,
        device: str = "cpu",
        engine: str = "auto",
        rewrite: bool = True,
    ) -> None:
        options = json.dumps({"device": str(device), "engine": engine, "rewrite": rewrite})
        self._native = torch.classes.recfuse_tools.Predictor(
            native_model(model), native_requests(example_inputs), options
        )

    def __call__(self, *arguments: Any) -> Any:
        return self._native.run(native_value(arguments))

    @property
    def engine(self) -> str:
        """Either "Static Runtime", or "interpreter: " and the reason."""
        return str(self._native.engine_note())

    def time(self, *arguments: Any, calls: int) -> list[float]:
        """The microseconds of each of `calls` calls, measured in C++."""
        return list(self._native.time(native_value(arguments), calls))

    def allocations(self, *arguments: Any) -> tuple[int, int]:
        """How often one call allocates tensor memory, and the most bytes that it holds at once."""
        count, peak_bytes = self._native.allocations(native_value(arguments))
        return count, peak_bytes
