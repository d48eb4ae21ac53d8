"""What every strategy does under Fabric, where the training loop is the script's."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

import distcore
from distcore_lightning import run_record
from distcore_lightning.internals import overrides
from distcore_lightning.layouts.base import Layout

if TYPE_CHECKING:
    from lightning_fabric import Fabric


class FabricLoop(Layout):
    """Implements ``fabric_step``, and warns if the script's own loop ignores a setting of the config."""

    _has_clipped = False
    _backward_passes = 0
    _steps = 0

    def on_connected(self) -> None:
        self._models: list[nn.Module] = []
        self._optimizers: list[Optimizer] = []
        #: For each optimizer, the calls of ``fabric_step`` since its last update.
        self._pending: Counter[object] = Counter()
        super().on_connected()

    def models(self) -> list[nn.Module]:
        return self._models

    def add_model(self, module: nn.Module) -> None:
        self._models.append(module)
        self.convert_weights_to_fp32(module)
        self.apply_torch_options(module)

    @overrides
    def setup_module(self, module: nn.Module) -> nn.Module:
        self.add_model(module)
        wrapped: nn.Module = super().setup_module(module)
        return wrapped

    @overrides
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._optimizers.append(optimizer)
        ready: Optimizer = super().setup_optimizer(optimizer)
        return ready

    @overrides
    def backward(self, *arguments: Any, **keywords: Any) -> None:
        self._backward_passes += 1
        super().backward(*arguments, **keywords)
        self.finish_backward(self._optimizers)

    @overrides
    def clip_gradients_norm(
        self, module: nn.Module, optimizer: Optimizer, *arguments: Any, **keywords: Any
    ) -> torch.Tensor | None:
        self._has_clipped = True
        self.precision.unscale_gradients(optimizer)
        return self.clip_by_norm(optimizer, *arguments, **keywords)

    @overrides
    def optimizer_step(self, optimizer: Optimizer, **keywords: Any) -> object:
        if not self._steps:
            self._check_first_step()
        self._steps += 1
        with self.updating(optimizer, self._steps, keywords.get("closure")) as closure:
            if closure is not None:
                keywords["closure"] = closure
            result = super().optimizer_step(optimizer, **keywords)
        self.job.heartbeat()  # only the script knows how many steps came before a restart
        return result

    def _check_first_step(self) -> None:
        plan = self.plan
        modes = {module.training for model in self._models for module in model.modules()}
        if modes == {False} and self.job.is_main:
            message = "the model is being trained in eval mode, which turns dropout off; call model.train()"
            warnings.warn(message, distcore.DistcoreWarning, stacklevel=4)
        if plan.gradient_clipping is not None and not self._has_clipped:
            _warn(f"gradient_clipping is {plan.gradient_clipping}, but fabric.clip_gradients() was not called")
        uses_fabric_step = bool(self._pending)  # which steps early only when told that the epoch has ended
        if (plan.batch.accumulation or 1) > max(self._backward_passes, 1) and not uses_fabric_step:
            _warn(f"batch.accumulation is {plan.batch.accumulation}, but the optimizer stepped before that")

    def without_sync(self, fabric: Fabric, model: Any, enabled: bool) -> AbstractContextManager[object]:
        return fabric.no_backward_sync(model, enabled)

    def run_forward(self, compute_loss: Callable[[], torch.Tensor]) -> torch.Tensor:
        return compute_loss()

    def train_on_micro_batch(
        self,
        fabric: Fabric,
        model: nn.Module,
        optimizer: Optimizer,
        compute_loss: Callable[[], torch.Tensor],
        is_last: bool,
    ) -> torch.Tensor:
        accumulation = self.plan.batch.accumulation or 1
        inner = getattr(optimizer, "optimizer", optimizer)  # save_checkpoint() gets it without Fabric's wrapper
        length = self._pending[inner] + 1
        should_step = is_last or length >= accumulation
        with self.without_sync(fabric, model, enabled=not should_step):
            loss = self.run_forward(compute_loss)
            fabric.backward(loss / accumulation, model=model)  # type: ignore[arg-type]
        self._pending[inner] = 0 if should_step else length
        if should_step:
            if length < accumulation:
                self.scale_gradients(inner, accumulation / length)
            norm = self.plan.gradient_clipping
            if norm is not None:
                # optimizer.step() skips an update whose gradient is not finite, so clipping must not raise.
                fabric.clip_gradients(model, optimizer, max_norm=norm, error_if_nonfinite=False)
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    @overrides
    def save_checkpoint(self, path: str | Path, state: dict[str, Any], **keywords: Any) -> None:
        optimizers = _optimizers_in(state)
        if optimizers:
            pending = max(self._pending[optimizer] for optimizer in optimizers.values())
            if pending:
                message = f"the checkpoint lacks the gradients of the {pending} micro-batches since the last update"
                hint = "save right after an update, or pass last=True to fabric_step() for an epoch's last batch"
                warnings.warn(f"{message}; {hint}", distcore.DistcoreWarning, stacklevel=3)
            state = {**state, run_record.KEY: self._run_record(optimizers)}
        super().save_checkpoint(path=path, state=state, **keywords)

    @overrides
    def load_checkpoint(self, path: str | Path, state: object = None, **keywords: Any) -> dict[str, Any]:
        optimizers = _optimizers_in(state)
        current = self._run_record(optimizers)
        remainder = super().load_checkpoint(path=path, state=state, **keywords)
        saved = run_record.read(remainder)
        remainder.pop(run_record.KEY, None)
        if saved is not None and optimizers:
            run_record.require_all_groups(saved, current)
            run_record.require_same_parameter_order(saved, current, self.restores_state_by_name)
            run_record.warn_of_another_global_batch(saved, current, self.job.is_main)
        return remainder

    def _run_record(self, optimizers: dict[str, Optimizer]) -> run_record.RunRecord:
        groups = {key: self.group_members(optimizer) for key, optimizer in optimizers.items()}
        return run_record.make(self.plan.batch.micro_size, self.plan.batch.accumulation or 1, self.data_ranks, groups)


def _optimizers_in(state: object) -> dict[str, Optimizer]:
    if not isinstance(state, dict):
        return {}
    return {key: value for key, value in state.items() if hasattr(value, "param_groups")}


def _warn(problem: str) -> None:
    message = f"{problem}; Fabric leaves this to the training loop, which strategy.fabric_step() does for you"
    warnings.warn(message, distcore.DistcoreWarning, stacklevel=5)
