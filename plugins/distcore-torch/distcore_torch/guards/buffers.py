"""Run a forward pass that must not change any buffer, such as batch normalisation's statistics."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def preserved_buffers(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Restore each module's buffers, and their values, at the end of the block. A metric's counts are restored too."""
    modules = list(modules)
    counts = [(module, _counts_of(module)) for module in modules if not module._parameters]
    saved = [
        (module, name, buffer, buffer.clone())
        for module in modules
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for module, name, buffer, value in saved:
            buffer.data.copy_(value)  # through `data`, since a backward pass to come checks the buffer's version
            setattr(module, name, buffer)
        for module, values in counts:
            vars(module).update(values)


def _counts_of(module: nn.Module) -> dict[str, object]:
    """Copies of the tensors and lists that a module holds as plain attributes, as a torchmetrics Metric does."""
    counts: dict[str, object] = {}
    for name, value in vars(module).items():
        if isinstance(value, torch.Tensor) and not value.requires_grad:
            counts[name] = value.clone()
        elif isinstance(value, list) and all(map(torch.is_tensor, value)):
            counts[name] = list(value)
    return counts
