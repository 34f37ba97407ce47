"""A drop-in for TorchRec's KTRegroupAsDict."""

from typing import TYPE_CHECKING, Any, Optional

import torch
from torch import Tensor

from recfuse._library import ops

_DTYPES = {"FP32": torch.float32, "FP16": torch.float16, "BF16": torch.bfloat16}

if TYPE_CHECKING:
    KeyedTensor = Any


def _values_of(keyed_tensors: list["KeyedTensor"]) -> list[Tensor]:
    return [keyed.values() for keyed in keyed_tensors]


def _as_dict(keys: list[str], values: list[Tensor]) -> dict[str, Tensor]:
    return {key: values[i] for i, key in enumerate(keys)}


# A list that FX traces cannot be iterated, so these stay calls.
torch.fx.wrap("_values_of")
torch.fx.wrap("_as_dict")


class RegroupAsDict(torch.nn.Module):
    """Regroups pooled embeddings by key, in one pass, with a backward pass on CPU and CUDA.

        regroup = RegroupAsDict([["f1", "f3"], ["f2"]], ["user", "item"])
        towers = regroup([keyed_tensor_a, keyed_tensor_b])

    The plan is made from the first batch, and later batches must have the same keys and widths.
    Scripted before its first call, it plans from each batch instead. `emb_dtype` casts the inputs;
    it is a torch.dtype or TorchRec's DataType. `multi_device` is accepted and not needed.
    """

    def __init__(self, groups: list[list[str]], keys: list[str], emb_dtype: Any = None, multi_device: bool = False) -> None:
        super().__init__()
        if len(groups) != len(keys):
            raise ValueError(f"got {len(groups)} groups and {len(keys)} keys; give a key for each")
        _bind_keyed_tensor()
        self._groups = groups
        self._keys = keys
        self._dtype: Optional[torch.dtype] = _DTYPES[emb_dtype.name] if hasattr(emb_dtype, "name") else emb_dtype
        self._plan = ""
        self._transposed = False

    def forward(self, keyed_tensors: list["KeyedTensor"]) -> dict[str, Tensor]:
        plan, transposed = self._plan, self._transposed
        if plan == "":
            plan, transposed = self._make_plan(keyed_tensors), keyed_tensors[0].key_dim() == 0
            if not torch.jit.is_scripting():
                self._plan, self._transposed = plan, transposed
        values = _values_of(keyed_tensors)
        if transposed:
            results = torch.ops.recfuse.regroup(plan, [value.t().contiguous() for value in values])
            return _as_dict(self._keys, [result.t().contiguous() for result in results])
        return _as_dict(self._keys, torch.ops.recfuse.regroup(plan, values))

    def _make_plan(self, keyed_tensors: list["KeyedTensor"]) -> str:
        keys = [keyed.keys() for keyed in keyed_tensors]
        widths = [keyed.length_per_key() for keyed in keyed_tensors]
        if torch.jit.is_scripting():
            return str(torch.ops.recfuse.regroup_plan(keys, widths, self._groups, self._dtype))
        else:
            return _plan_now(keys, widths, self._groups, self._dtype)


@torch.compiler.assume_constant_result
def _plan_now(keys: list[list[str]], widths: list[list[int]], groups: list[list[str]], dtype: Optional[torch.dtype]) -> str:
    return str(ops.regroup_plan(keys, widths, groups, dtype))


def _bind_keyed_tensor() -> None:
    """Lets TorchScript resolve the annotations. TorchRec is slow to import, and is optional."""
    from torchrec import KeyedTensor

    globals()["KeyedTensor"] = KeyedTensor
