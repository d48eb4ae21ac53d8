"""Average the gradients that DDP and FSDP2 do not know about."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn

import distcore


def average_gradients(parameters: list[nn.Parameter], strategy: distcore.Strategy) -> None:
    """Average over all ranks. A parameter that no rank has used is left without a gradient."""
    used = strategy.all_gather({index for index, parameter in enumerate(parameters) if parameter.grad is not None})
    requests = []
    for index in sorted(set.union(*used)):
        gradient = parameters[index].grad
        gradient = torch.zeros_like(parameters[index]) if gradient is None else gradient.to_dense()
        parameters[index].grad = gradient.div_(len(used))
        requests.append(dist.all_reduce(gradient, async_op=True))
    for request in requests:
        request.wait()


def copy_from_main_rank(tensor: torch.Tensor, device: torch.device) -> None:
    values = tensor.detach().to(device).contiguous()
    dist.broadcast(values.view(-1).view(torch.uint8), 0)  # not every type can be sent as itself
    tensor.data.copy_(values)


class LateParameters:
    """The optimizers' parameters that were thawed or added after the model was wrapped, or that are in no model."""

    def __init__(self) -> None:
        self._averaged_by_framework: set[torch.Tensor] = set()
        self._same_on_all_ranks: set[torch.Tensor] = set()

    def exclude(self, model: nn.Module, averaged: Iterable[torch.Tensor]) -> None:
        """Note a model that has just been wrapped, and those of its parameters that the wrapper averages."""
        self._averaged_by_framework.update(averaged)
        self._same_on_all_ranks.update(model.parameters())

    def among(self, parameters: list[nn.Parameter]) -> list[nn.Parameter]:
        return [each for each in parameters if each.requires_grad and each not in self._averaged_by_framework]

    def average(self, late: list[nn.Parameter], strategy: distcore.Strategy, device: torch.device) -> None:
        for parameter in late:
            if parameter not in self._same_on_all_ranks:
                copy_from_main_rank(parameter, device)
                self._same_on_all_ranks.add(parameter)
        if late:
            average_gradients(late, strategy)
