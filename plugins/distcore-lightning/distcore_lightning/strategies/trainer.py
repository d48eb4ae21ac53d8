"""What every strategy does under a Trainer."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from distcore_lightning.config import settings
from distcore_lightning.strategies import gradients
from distcore_lightning.strategies.training import Training

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer
    from pytorch_lightning.utilities.types import LRSchedulerConfig

    from distcore_lightning.callbacks.resuming import Resuming
    from distcore_lightning.callbacks.supervision import Supervision


class TrainerLoop(Training):
    """Applies the config's values where the Trainer has Lightning's defaults, and refuses values that conflict."""

    #: The callbacks that this strategy adds to its Trainer.
    resuming: Resuming
    supervision: Supervision

    def on_connected(self) -> None:
        #: The schedulers that must not step after this batch, each with its usual frequency.
        self._paused_schedulers: list[tuple[LRSchedulerConfig, int]] = []
        super().on_connected()

    def models(self) -> list[nn.Module]:
        return [self.lightning_module]

    @property
    def is_fitting(self) -> bool:
        return bool(self.lightning_module.trainer.state.fn == "fit")

    def connect(self, model: LightningModule) -> None:
        super().connect(model)
        trainer = model.trainer
        self._apply_accumulation_and_clipping(trainer)
        if self.is_fitting:  # before configure_model() can shard the weights
            self.convert_weights_to_fp32(model)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        callbacks += [callback for callback in (self.resuming, self.supervision) if callback not in callbacks]

    def _apply_accumulation_and_clipping(self, trainer: Trainer) -> None:
        plan = self.plan
        if plan.is_set("batch.accumulation") or plan.is_set("batch.global_size"):
            wanted = plan.batch.accumulation or 1
            given = trainer.accumulate_grad_batches
            if given not in (1, wanted):
                raise settings.conflict("batch.accumulation", wanted, "accumulate_grad_batches", given)
            trainer.accumulate_grad_batches = wanted
        if (norm := plan.gradient_clipping) is not None:
            if trainer.gradient_clip_val not in (None, norm):
                raise settings.conflict("gradient_clipping", norm, "gradient_clip_val", trainer.gradient_clip_val)
            if trainer.gradient_clip_algorithm == "value":
                raise settings.conflict("gradient_clipping", "a norm", "gradient_clip_algorithm", "value")
            trainer.gradient_clip_val = norm

    def on_joined(self) -> None:
        self.supervision.begin_activity("preparing")  # the script's prepare_data() and setup() come next

    def load_model_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        if self.is_fitting:  # layers that were made in configure_model() would round the checkpoint's weights
            self.convert_weights_to_fp32(self.lightning_module)
        super().load_model_state_dict(*arguments, **keywords)

    def setup(self, trainer: Trainer) -> None:
        if self.is_fitting:
            self.convert_weights_to_fp32(self.lightning_module)
        self.apply_torch_options(self.lightning_module)
        default = importlib.import_module(f"{self.package}.plugins").Precision
        if type(self.precision_plugin).clip_grad_by_norm is default.clip_grad_by_norm:  # it discards the norm
            self.precision_plugin.clip_grad_by_norm = self.clip_by_norm
        self.lay_out(trainer)

    def lay_out(self, trainer: Trainer) -> None:
        """Run Lightning's ``setup``, which wraps the model and makes the optimizers."""
        super().setup(trainer)

    def process_dataloader(self, dataloader: object) -> object:
        if self.lightning_module.trainer.training:
            self.resuming.position_loader(dataloader)
        return super().process_dataloader(dataloader)

    def backward(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        loss: torch.Tensor = super().backward(*arguments, **keywords)
        self.finish_backward(self.optimizers)
        return loss

    def optimizer_step(self, optimizer: Optimizer, *arguments: Any, **keywords: Any) -> object:
        with self.checking_update(optimizer, self.lightning_module.trainer.global_step + 1):
            result = super().optimizer_step(optimizer, *arguments, **keywords)
        if self.was_update_skipped:
            self._pause_schedulers()
        return result

    def _pause_schedulers(self) -> None:
        """Lightning has no way to skip a scheduler's step, except for a ``frequency`` that no batch reaches."""
        for config in self.lr_scheduler_configs:
            if config.interval == "step":
                self._paused_schedulers.append((config, config.frequency))
                config.frequency = sys.maxsize

    def on_train_batch_start(self, *arguments: Any, **keywords: Any) -> None:
        while self._paused_schedulers:
            config, frequency = self._paused_schedulers.pop()
            config.frequency = frequency
        super().on_train_batch_start(*arguments, **keywords)

    def on_validation_start(self) -> None:
        """Evaluate with rank 0's batch norm statistics, which are the ones that a checkpoint's model has."""
        if self.data_ranks == self.world_size > 1:
            for module in self.lightning_module.modules():
                for buffer in module.buffers(recurse=False) if getattr(module, "track_running_stats", False) else ():
                    gradients.copy_from_main_rank(buffer, self.root_device)

    on_test_start = on_predict_start = on_validation_start
