"""The private parts of torch that the Engine needs, for which torch has no public name.

Each is looked up by name, so a version without it degrades as described.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import nn

#: ``torch.compile`` with its settings bound.
Compiler = Callable[[Callable[..., object]], Callable[..., object]]


def inside_compiled(module: nn.Module) -> tuple[nn.Module, Compiler] | None:
    """For a wrapper from ``torch.compile``, return the wrapped module and its compiler, or else the default one."""
    inner = dict(module.named_children()).get("_orig_mod")
    return None if inner is None else (inner, vars(module).get("dynamo_ctx", torch.compile))


def without_wrapper_names(name: str) -> str:
    """A submodule's name, or a pattern of them, once ``torch.compile``'s wrappers are gone."""
    return name.replace("_orig_mod.", "")


def refresh_gradient_types(sharded_modules: Iterable[nn.Module]) -> None:
    """FSDP2 chooses a unit's gradient type once, from the parameters that are trainable at its first forward pass.

    Where this does nothing, thawing a wholly frozen unit that is gathered in bf16 ends in torch's own type error.
    """
    for module in sharded_modules:
        state = getattr(module, "_get_fsdp_state", lambda: None)()
        for group in getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]:
            getattr(group, "_init_mp_dtypes", lambda: None)()


def after_collective(value: object) -> object:
    """Turn the pending output of a tensor-parallel layer into a plain tensor, and leave any other value as it is.

    A compiled graph of torch 2.13 unwraps such an argument outside autograd, which breaks the backward pass.
    """
    is_pending = type(value).__name__ == "AsyncCollectiveTensor"
    return value.clone() if is_pending and isinstance(value, torch.Tensor) else value
