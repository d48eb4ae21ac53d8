"""Call the hooks that a script has registered with ``register_step_post_hook`` once ZeRO's whole update is over.

ZeRO calls ``step`` for each master tensor, and only then overwrites the model's weights. A hook would thus run several
times, read the old weights, and lose its edits.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NoReturn

import torch

import distcore
from distcore_deepspeed.internals.patching import overriding, require

_HOOKS = "_optimizer_step_post_hooks"


class LatePostHooks:
    """The script's hooks on some optimizers. ``is_ours`` tells distcore's own by their handles' ids."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer], is_ours: Callable[[int], bool]) -> None:
        self._optimizers = optimizers
        self._is_ours = is_ours

    @contextmanager
    def held_back(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in self._optimizers:
                ours = OrderedDict(entry for entry in require(optimizer, _HOOKS).items() if self._is_ours(entry[0]))
                stack.enter_context(overriding(optimizer, _HOOKS, ours))
            yield

    def call(self) -> None:
        for optimizer in self._optimizers:
            for hook in [hook for key, hook in require(optimizer, _HOOKS).items() if not self._is_ours(key)]:
                with _hiding_masters(optimizer):
                    hook(optimizer, (optimizer,), {})


@contextmanager
def _hiding_masters(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """By now they have no gradients, and an edit of one would not reach the model."""
    held = [(group, group["params"]) for group in optimizer.param_groups]
    for group, _ in held:
        group["params"] = _Hidden()
    try:
        yield
    finally:
        for group, tensors in held:
            group["params"] = tensors


class _Hidden:
    def __getitem__(self, index: object) -> NoReturn:
        raise distcore.DistcoreError(
            "a hook after the optimizer's step reads param_groups' params, which under ZeRO are flat slices; "
            "use model.parameters()"
        )
