"""Accumulation and clipping, which belong to the training loop: the Trainer's, or under Fabric the script's."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import distcore
from distcore_lightning.config import settings
from distcore_lightning.strategies.placement import Configured


class TrainerLoop(Configured):
    """Gives the config's values to a Trainer that has its defaults, and refuses a Trainer that has others."""

    def connect(self, model: Any) -> None:
        super().connect(model)
        plan, trainer = self.plan, model.trainer
        if plan.is_set("batch.accumulation") or plan.is_set("batch.global_size"):
            wanted, given = plan.batch.accumulation, trainer.accumulate_grad_batches
            if given not in (1, wanted):
                raise settings.conflict("batch.accumulation", wanted, "accumulate_grad_batches", given)
            trainer.accumulate_grad_batches = wanted
        if (norm := plan.gradient_clipping) is not None:
            if trainer.gradient_clip_val not in (None, norm):
                raise settings.conflict("gradient_clipping", norm, "gradient_clip_val", trainer.gradient_clip_val)
            if trainer.gradient_clip_algorithm == "value":
                raise settings.conflict("gradient_clipping", "a norm", "gradient_clip_algorithm", "value")
            trainer.gradient_clip_val = norm


class FabricLoop(Configured):
    """Warns of a hand-written loop that leaves out what the config asks for."""

    _has_stepped = _has_clipped = False
    _backward_passes = 0

    def backward(self, *arguments: Any, **keywords: Any) -> None:
        self._backward_passes += 1
        super().backward(*arguments, **keywords)

    def clip_gradients_norm(self, *arguments: Any, **keywords: Any) -> Any:
        self._has_clipped = True
        return self.clip_norm(*arguments, **keywords)

    def clip_norm(self, *arguments: Any, **keywords: Any) -> Any:
        return super().clip_gradients_norm(*arguments, **keywords)

    def optimizer_step(self, *arguments: Any, **keywords: Any) -> Any:
        if not self._has_stepped:
            self._has_stepped, plan = True, self.plan
            if plan.gradient_clipping is not None and not self._has_clipped:
                _warn(f"gradient_clipping is {plan.gradient_clipping}, but fabric.clip_gradients() was not called")
            if (plan.batch.accumulation or 1) > max(self._backward_passes, 1):
                _warn(f"batch.accumulation is {plan.batch.accumulation}, but the optimizer stepped before that")
        return super().optimizer_step(*arguments, **keywords)

    def without_sync(self, fabric: Any, model: Any, enabled: bool) -> Any:
        return fabric.no_backward_sync(model, enabled)

    def take_micro_batch(self, fabric: Any, model: Any, optimizer: Any, compute_loss: Callable[[], Any]) -> Any:
        accumulation = self.plan.batch.accumulation or 1
        passes = vars(optimizer)["distcore_passes"] = vars(optimizer).get("distcore_passes", 0) + 1
        is_last = passes % accumulation == 0
        with self.without_sync(fabric, model, enabled=not is_last):
            loss = compute_loss()
            fabric.backward(loss / accumulation, model=model)
        if is_last:
            if (norm := self.plan.gradient_clipping) is not None:
                # In fp16 an overflow is routine, and the scaler skips that step.
                fabric.clip_gradients(model, optimizer, max_norm=norm, error_if_nonfinite=False)
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()


def _warn(problem: str) -> None:
    message = f"{problem}; Fabric leaves this to the training loop, which strategy.fabric_step() does for you"
    warnings.warn(message, distcore.DistcoreWarning, stacklevel=4)
