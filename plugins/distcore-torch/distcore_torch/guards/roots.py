"""Gather the parameters that FSDP2 leaves to a model's root, for code that calls a part of the model.

``generate`` does: it calls T5's encoder, and the transformer inside a PEFT model, and never the root.
"""

from __future__ import annotations

from typing import Any

from torch import nn

from distcore_torch import internals


def gather(model: nn.Module) -> bool:
    """Return whether this has gathered anything, which is then a collective."""
    root: Any = model
    if not internals.make_root(model):
        return False
    before = list(map(id, model.parameters()))
    root.unshard()
    return before != list(map(id, model.parameters()))


def release(model: nn.Module) -> None:
    root: Any = model
    root.reshard()
