"""Find the parts of a model that are worth sharding or compiling one by one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from torch import nn


def repeated_blocks(
    parent: nn.Module, is_suitable: Callable[[nn.Module], bool], excluding: Collection[object] = ()
) -> list[nn.Module]:
    """The outermost children of a ``ModuleList`` or ``Sequential`` that have parameters and can be called."""
    blocks = []
    for child in parent.children():
        is_block = isinstance(parent, nn.ModuleList | nn.Sequential) and _has_forward(child)
        if is_block and list(child.parameters()) and is_suitable(child):
            blocks.append(child)
        elif not any(child is excluded for excluded in excluding):  # a torchmetrics Metric's == returns a Metric
            blocks += repeated_blocks(child, is_suitable, excluding)
    return blocks


def callable_modules(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """These modules, with each container that has no ``forward`` replaced by its contents."""
    found = []
    for module in modules:
        if _has_forward(module):
            found.append(module)
        else:
            found += callable_modules(module.children())
    return found


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward
