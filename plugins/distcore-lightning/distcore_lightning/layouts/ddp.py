"""Lightning's DDPStrategy, with every gradient averaged.

DDP averages the parameters that were trainable when it wrapped the model, and only in a backward pass that reaches all
of them and directly follows a forward pass. Otherwise the ranks apply their own gradients and drift apart.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from distcore_lightning.internals import overrides
from distcore_lightning.job import LightningJob
from distcore_lightning.layouts.base import Layout
from distcore_lightning.layouts.clipping import parameters_of
from distcore_lightning.layouts.devices import Distributed
from distcore_lightning.layouts.late import LateParameters
from distcore_torch.guards import GradientLog, UnusedParameters, average_gradients


class Reduction:
    """Watches the backward passes through one DDP wrapper, and averages the gradients that its reducer misses."""

    def __init__(self, wrapper: DistributedDataParallel, job: LightningJob) -> None:
        self.wrapper = wrapper
        self._job = job
        self.log = GradientLog()
        self._guard = UnusedParameters(wrapper.module, self.log, wrapper.parameters_to_ignore)
        self.averaged = [self._guard.parameters[index] for index in sorted(self._guard.averaged)]
        #: Whether the reducer has been prepared for the next backward pass.
        self.is_prepared = False
        #: The parameters that had no gradient on this rank when DDP gave them one.
        self.filled_in: set[torch.Tensor] = set()
        self._hook = wrapper.register_forward_hook(self._note_forward)

    def _note_forward(self, *_: object) -> None:
        self.is_prepared |= torch.is_grad_enabled() and self.wrapper.require_backward_grad_sync

    def average_few_gradients_quickly(self) -> None:
        if self.wrapper.process_group is dist.group.WORLD:
            self._guard.average_few_gradients_by(self._job, self.wrapper)

    def finish(self, reached: set[int]) -> None:
        parameters = self._guard.parameters
        if self.filled_in:
            self.filled_in.difference_update(parameters[index] for index in reached)
        if self.is_prepared and not self.wrapper.find_unused_parameters:
            missing = [parameters[index] for index in self._guard.averaged - reached]
            self.filled_in.update(parameter for parameter in missing if parameter.grad is None)
            self._guard.finish_averaging(reached)
        elif not self.is_prepared and self.wrapper.require_backward_grad_sync:
            # Averaging twice does no harm.
            average_gradients(self.averaged, self._job, self.wrapper.process_group, self._job.device)
        self.is_prepared = False

    def remove_hooks(self) -> None:
        self._hook.remove()
        self.log.remove_hooks()


class Replicas(Layout, Distributed):
    """Every rank has the whole model."""

    def on_connected(self) -> None:
        self.reductions: list[Reduction] = []
        self._late = LateParameters()
        super().on_connected()

    @property
    @overrides
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}  # nodes may differ in size

    def watch(self, wrapper: nn.Module) -> None:
        if isinstance(wrapper, DistributedDataParallel):
            reduction = Reduction(wrapper, self.job)
            self.reductions.append(reduction)
            self._late.exclude(wrapper, reduction.averaged)

    def stop_watching(self) -> None:
        while self.reductions:
            self.reductions.pop().remove_hooks()
        self._late = LateParameters()

    @overrides
    def backward(self, *arguments: Any, **keywords: Any) -> Any:
        for reduction in self.reductions:
            reduction.log.discard_pass()  # one that the script ran directly
        return super().backward(*arguments, **keywords)

    def finish_backward(self, optimizers: Iterable[Optimizer]) -> None:
        for reduction in self.reductions:
            reached = reduction.log.end_pass()
            if reached or len(self.reductions) == 1:  # a pass may use only one of several models
                reduction.finish(reached)
        if all(reduction.wrapper.require_backward_grad_sync for reduction in self.reductions):
            self._average_late(optimizers)

    def complete_gradients(self, optimizer: Optimizer) -> None:
        """Average the gradients of a ``loss.backward()`` that the script called without going through Lightning."""
        for reduction in self.reductions:
            reached = reduction.log.end_pass()
            if reached:
                reduction.finish(reached)
                self._average_late([optimizer])
                self._clipped = None

    def _average_late(self, optimizers: Iterable[Optimizer]) -> None:
        late = self._late.among(parameters_of(optimizers))
        self._late.average(late, self.job, cast("dist.ProcessGroup", dist.group.WORLD))

    def take_unused(self, parameters: list[nn.Parameter]) -> list[int]:
        unused = []
        for reduction in self.reductions:
            if reduction.filled_in:
                unused += [place for place, parameter in enumerate(parameters) if parameter in reduction.filled_in]
                reduction.filled_in.difference_update(parameters)
        return unused
