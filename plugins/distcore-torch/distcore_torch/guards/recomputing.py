"""Deal with re-entrant activation checkpointing, which runs a backward pass of its own inside the outer one."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch.utils.checkpoint import CheckpointFunction, checkpoint

import distcore


@contextmanager
def without_reentry() -> Iterator[None]:
    """Have a forward pass checkpoint the other way, so that ``torch.autograd.grad`` can differentiate it."""

    def apply(function: Callable[..., object], preserves_generators: bool, *arguments: object) -> object:
        return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=preserves_generators)

    CheckpointFunction.apply = apply  # type: ignore[method-assign]
    try:
        yield
    finally:
        del CheckpointFunction.apply  # it inherits its own


def refuse_second_gradient(error: RuntimeError, names: Sequence[str]) -> None:
    """Explain DDP's error for a parameter that one backward pass has reached twice. ``names`` are DDP's parameters."""
    if "Expected to mark a variable ready only once" not in str(error):
        return
    found = re.search(r"Parameter at index (\d+)", str(error))
    name = names[int(found[1])] if found and int(found[1]) < len(names) else "a parameter"
    raise distcore.DistcoreError(
        f"{name} is used more than once in a loss, at least once under re-entrant checkpointing, and DDP cannot "
        "average such a gradient; pass use_reentrant=False to checkpoint(), or recompute=True to the engine"
    ) from error
