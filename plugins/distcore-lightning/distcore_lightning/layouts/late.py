"""Average the gradients of parameters that DDP or FSDP2 does not know about."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn

from distcore_lightning.job import LightningJob
from distcore_torch.guards import average_gradients, copy_from_main


class LateParameters:
    """The optimizers' parameters that were thawed or added after the model was wrapped, or that are in no model."""

    def __init__(self) -> None:
        self._averaged_by_framework: set[torch.Tensor] = set()
        self._same_on_all_ranks: set[torch.Tensor] = set()

    def exclude(self, model: nn.Module, averaged: Iterable[torch.Tensor]) -> None:
        """Record a model that has just been wrapped, and the parameters that its wrapper averages."""
        self._averaged_by_framework.update(averaged)
        self._same_on_all_ranks.update(model.parameters())

    def among(self, parameters: list[nn.Parameter]) -> list[nn.Parameter]:
        averaged = self._averaged_by_framework
        return [parameter for parameter in parameters if parameter.requires_grad and parameter not in averaged]

    def average(self, late: list[nn.Parameter], job: LightningJob, group: dist.ProcessGroup) -> None:
        """Average over the data ranks. It is a collective, unless ``late`` is empty."""
        if not late:
            return
        new = [parameter for parameter in late if parameter not in self._same_on_all_ranks]
        copy_from_main(new, job.device)
        self._same_on_all_ranks.update(new)
        average_gradients(late, job, group, job.device)
