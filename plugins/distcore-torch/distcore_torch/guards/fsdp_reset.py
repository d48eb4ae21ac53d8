"""Have FSDP2 forget a pass that an exception has ended. Only its private state allows that in torch 2.11."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule


def forget_pass(root: nn.Module) -> None:
    """A unit that was left in its forward pass would stay gathered, and miss the other ranks' next all-gather."""
    if not isinstance(root, FSDPModule):
        return
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    root_state: Any = root._get_fsdp_state()
    idle = type(root_state._training_state).IDLE
    root_state._comm_ctx.post_forward_order.clear()
    root_state._state_ctx.iter_forward_root = None
    root_state._state_ctx.post_backward_final_callback_queued = False
    for state in root_state._state_ctx.all_states:
        state._training_state = idle
        state._modules_to_run_forward.clear()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for group in filter(None, groups):
            group._training_state = idle
            group._post_forward_indices.clear()
            group._partial_reduce_output = None
            group._all_gather_result = None  # a prefetch
