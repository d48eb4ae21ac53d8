"""Lightning's DDPStrategy, with every gradient averaged.

DDP averages the parameters that were trainable when it wrapped the model, and only in a backward pass that reaches all
of them and directly follows a forward pass. Otherwise the ranks apply their own gradients and drift apart.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from distcore_lightning.strategies import gradients
from distcore_lightning.strategies.fabric import FabricLoop
from distcore_lightning.strategies.placement import Distributed
from distcore_lightning.strategies.trainer import TrainerLoop
from distcore_lightning.strategies.training import Training

if TYPE_CHECKING:
    from distcore_lightning.strategy import LightningStrategy


class _Reduction:
    """Watches the backward passes through one DDP wrapper, and averages the gradients that its reducer misses."""

    def __init__(self, wrapper: DistributedDataParallel, strategy: LightningStrategy) -> None:
        self.wrapper = wrapper
        self._strategy = strategy
        #: Whether the reducer has been prepared for the next backward pass.
        self.is_prepared = False
        named = [each for each in wrapper.module.named_parameters() if each[0] not in wrapper.parameters_to_ignore]
        self.parameters = [parameter for _, parameter in named if parameter.requires_grad]
        self.reached: set[torch.Tensor] = set()
        self._hooks = [each.register_post_accumulate_grad_hook(self.reached.add) for each in self.parameters]
        self._hooks.append(wrapper.register_forward_hook(self._note_forward))

    def _note_forward(self, *_: object) -> None:
        self.is_prepared |= torch.is_grad_enabled() and self.wrapper.require_backward_grad_sync

    def finish(self) -> None:
        if self.is_prepared and not self.wrapper.find_unused_parameters:
            self._reduce_unreached()
        elif not self.is_prepared and self.wrapper.require_backward_grad_sync:
            gradients.average_gradients(self.parameters, self._strategy)  # averaging twice does no harm
        self.is_prepared = False
        self.reached.clear()

    def _reduce_unreached(self) -> None:
        """Give the reducer a zero for each gradient that it is still waiting for."""
        is_complete = len(self.reached) == len(self.parameters)
        missing = [] if is_complete else [each for each in self.parameters if each not in self.reached]
        unused = {index for index, each in enumerate(self.parameters) if each.grad is None} if missing else set()
        frozen = [parameter.requires_grad_(True) for parameter in missing if not parameter.requires_grad]
        if missing:
            torch.autograd.backward(missing, [torch.zeros_like(parameter) for parameter in missing])
        for parameter in frozen:
            parameter.requires_grad_(False)
        gradients.drop_unused_gradients(self.parameters, unused, self._strategy)

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()


class Replicas(Training, Distributed):
    def on_connected(self) -> None:
        self._reductions: list[_Reduction] = []
        self._late = gradients.LateParameters()
        super().on_connected()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}  # nodes may differ in size

    def watch(self, wrapper: nn.Module) -> None:
        if isinstance(wrapper, DistributedDataParallel):
            self._reductions.append(_Reduction(wrapper, self.owner))
            self._late.exclude(wrapper, self._reductions[-1].parameters)

    def backward(self, *arguments: Any, **keywords: Any) -> Any:
        for reduction in self._reductions:
            reduction.reached.clear()  # forget any backward pass that the script ran directly
        return super().backward(*arguments, **keywords)

    def finish_backward(self, optimizers: Iterable[Optimizer]) -> None:
        for reduction in self._reductions:
            if reduction.reached or len(self._reductions) == 1:  # a pass may use only one of several models
                reduction.finish()
        if all(reduction.wrapper.require_backward_grad_sync for reduction in self._reductions):
            self._late.average(self._late.among(gradients.parameters_of(optimizers)), self.owner, self.root_device)

    def clip_by_norm(self, *arguments: Any, **keywords: Any) -> torch.Tensor | None:
        self._finish_direct_backward()
        return super().clip_by_norm(*arguments, **keywords)

    def prepare_update(self, parameters: list[nn.Parameter]) -> None:
        self._finish_direct_backward()

    def _finish_direct_backward(self) -> None:
        """Average the gradients of a ``loss.backward()`` that the script called without going through Lightning."""
        for reduction in self._reductions:
            if reduction.reached:
                reduction.finish()
                self._clipping_norms.clear()


class TrainerReplicas(Replicas, TrainerLoop):
    def configure_ddp(self) -> None:
        super().configure_ddp()
        self.watch(self.model)  # now, since configure_optimizers() comes next and may freeze or thaw parameters

    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        super().pre_backward(closure_loss)
        if not self.lightning_module.automatic_optimization:  # Lightning has just prepared the reducer itself
            for reduction in self._reductions:
                reduction.is_prepared = reduction.wrapper.require_backward_grad_sync

    def teardown(self) -> None:
        while self._reductions:
            self._reductions.pop().remove_hooks()
        self._late = gradients.LateParameters()
        super().teardown()


class FabricReplicas(Replicas, FabricLoop):
    def setup_module(self, module: nn.Module) -> nn.Module:
        wrapper = super().setup_module(module)
        self.watch(wrapper)
        return wrapper
