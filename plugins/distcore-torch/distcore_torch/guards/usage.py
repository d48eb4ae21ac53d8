"""Record which parameters a rank's backward passes reach.

DDP and FSDP2 leave zeros in a parameter that no rank has used. One plain process leaves None there, so that weight
decay and momentum skip the parameter, and a job must do the same.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch.utils.hooks import RemovableHandle


class GradientLog:
    """The parameters that backward passes have reached, by their index in ``model.parameters()``."""

    def __init__(self) -> None:
        self._in_this_pass: set[int] = set()
        self._in_earlier_passes: set[int] = set()
        self._hooks: list[RemovableHandle] = []

    def watch(self, index: int, tensor: torch.Tensor) -> None:
        """``tensor`` is the parameter, or what stands for it in the forward pass. It may be frozen for now."""
        if tensor.is_floating_point() or tensor.is_complex():
            note = self._in_this_pass.add
            with thawed([tensor]):
                self._hooks.append(tensor.register_post_accumulate_grad_hook(lambda _: note(index)))

    def __getstate__(self) -> dict[str, object]:
        """A data loader's worker may be sent a copy of everything that the loop holds, but a hook cannot be pickled."""
        return vars(self) | {"_hooks": []}

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def end_pass(self) -> set[int]:
        """Return the parameters that the last backward pass has reached."""
        reached = set(self._in_this_pass)
        self._in_earlier_passes |= reached
        self._in_this_pass.clear()
        return reached

    def discard_pass(self) -> None:
        self._in_this_pass.clear()

    def take(self) -> set[int]:
        """Return the parameters that any pass has reached since the last call."""
        self.end_pass()
        reached = self._in_earlier_passes
        self._in_earlier_passes = set()
        return reached


@contextmanager
def thawed(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    frozen = [tensor.requires_grad_(True) for tensor in tensors if not tensor.requires_grad]
    try:
        yield
    finally:
        for tensor in frozen:
            tensor.requires_grad_(False)
