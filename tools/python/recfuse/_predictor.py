import json
import re
import threading
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from recfuse._arguments import Requests, native_value
from recfuse._library import quick_call
from recfuse._lowering.source import ExportWarning
from recfuse._models import Model, take
from recfuse._precision import Precision, precision_options, warn_of_precision
from recfuse._structures import REFUSAL, Layouts

# By a check of the lowered model, or by torch for arguments that the samples did not have.
_REFUSED = re.compile(rf"{REFUSAL}.*\s*\Z|\A(forward\(\)|Unknown keyword argument).*")


class Predictor:
    """Serves one model to many threads. Call it as the module; calls release the GIL.

    It rewrites the model if need be, unless `rewrite` is false. `engine` is "static" for Static
    Runtime, "interpreter", or "auto" for the first where that is safe. `precision` and
    `tolerance` are those of optimize().
    """

    def __init__(
        self,
        model: Model,
        example_inputs: Requests | None = None,
        *,
        device: str = "cpu",
        engine: str = "auto",
        rewrite: bool = True,
        precision: Precision = "float32",
        tolerance: float | None = None,
    ) -> None:
        rounding = precision_options(precision, tolerance)
        options = json.dumps(
            {"device": str(device), "engine": engine, "rewrite": rewrite, **rounding}
        )
        taken = take(model, example_inputs)
        self._native = torch.classes.recfuse_tools.Predictor(taken.model, taken.requests, options)
        warn_of_precision(self.report)
        general = self._native.caller()._get_method("forward")
        self._call = (
            quick_call.bind(self._native.exact_caller()._get_method("forward"), general)
            if quick_call
            else lambda arguments, named: general(*arguments, **named)
        )
        self._layouts = Layouts.in_files(taken.extra_files)
        if self._layouts:
            flat = self._call
            structured = self._layouts.around(lambda *arguments, **named: flat(arguments, named))
            self._call = lambda arguments, named: structured(*arguments, **named)
        self._original = taken.original if torch.device(device).type == "cpu" else None
        self._updating = threading.Lock()

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        try:
            return self._call(arguments, named)
        except (RuntimeError, torch.jit.Error) as error:
            if self._original is None or not (cause := _REFUSED.search(str(error))):
                raise
        warnings.warn(
            f"recfuse: the eager model answers, since {cause[0].strip()}",
            ExportWarning,
            stacklevel=2,
        )
        with self._updating, torch.inference_mode():
            return self._original(*arguments, **named)

    def update(
        self, weights: Mapping[str, torch.Tensor], *, rows: Mapping[str, torch.Tensor] | None = None
    ) -> None:
        """Writes new weights, named as in state_dict(), while other threads are served.

        A table also goes by its name in tables(), or by a feature that reads it. A quantized one
        takes floats. For a name in `rows`, the values are those rows of the weight. Each request sees
        all of the update or none of it. If anything does not fit, this raises and changes nothing.
        """
        rows = rows or {}
        if unknown := rows.keys() - weights.keys():
            raise ValueError(f"got rows but no values for {sorted(unknown)}")
        for name, value in (*weights.items(), *rows.items()):
            if not isinstance(value, torch.Tensor):
                raise TypeError(f"got a {type(value).__name__} for {name!r}; pass a tensor")
        with self._updating:
            self._native.update(tuple((name, new, rows.get(name)) for name, new in weights.items()))

    def tables(self) -> list[dict[str, Any]]:
        """The name, rows, width, dtype and features of each table."""
        return list(json.loads(self._native.tables()))

    def counters(self) -> dict[str, Any]:
        """Counts of "requests" and "updates", the "held_seconds" for which updates held requests
        back, and by reason: "errors", "misses" of the guard and "fallbacks" to torch."""
        counted = dict(json.loads(self._native.counters()))
        # To the native predictor, what the eager model answered was an error.
        for reason in [
            each for each in counted["errors"] if self._original is not None and REFUSAL in each
        ]:
            counted["misses"][f"the eager model answers: {reason}"] = counted["errors"].pop(reason)
        return counted

    @property
    def engine(self) -> str:
        """Either "Static Runtime", or "interpreter: " and the reason."""
        return str(self._native.engine_note())

    @property
    def report(self) -> dict[str, Any]:
        """As explain() gives it. It is empty unless the predictor rewrote the model itself."""
        return dict(json.loads(self._native.report()))

    def time(self, *arguments: Any, calls: int) -> list[float]:
        """The microseconds of each of `calls` calls, measured in C++."""
        return list(self._native.time(self._native_request(arguments), calls))

    def allocations(self, *arguments: Any) -> tuple[int, int]:
        """How often one call allocates tensor memory, and the most bytes that it holds at once."""
        count, peak_bytes = self._native.allocations(self._native_request(arguments))
        return count, peak_bytes

    def _native_request(self, arguments: tuple[Any, ...]) -> Any:
        return native_value(self._layouts.flat_arguments(arguments) if self._layouts else arguments)
