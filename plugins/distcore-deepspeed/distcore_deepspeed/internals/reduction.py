"""Make the ranks reduce the same parameters' gradients.

ZeRO reduces whichever gradients a rank has. Where ranks use different parameters, as in a mixture of experts, it adds
one parameter's gradient to another's. So a rank that lacks a gradient must send zeros. Which parameters any rank has
used is found out once in a step, between the hosts, so the device is never waited for.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, compress
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from torch import nn

from distcore_deepspeed.internals.patching import replace, require
from distcore_torch import ProcessGroupStrategy


class Reduction(ABC):
    """The gradients of one engine, on their way to being averaged over the data ranks."""

    def __init__(
        self, engine: deepspeed.DeepSpeedEngine, strategy: ProcessGroupStrategy, parameters: Sequence[nn.Parameter]
    ) -> None:
        self._engine = engine
        self._wrapper: Any = engine.optimizer
        self._strategy = strategy
        self._parameters = list(parameters)
        #: The parameters for which some rank has had a gradient in this step, once it is complete.
        self.used: set[nn.Parameter] = set()
        self._is_complete = False

    def complete(self, numbers: Sequence[float] = ()) -> Sequence[float]:
        """Agree on the step's gradients, and return the sums of ``numbers`` over all ranks. It is one exchange."""
        sums = self._strategy.sum_over_ranks([*numbers, *self._own_flags()])
        self._is_complete = True
        self._complete(sums[len(numbers) :])
        return sums[: len(numbers)]

    def ensure_complete(self) -> None:
        if not self._is_complete:
            self.complete()

    def last_pass(self) -> AbstractContextManager[None]:
        """The context for a backward pass that is known to be the step's last."""
        return nullcontext()

    def end_step(self) -> None:
        self.used = set()
        self._is_complete = False

    def detach(self) -> None:  # noqa: B027 (only some have hooks)
        """Remove the hooks from the model, which another engine is to take over."""

    @abstractmethod
    def _own_flags(self) -> list[bool]:
        """What this rank knows of the step's gradients."""

    @abstractmethod
    def _complete(self, counts: Sequence[float]) -> None:
        """Set ``used`` and supply what this rank lacks, given how many ranks have set each flag."""


class StepReduction(Reduction):
    """At stages 0 and 1, where the gradients are reduced once, before the update."""

    def __init__(
        self, engine: deepspeed.DeepSpeedEngine, strategy: ProcessGroupStrategy, parameters: Sequence[nn.Parameter]
    ) -> None:
        super().__init__(engine, strategy, parameters)
        self._local = set(engine.module.parameters())
        self._is_zero = bool(engine.zero_optimization()) and not isinstance(self._wrapper, BF16_Optimizer)
        self._attribute = "grad"
        if self._is_zero:
            replace(self._wrapper, "overlap_comm", False)  # it would reduce each gradient as it arrives
            if require(self._wrapper, "use_grad_accum_attribute"):
                self._attribute = "grad_accum"
        if not engine.pipeline_parallelism:  # there, `complete` must come before the tied weights are reduced
            self._reduce = replace(engine, "allreduce_gradients", self._complete_and_reduce)

    def _complete_and_reduce(self, **keywords: object) -> None:
        if self._engine.is_gradient_accumulation_boundary():
            self.ensure_complete()
        self._reduce(**keywords)

    def _with_gradients(self) -> set[nn.Parameter]:
        if isinstance(self._wrapper, BF16_Optimizer):
            flags = chain(*self._wrapper.fp32_groups_has_gradients)
            return set(compress(chain(*self._wrapper.bf16_groups), flags))
        return {parameter for parameter in self._parameters if getattr(parameter, self._attribute, None) is not None}

    def _own_flags(self) -> list[bool]:
        own = self._with_gradients()
        return [parameter in own for parameter in self._parameters]

    def _complete(self, counts: Sequence[float]) -> None:
        self.used = set(compress(self._parameters, counts))
        own = self._with_gradients()
        if self._is_zero and not own and not self._engine.pipeline_parallelism:
            self._wrapper.setup_buckets()  # ZeRO does that when a rank's first gradient arrives
        missing = (self.used - own) & self._local
        for parameter in missing:
            dtype = parameter.dtype if self._attribute == "grad" else self._wrapper.gradient_accumulation_dtype
            setattr(parameter, self._attribute, torch.zeros_like(parameter, dtype=dtype))
        if isinstance(self._wrapper, BF16_Optimizer):
            self._accumulate(missing)

    def _accumulate(self, parameters: Collection[nn.Parameter]) -> None:
        """Add these gradients to BF16_Optimizer's buffers, as a backward pass does, so that its norm includes them."""
        for group_index, group in enumerate(self._wrapper.bf16_groups):
            for index, parameter in enumerate(group):
                if parameter in parameters:
                    self._wrapper._update_hp_grad(parameter, group_index, index, clear_lp_grads=True)
