"""Notice a loss that is a mean over padded sequences, which depends on how the global batch is split."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch

import distcore
from distcore_torch import internals

#: Reading labels takes time, and waits for the device if they are there, so only the first micro-batches are read.
_MICRO_BATCHES_TO_READ = 16


class PaddingCheck:
    """Warns once, on one of the ranks that compute the loss."""

    def __init__(self, strategy: distcore.Strategy) -> None:
        plan = strategy.plan
        place = plan.layout.coordinates(strategy.environment.global_rank or 0)
        is_last_stage = place.get("pipeline", 0) == plan.parallel.pipeline_stage - 1
        is_reporter = is_last_stage and not any(index for axis, index in place.items() if axis != "pipeline")
        parts = plan.layout.size("data") * (plan.batch.accumulation or 1) * plan.parallel.micro_batch_num
        self.remaining = _MICRO_BATCHES_TO_READ if is_reporter and parts > 1 else 0
        self._padding_lengths: dict[int, set[int]] = {}

    def read(self, loss: object, batch: Sequence[torch.Tensor]) -> None:
        """``loss`` is what the loss function returned for the tensors in ``batch``."""
        if not isinstance(loss, torch.Tensor):
            self.remaining = 0
            return
        self.remaining -= 1
        label = internals.ignored_label(loss)
        for index, tensor in enumerate(batch):
            if tensor.dtype == torch.int64 and tensor.ndim and tensor.numel():
                lengths = self._padding_lengths.setdefault(index, set())
                lengths.update((tensor == label).reshape(len(tensor), -1).sum(1).tolist())
                if len(lengths) > 1:
                    self.remaining = 0
                    warnings.warn(
                        f"loss_fn returns a mean, but the samples have different numbers of ignored labels ({label}), "
                        "so the result depends on the micro-batch size and the number of ranks; "
                        "return (sum of the losses, number of labels that count) instead",
                        distcore.DistcoreWarning,
                        stacklevel=2,
                    )
                    return
