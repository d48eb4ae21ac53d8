"""Under context parallelism, let ``causal_lm_loss`` take a decoder's last states without their being joined."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

from distcore_torch import internals
from distcore_torch.sequences import TokenSplit


class LastStates:
    """The loss needs only this rank's tokens, but a decoder's last lines, or a script's hook, may need whole rows.

    So they are joined until a call has shown that the decoder returns them untouched.

    Args:
        group: The ranks that share the tokens.
        modules: Those whose forward hooks would see the states: the decoder and its last norm.
    """

    def __init__(self, group: dist.ProcessGroup, modules: Sequence[nn.Module]) -> None:
        self.group = group
        self._modules = weakref.WeakSet(modules)
        self._is_for_loss = False
        self._pass_untouched = False
        #: In a call for the loss, what was given to the decoder, its version, and its split if it was not joined.
        self._given: tuple[torch.Tensor, int, TokenSplit | None] | None = None

    @contextmanager
    def for_loss(self) -> Iterator[None]:
        """The context for a call of the model in which ``split_of`` is asked about its decoder's output."""
        is_watched = any(map(internals.has_scripts_forward_hook, self._modules))
        self._is_for_loss = not (is_watched or torch.is_inference_mode_enabled())  # whose tensors have no version
        try:
            yield
        finally:
            self._is_for_loss = False
            self._given = None

    def join(self, own: torch.Tensor, split: TokenSplit) -> torch.Tensor:
        """What the decoder is to go on with, after its last norm."""
        stays_split = self._is_for_loss and self._pass_untouched
        states = own if stays_split else split.all_tokens(own)
        if self._is_for_loss:
            self._given = states, internals.version_of(states), split if stays_split else None
        return states

    def split_of(self, output: torch.Tensor) -> TokenSplit | None:
        """How the tokens of the decoder's output are divided; None if it has them all."""
        if self._given is None:
            return None
        states, version, split = self._given
        if split is None:
            self._pass_untouched = output is states and internals.version_of(states) == version
        return split


#: For each Transformers model whose tokens are split.
OF_MODEL: weakref.WeakKeyDictionary[nn.Module, LastStates] = weakref.WeakKeyDictionary()
