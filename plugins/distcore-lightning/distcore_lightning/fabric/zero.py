"""DeepSpeed under Fabric."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

import distcore
from distcore_lightning.fabric.loop import FabricLoop
from distcore_lightning.internals import overrides
from distcore_lightning.internals.strategies import set_deepspeed_clipping
from distcore_lightning.layouts.zero import STEP_COUNTS, Zero

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from lightning_fabric import Fabric


class FabricZero(Zero, FabricLoop):
    """Makes DeepSpeed follow the same loop as DDP: backward for each micro-batch, then clip, then one step."""

    @overrides
    def setup_environment(self) -> None:
        super().setup_environment()
        if not self.let_script_accumulate() and (self.plan.batch.accumulation or 1) > 1:
            self.refuse_accumulation()
        self.config["gradient_accumulation_steps"] = 1
        self.finish_fabric_config()

    @overrides
    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], *others: Any
    ) -> tuple[Any, ...]:
        self.add_model(module)
        with self.guarding(module, optimizers[0]) as made:
            result: tuple[Any, ...] = super().setup_module_and_optimizers(module, optimizers, *others)
            made.append(result[0])
        return result

    @overrides
    def backward(self, tensor: torch.Tensor, module: DeepSpeedEngine, *arguments: Any, **keywords: Any) -> None:
        engine = self.engines.get(module.optimizer)
        if engine is None:
            return super().backward(tensor, module, *arguments, **keywords)
        engine.has_gradients = True
        with engine.guard.explaining_errors():
            return super().backward(tensor, module, *arguments, **keywords)

    @overrides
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
            raise distcore.ConfigError.of("gradient_clipping", f"{message} {max_norm}", hint, code="script-conflict")

    def without_sync(self, fabric: Fabric, model: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return nullcontext()  # the engine decides when to reduce

    @overrides
    def save_checkpoint(self, path: str | Path, state: dict[str, Any], **keywords: Any) -> None:
        super().save_checkpoint(path, state | self.step_counts(), **keywords)

    @overrides
    def load_checkpoint(self, path: str | Path, state: object = None, **keywords: Any) -> dict[str, Any]:
        is_resuming = isinstance(state, dict) and any(hasattr(value, "param_groups") for value in state.values())
        if is_resuming:
            self.refuse_unsafe_resume()
            self.require_same_partitions(path)
        remainder = super().load_checkpoint(path, state, **keywords)
        if is_resuming:
            self.resume_optimizers(remainder)
            for engine in self.engines.values():
                set_deepspeed_clipping(engine.native, self.config["gradient_clipping"])
        remainder.pop(STEP_COUNTS, None)
        return remainder
