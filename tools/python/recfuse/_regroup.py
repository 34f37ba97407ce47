"""A drop-in for TorchRec's KTRegroupAsDict."""

from typing import Any, Optional

import torch
from torch import Tensor
from torchrec import KeyedTensor
from torchrec.types import CacheMixin

from recfuse._library import ops

_DTYPES = {"FP32": torch.float32, "FP16": torch.float16, "BF16": torch.bfloat16}


@torch.compiler.assume_constant_result
def _constant_plan(
    keys: list[list[str]],
    widths: list[list[int]],
    groups: list[list[str]],
    dtype: Optional[torch.dtype],
) -> str:
    return str(ops.regroup_plan(keys, widths, groups, dtype))


def _plan_for(
    keyed_tensors: list[KeyedTensor], groups: list[list[str]], dtype: Optional[torch.dtype]
) -> str:
    keys = [keyed.keys() for keyed in keyed_tensors]
    widths = [keyed.length_per_key() for keyed in keyed_tensors]
    if torch.jit.is_scripting():
        return str(torch.ops.recfuse.regroup_plan(keys, widths, groups, dtype))
    else:  # TorchScript does not compile this branch
        return _constant_plan(keys, widths, groups, dtype)


def _regroup(plan: str, keyed_tensors: list[KeyedTensor], keys: list[str]) -> dict[str, Tensor]:
    values = [keyed.values() for keyed in keyed_tensors]
    if keyed_tensors[0].key_dim() == 0:
        results = torch.ops.recfuse.regroup(plan, [value.t().contiguous() for value in values])
        return {key: results[i].t().contiguous() for i, key in enumerate(keys)}
    results = torch.ops.recfuse.regroup(plan, values)
    return {key: results[i] for i, key in enumerate(keys)}


# FX cannot iterate or branch on what it traces, so these stay calls.
torch.fx.wrap("_plan_for")
torch.fx.wrap("_regroup")


class RegroupAsDict(torch.nn.Module, CacheMixin):  # type: ignore[misc]
    """Regroups pooled embeddings by key, in one pass, with a backward pass on CPU and CUDA.

        regroup = RegroupAsDict([["f1", "f3"], ["f2"]], ["user", "item"])
        towers = regroup([keyed_tensor_a, keyed_tensor_b])

    The plan is made from the first batch, and later batches must have the same keys and widths.
    Scripted or traced before its first call, it plans from each batch instead. `emb_dtype` casts the inputs;
    it is a torch.dtype or TorchRec's DataType. `multi_device` is accepted and not needed.
    """

    def __init__(
        self,
        groups: list[list[str]],
        keys: list[str],
        emb_dtype: Any = None,
        multi_device: bool = False,
    ) -> None:
        super().__init__()
        if len(groups) != len(keys):
            raise ValueError(f"got {len(groups)} groups and {len(keys)} keys; give a key for each")
        self._groups = groups
        self._keys = keys
        self._dtype: Optional[torch.dtype] = (
            _DTYPES[emb_dtype.name] if hasattr(emb_dtype, "name") else emb_dtype
        )
        self._plan = ""

    def forward(self, keyed_tensors: list[KeyedTensor]) -> dict[str, Tensor]:
        plan = self._plan
        if plan == "":
            plan = _plan_for(keyed_tensors, self._groups, self._dtype)
            if not torch.jit.is_scripting():
                self._plan = plan if isinstance(plan, str) else ""  # under FX it is a proxy
        return _regroup(plan, keyed_tensors, self._keys)

    def clear_cache(self) -> None:
        """TorchRec calls this after sharding, which reorders the keys."""
        self._plan = ""
