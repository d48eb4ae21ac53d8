"""DeepSpeed under a Trainer and under Fabric, which accumulate, clip and step as they do under DDP."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

import distcore
from distcore_lightning import internals
from distcore_lightning.strategies.fabric import FabricLoop
from distcore_lightning.strategies.trainer import TrainerLoop
from distcore_lightning.strategies.zero import MANAGED_ACCUMULATION, STEP_COUNTS, Zero

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from lightning_fabric import Fabric
    from pytorch_lightning import LightningModule


class TrainerZero(Zero, TrainerLoop):
    """Leaves accumulation to the Trainer, as under DDP.

    Lightning's own strategy leaves it to DeepSpeed, which divides the loss a second time and counts its windows across
    the end of an epoch.
    """

    handles_gradient_accumulation = False
    _is_accumulating = False

    def connect(self, model: LightningModule) -> None:
        super().connect(model)
        # Without this key DeepSpeed clips at 1.0, and with it Lightning ignores the Trainer's value.
        self.config["gradient_clipping"] = model.trainer.gradient_clip_val or 0.0
        self.precision_plugin.clip_gradients = self._clip_gradients
        if not model.automatic_optimization:
            self.let_script_accumulate()

    def _setup_model_and_optimizer(self, model: nn.Module, optimizer: Optimizer | None, *others: Any) -> Any:
        self.engines.clear()
        with self.guarding(model, optimizer) as made:
            result = super()._setup_model_and_optimizer(model, optimizer, *others)
            made.append(result[0])
        return result

    def _clip_gradients(
        self, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: str = "norm"
    ) -> None:
        """Replaces the method behind the module's ``clip_gradients``, which does nothing under DeepSpeed."""
        if clip_val > 0 and gradient_clip_algorithm != "norm":
            raise distcore.DistcoreError("DeepSpeed cannot clip by value; clip by norm, or use the preset ddp or fsdp2")
        if clip_val > 0:
            internals.set_deepspeed_clipping(self.model, clip_val)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """The Trainer runs every batch of a window but the last inside this block."""
        self._is_accumulating = True
        try:
            yield
        finally:
            self._is_accumulating = False

    def training_step(self, *arguments: Any, **keywords: Any) -> object:
        self.require_no_new_parameters()
        if self.config.get(MANAGED_ACCUMULATION, True):
            self.model.set_gradient_accumulation_boundary(not self._is_accumulating)
        return super().training_step(*arguments, **keywords)

    def backward(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        engine = self.engines[self.model.optimizer]
        is_manual = not self.lightning_module.automatic_optimization
        if engine.has_gradients and is_manual and self.config.get(MANAGED_ACCUMULATION, True):
            self.refuse_accumulation()
        engine.has_gradients = True
        return super().backward(*arguments, scale_wrt_gas=False, **keywords)

    def optimizer_step(self, optimizer: Optimizer, *arguments: Any, **keywords: Any) -> object:
        result = super().optimizer_step(optimizer, *arguments, **keywords)
        internals.set_deepspeed_clipping(self.model, self.config["gradient_clipping"])
        return result

    def save_checkpoint(self, checkpoint: dict[str, Any], *arguments: Any, **keywords: Any) -> None:
        super().save_checkpoint(checkpoint | self.step_counts(), *arguments, **keywords)

    def load_checkpoint(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        if self.is_fitting:
            self.refuse_unsafe_resume()
        checkpoint = super().load_checkpoint(*arguments, **keywords)
        if self.is_fitting:
            self.resume_optimizers(checkpoint)
            internals.set_deepspeed_clipping(self.model, self.config["gradient_clipping"])  # not the saved job's
        return checkpoint


class FabricZero(Zero, FabricLoop):
    """Makes DeepSpeed follow the same loop as DDP: backward for each micro-batch, then clip, then one step."""

    def setup_environment(self) -> None:
        super().setup_environment()
        if not self.let_script_accumulate() and (self.plan.batch.accumulation or 1) > 1:
            self.refuse_accumulation()
        self.config["gradient_accumulation_steps"] = 1
        self.finish_fabric_config()

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], *others: Any
    ) -> tuple[Any, ...]:
        self.add_model(module)
        with self.guarding(module, optimizers[0]) as made:
            result: tuple[Any, ...] = super().setup_module_and_optimizers(module, optimizers, *others)
            made.append(result[0])
        return result

    def backward(self, tensor: torch.Tensor, module: DeepSpeedEngine, *arguments: Any, **keywords: Any) -> None:
        if engine := self.engines.get(module.optimizer):
            engine.has_gradients = True
        super().backward(tensor, module, *arguments, **keywords)

    def optimizer_step(self, optimizer: Optimizer, **keywords: Any) -> object:
        """Fabric steps the bare optimizer, which skips the engine's reduction of accumulated gradients."""
        self._has_clipped = True
        self.require_no_new_parameters()
        engine = self.engines.get(optimizer)
        steppable: Any = engine.native if engine else optimizer
        return super().optimizer_step(steppable, **keywords)

    def clip_by_norm(
        self, optimizer: Optimizer, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> None:
        """The engine clips as it steps, to the norm in its config."""
        if (max_norm, norm_type) != (self.config["gradient_clipping"], 2.0):
            message = f"DeepSpeed clips only to the config's 2-norm, and the script asks for a {norm_type:g}-norm of"
            hint = f"set gradient_clipping to {max_norm}"
            finding = distcore.Finding.error("script-conflict", "gradient_clipping", f"{message} {max_norm}", hint)
            raise distcore.ConfigError(finding)

    def without_sync(self, fabric: Fabric, model: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return nullcontext()  # the engine decides when to reduce

    def save_checkpoint(self, path: str | Path, state: dict[str, Any], **keywords: Any) -> None:
        super().save_checkpoint(path, state | self.step_counts(), **keywords)

    def load_checkpoint(self, path: str | Path, state: object = None, **keywords: Any) -> dict[str, Any]:
        is_resuming = isinstance(state, dict) and any(hasattr(value, "param_groups") for value in state.values())
        if is_resuming:
            self.refuse_unsafe_resume()
        remainder = super().load_checkpoint(path, state, **keywords)
        if is_resuming:
            self.resume_optimizers(remainder)
            for engine in self.engines.values():
                internals.set_deepspeed_clipping(engine.native, self.config["gradient_clipping"])
        remainder.pop(STEP_COUNTS, None)
        return remainder
