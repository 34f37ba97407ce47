import json
from collections.abc import Callable, Mapping
from typing import Any

import torch

from recfuse._arguments import Requests, native_value
from recfuse._models import Model, take

_MOST_KEY_ORDERS = 64


class Predictor:
    """Serves one model to many threads. Call it as the module; calls release the GIL.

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
        taken = take(model, example_inputs)
        self._native = torch.classes.recfuse_tools.Predictor(taken.model, taken.requests, options)
        self._call = self._native.caller()._get_method("forward")
        self._takes_dict = self._native.takes_dict_of_tensors()
        self._calls_by_keys: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if self._takes_dict and arguments and type(first := arguments[0]) is dict:
            keys = tuple(first)
            if call := self._calls_by_keys.get(keys) or self._call_for(keys):
                return call(*first.values(), *arguments[1:], **named)
        return self._call(*arguments, **named)

    def _call_for(self, keys: tuple[Any, ...]) -> Callable[..., Any] | None:
        if len(self._calls_by_keys) < _MOST_KEY_ORDERS and set(map(type, keys)) == {str}:
            self._calls_by_keys[keys] = self._native.caller_for(list(keys))._get_method("forward")
        return self._calls_by_keys.get(keys)

    def update(
        self, weights: Mapping[str, torch.Tensor], *, rows: Mapping[str, torch.Tensor] | None = None
    ) -> None:
        """Writes new weights, named as in state_dict(), while other threads are served.

        For a name in `rows`, the values are those rows of the weight. Each request sees all of the
        update or none of it. If anything does not fit, this raises and changes nothing.
        """
        rows = rows or {}
        if unknown := rows.keys() - weights.keys():
            raise ValueError(f"got rows but no values for {sorted(unknown)}")
        for name, value in (*weights.items(), *rows.items()):
            if not isinstance(value, torch.Tensor):
                raise TypeError(f"got a {type(value).__name__} for {name!r}; pass a tensor")
        self._native.update(tuple((name, new, rows.get(name)) for name, new in weights.items()))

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
