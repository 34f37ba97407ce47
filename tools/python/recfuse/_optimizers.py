"""An optimizer with fused=True writes its parameters without torch counting it."""

from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


def _count_writes(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        if group.get("fused"):
            torch.autograd.graph.increment_version(
                [each for each in group["params"] if each.grad is not None]
            )


register_optimizer_step_post_hook(_count_writes)
