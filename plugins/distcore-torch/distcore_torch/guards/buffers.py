"""Run a forward pass that must not change any buffer, such as batch normalisation's statistics."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def preserved_buffers(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Restore each module's buffers, and their values, at the end of the block."""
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
