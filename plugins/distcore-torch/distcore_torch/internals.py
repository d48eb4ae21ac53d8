"""The private parts of torch that the Engine needs, for which torch has no public name.

Each is looked up by name, so a version without it degrades as described.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

#: ``torch.compile`` with its settings bound.
Compiler = Callable[[Callable[..., object]], Callable[..., object]]


def inside_compiled(module: nn.Module) -> tuple[nn.Module, Compiler] | None:
    """For a wrapper from ``torch.compile``, return the wrapped module and its compiler, or else the default one."""
    inner = dict(module.named_children()).get("_orig_mod")
    return None if inner is None else (inner, vars(module).get("dynamo_ctx", torch.compile))


def buffers_of(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    """A module's own buffers, as the mapping that it keeps up to date. ``named_buffers`` is slow for every step."""
    return module._buffers


def has_scripts_forward_hook(module: nn.Module) -> bool:
    """Whether a forward hook of the module comes from other code than ours and FSDP2's."""
    hooks = [inspect.unwrap(hook) for hook in module._forward_hooks.values()]
    origins = [getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks]  # within a partial
    return not all(origin.startswith(("distcore_torch.", "torch.distributed.fsdp.")) for origin in origins)


def version_of(tensor: torch.Tensor) -> int:
    """A count of the operations that have changed the tensor in place."""
    return tensor._version


class GradientHooks(NamedTuple):
    """The tables behind a parameter's ``register_hook`` and ``register_post_accumulate_grad_hook``."""

    before: dict[int, Callable[[torch.Tensor], Any]] | None
    after: dict[int, Callable[[torch.Tensor], Any]] | None


def gradient_hooks_of(tensor: torch.Tensor) -> GradientHooks:
    return GradientHooks(tensor._backward_hooks, tensor._post_accumulate_grad_hooks)


def set_gradient_hooks(tensor: torch.Tensor, hooks: GradientHooks) -> None:
    """The tables themselves are attached, so the handles that the script holds still remove its hooks."""
    tensor._backward_hooks = hooks.before
    if hooks.after is not None:
        tensor._post_accumulate_grad_hooks = hooks.after


def without_wrapper_names(name: str) -> str:
    """A submodule's name, or a pattern of them, once ``torch.compile``'s wrappers are gone."""
    return name.replace("_orig_mod.", "")


def refresh_gradient_types(sharded_modules: Iterable[nn.Module]) -> None:
    """FSDP2 chooses a unit's gradient type once, from the parameters that are trainable at its first forward pass.

    Where this does nothing, thawing a wholly frozen unit that is gathered in bf16 ends in torch's own type error.
    """
    for module in sharded_modules:
        for group in _parameter_groups_of(module):
            getattr(group, "_init_mp_dtypes", lambda: None)()


def collectives_of(sharded_module: object) -> list[object]:
    """The objects that make a unit's all-gathers and reduce-scatters, which a script may have chosen."""
    names = ("_all_gather_comm", "_reduce_scatter_comm")
    return [
        getattr(group, name) for group in _parameter_groups_of(sharded_module) for name in names if hasattr(group, name)
    ]


def _parameter_groups_of(sharded_module: object) -> list[Any]:
    state = getattr(sharded_module, "_get_fsdp_state", lambda: None)()
    return getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]


def make_root(model: nn.Module) -> bool:
    """FSDP2 takes the first unit that is called for the root. Settle that now, and return whether it is a unit.

    Where this does nothing, a script must call the whole model once before it calls a part.
    """
    if not hasattr(type(model), "unshard"):
        return False
    state = getattr(model, "_get_fsdp_state", lambda: None)()
    getattr(state, "_lazy_init", lambda: None)()
    return True


def after_collective(value: object) -> object:
    """Turn the pending output of a tensor-parallel layer into a plain tensor, and leave any other value as it is.

    A compiled graph of torch 2.13 unwraps such an argument outside autograd, which breaks the backward pass.
    """
    is_pending = type(value).__name__ == "AsyncCollectiveTensor"
    return value.clone() if is_pending and isinstance(value, torch.Tensor) else value


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, have ``callback`` called at its end. DDP and FSDP2 rely on the same function."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def copy_shard(tensor: Any) -> None:
    """Give a DTensor a copy of its shard, in place of one that it shares with another."""
    tensor._local_tensor = tensor._local_tensor.clone()
