import json
from collections.abc import Mapping
from typing import Any

import torch

from recfuse._arguments import Model, Requests, native_model, native_requests, native_value

_ONLY_TENSORS = {torch.Tensor}
_MOST_KEY_ORDERS = 64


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
        self._run, self._run_dict = self._native.run, self._native.run_dict
        self._key_numbers: dict[tuple[str, ...], int] = {}

    def __call__(self, *arguments: Any) -> Any:
        if arguments and type(first := arguments[0]) is dict:
            keys, values = tuple(first), list(first.values())
            number = self._key_numbers.get(keys, None) or self._number_of(keys)
            if number and set(map(type, values)) == _ONLY_TENSORS:
                others = native_value(arguments[1:]) if len(arguments) > 1 else None
                return self._run_dict(number - 1, values, others)
        return self._run(native_value(arguments))

    def _number_of(self, keys: tuple[Any, ...]) -> int:
        """From 1, or 0 if these keys get none."""
        if len(self._key_numbers) < _MOST_KEY_ORDERS and set(map(type, keys)) == {str}:
            self._key_numbers[keys] = self._native.add_keys(list(keys)) + 1
        return self._key_numbers.get(keys, 0)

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
