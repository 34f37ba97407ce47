"""Calls torch.export for an eager module."""

import copy
import inspect
import itertools
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, _patches
from torch.fx.experimental import _config as symbolic_config
from torch.utils import _pytree as pytree

from recfuse._lowering.source import ExportError, bad_arguments, has_type
from recfuse._lowering.taking import Call, gist
from recfuse._structures import Layouts, layout_of, rebuilt, tensors_in


def tensors_of(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def private_copy(model: nn.Module) -> nn.Module:
    """On the same tensors, and in eval mode. Running it leaves the model's attributes as they are."""
    copies = {
        id(each): object.__new__(type(each))
        for each in model.modules()
        if not isinstance(each, torch.jit.ScriptModule)
    }

    def own(value: Any) -> Any:
        if isinstance(value, MethodType) and id(value.__self__) in copies:
            return MethodType(value.__func__, copies[id(value.__self__)])
        if type(value) in (dict, OrderedDict):
            return type(value)((key, own(item)) for key, item in value.items())
        return list(map(own, value)) if type(value) is list else copies.get(id(value), value)

    for each in model.modules():
        if id(each) in copies:
            vars(copies[id(each)]).update(own(dict(vars(each))))
    return own(model).eval() if model.training else own(model)


class Flat(nn.Module):
    """The model, with a dict of tensors for each argument or result that TorchScript cannot type."""

    PREFIX = "model."

    def __init__(self, model: nn.Module, example: Call) -> None:
        super().__init__()
        self._given, self.training = [model], False
        self.reset()
        names = _names_of(model, len(example[0]))
        if len(names) < len(example[0]):
            raise ExportError(
                f"a sample has {len(example[0])} arguments, but forward takes {names}"
            )
        given = dict(zip(names, example[0], strict=True)) | example[1]
        try:
            layouts = {name: layout_of(each) for name, each in given.items() if not has_type(each)}
        except TypeError as error:
            raise bad_arguments(error) from error
        declared = inspect.signature(model.forward).parameters
        defaults = {
            name: value
            for name, value in given.items()
            if name in declared
            and isinstance(value, bool | int | float | str | None)
            and value is declared[name].default
        }
        self.layouts = Layouts(list(given), layouts, defaults=defaults)
        self.positional = len(names)
        # Export takes the names of the arguments from here.
        parameters = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in given
        ]

        def forward(*arguments: Any) -> Any:
            return self._call(dict(zip(given, arguments, strict=True)))

        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward

    def reset(self) -> None:
        """Undoes what a call has assigned."""
        self.model = private_copy(self._given[0])

    def arguments_for(self, call: Call) -> tuple[Any, ...]:
        named = [
            call[1][name] for name in self.layouts.parameters[len(call[0]) :] if name in call[1]
        ]
        return self.layouts.flat_arguments((*call[0], *named))

    def _call(self, given: dict[str, Any]) -> Any:
        for name, layout in self.layouts.arguments.items():
            given[name] = rebuilt(layout, given[name])
        items = list(given.items())
        result = self.model(
            *(value for _, value in items[: self.positional]), **dict(items[self.positional :])
        )
        if has_type(result):
            return result
        self.layouts.result = layout_of(result)
        return tensors_in(self.layouts.result, result, "the result")


def _names_of(model: nn.Module, count: int) -> list[str]:
    names: list[str] = []
    for each in inspect.signature(model.forward).parameters.values():
        names += (
            [f"{each.name}_{i}" for i in range(count)]
            if each.kind == each.VAR_POSITIONAL
            else [each.name]
        )
    return names[:count]


@contextmanager
def _padding_as_in_eager(encoder: nn.TransformerEncoder) -> Iterator[None]:
    """Outside of export, it leaves zeros for padding, as long as that is at the end of each row."""
    paddings: list[Tensor | None] = []

    def note(_: nn.Module, arguments: Any, named: Any) -> None:
        given = inspect.signature(encoder.forward).bind(*arguments, **named).arguments
        is_nested = (
            given.get("mask") is None and given["src"].dim() == 3 and not encoder.layers[0].training
        )
        paddings[:] = [given.get("src_key_padding_mask") if is_nested else None]

    def clear(_: nn.Module, arguments: Any, output: Tensor) -> Tensor:
        if not paddings or (padding := paddings.pop()) is None:
            return output
        padding = padding != 0
        # Without any hole in the batch, which is how torch decides.
        is_at_end = (padding.long().cummax(1)[0] == padding.long()).all()
        return output.masked_fill((padding & is_at_end).unsqueeze(2), 0)

    with (
        encoder.register_forward_pre_hook(note, with_kwargs=True),
        encoder.layers[-1].register_forward_hook(clear),
    ):
        yield


def _symbolic_len(value: Any) -> Any:
    return value.size(0) if isinstance(value, Tensor) and value.dim() > 0 else len(value)


def _globals_of(module: nn.Module) -> dict[str, Any]:
    is_library = type(module).__module__.startswith(("torch.", "recfuse."))
    return {} if is_library else getattr(inspect.unwrap(module.forward), "__globals__", {})


def export(model: Flat, example: tuple[Any, ...], dynamic: Any) -> ExportedProgram:
    """dynamic(i, d) tells whether dimension d of tensor i should be."""
    # Export would take two inputs that are one tensor to be so always.
    arguments = pytree.tree_map_only(Tensor, Tensor.clone, example)
    numbers = itertools.count()
    model.reset()

    def shape_of(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return None
        i = next(numbers)
        return {d: Dim.AUTO for d in range(leaf.dim()) if dynamic(i, d)}

    with ExitStack() as stack:
        # By default it takes each size to be over 1, and a branch on that leaves no check.
        stack.enter_context(symbolic_config.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
        # Without these it fixes the length of a history.
        stack.enter_context(_patches.register_gru_while_loop_decomposition())
        stack.enter_context(_patches.register_lstm_while_loop_decomposition())
        for each in model.modules():
            if (
                isinstance(each, nn.TransformerEncoder)
                and getattr(each, "use_nested_tensor", False)
                and torch.backends.mha.get_fastpath_enabled()
            ):
                stack.enter_context(_padding_as_in_eager(each))
        # Python's own len() would make a number of the batch.
        for scope in {id(scope): scope for scope in map(_globals_of, model.modules())}.values():
            if "len" not in scope:
                scope["len"] = _symbolic_len
                stack.callback(scope.pop, "len")
        stack.enter_context(torch.no_grad())
        return torch.export.export(
            model, arguments, dynamic_shapes=pytree.tree_map(shape_of, arguments)
        )


def general_export(
    model: Flat, example: tuple[Any, ...], samples: list[tuple[Any, ...]]
) -> ExportedProgram:
    """With every size dynamic that can be."""
    # Slices of a dynamic width leave a check each, or cannot be exported at all.
    try:
        program = export(model, example, lambda i, d: True)
        if not any("min(" in text for text in getattr(program, "_guards_code", [])):
            return program
    except Exception:  # the second try tells the cause
        pass
    shapes = [[each.shape for each in tensors_of(sample)] for sample in samples]

    def varies(i: int, d: int) -> bool:
        return d == 0 or len({each[i][d : d + 1] for each in shapes if i < len(each)}) > 1

    try:
        return export(model, example, varies)
    except Exception as error:
        cure = (
            "torch.jit.trace gives the right answers to the samples, so pass its result"
            if _traces(model, example, samples)
            else "Script it yourself"
        )
        raise ExportError(
            f"torch.export cannot export the model: {gist(error)}. {cure}, "
            'or use torch.compile(model, backend="recfuse").'
        ) from error


@torch.no_grad()
def _traces(model: Flat, example: tuple[Any, ...], samples: list[tuple[Any, ...]]) -> bool:
    try:
        own = copy.deepcopy(model.model)
        with warnings.catch_warnings(), torch.random.fork_rng([]):
            warnings.simplefilter("ignore")
            traced = torch.jit.trace(
                copy.deepcopy(own), copy.deepcopy(example), strict=False, check_trace=False
            )
            for sample in samples:
                torch.testing.assert_close(
                    traced(*copy.deepcopy(sample)), own(*copy.deepcopy(sample))
                )
    except Exception:
        return False
    return True
