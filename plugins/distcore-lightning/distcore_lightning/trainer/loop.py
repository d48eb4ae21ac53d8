"""What every strategy does under a Trainer."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

import distcore
from distcore_lightning import folders
from distcore_lightning.config import presets, settings
from distcore_lightning.internals import fit_loop, overrides, replace
from distcore_lightning.layouts.base import Closure, Layout
from distcore_lightning.trainer.resuming import Resuming
from distcore_lightning.trainer.supervision import Supervision
from distcore_torch.guards import copy_from_main

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer
    from pytorch_lightning.utilities.types import LRSchedulerConfig

NEEDS_WHOLE_MODEL = (
    "it needs the whole model on every rank; use the preset ddp, or WeightAveraging at deepspeed_stage_2"
)


class TrainerLoop(Layout):
    """Applies the config's values where the Trainer has Lightning's defaults, and refuses values that conflict."""

    #: The callbacks that this strategy adds to its Trainer.
    resuming: Resuming
    supervision: Supervision
    #: Whether the layout loads a sharded checkpoint by itself.
    loads_folders = False

    def on_connected(self) -> None:
        #: The schedulers that must not step after this batch, each with its usual frequency.
        self._paused_schedulers: list[tuple[LRSchedulerConfig, int]] = []
        #: The sum of the losses since the last update, where batches are accumulated.
        self._window_loss: torch.Tensor | float = 0.0
        super().on_connected()
        self.intercept_runs(self.supervision.last_checkpoint.find)

    def models(self) -> list[nn.Module]:
        return [self.lightning_module]

    @property
    def is_fitting(self) -> bool:
        return bool(self.lightning_module.trainer.state.fn == "fit")

    @overrides
    def connect(self, model: LightningModule) -> None:
        super().connect(model)
        trainer = model.trainer
        self._apply_accumulation_and_clipping(trainer)
        if self.is_fitting:  # before configure_model() can shard the weights
            self.convert_weights_to_fp32(model)
            self._window_loss = 0.0
            fit_loop.intercept(
                trainer,
                before_first_read=functools.partial(self.resuming.track_loaders, trainer),
                start_epoch=functools.partial(self.resuming.start_epoch, trainer),
                read_monitor=self._mean_of_metric,
            )
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        callbacks += [callback for callback in (self.resuming, self.supervision) if callback not in callbacks]

    def _apply_accumulation_and_clipping(self, trainer: Trainer) -> None:
        plan = self.plan
        if plan.is_set("batch.accumulation") or plan.is_set("batch.global_size"):
            wanted = plan.batch.accumulation or 1
            given = trainer.accumulate_grad_batches
            if given not in (1, wanted):
                raise settings.conflict("batch.accumulation", wanted, "accumulate_grad_batches", given)
            replace(trainer, "accumulate_grad_batches", wanted)
        norm = plan.gradient_clipping
        if norm is not None:
            if trainer.gradient_clip_val not in (None, norm):
                raise settings.conflict("gradient_clipping", norm, "gradient_clip_val", trainer.gradient_clip_val)
            if trainer.gradient_clip_algorithm == "value":
                raise settings.conflict("gradient_clipping", "a norm", "gradient_clip_algorithm", "value")
            replace(trainer, "gradient_clip_val", norm)

    def on_joined(self) -> None:
        if self.is_fitting:
            self._refuse_unsuited_callbacks()
        self.supervision.begin_activity("preparing")  # the script's prepare_data() and setup() come next

    def unsuited_callbacks(self) -> dict[str, str]:
        """Those of Lightning's callbacks that fail in this layout, each with the reason and the way that works."""
        return {}

    def _refuse_unsuited_callbacks(self) -> None:
        module = importlib.import_module(f"{self.package}.callbacks")
        for name, advice in self.unsuited_callbacks().items():
            kind = getattr(module, name, ())  # an older Lightning may lack it
            if any(isinstance(callback, kind) for callback in self.lightning_module.trainer.callbacks):
                raise distcore.DistcoreError(f"{name} cannot run under {presets.name_of(self.plan)}, since {advice}")

    @overrides
    def load_checkpoint(self, path: Any, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        if self.loads_folders or not folders.is_sharded(path):
            return super().load_checkpoint(path, *arguments, **keywords)
        if self.is_fitting:
            raise folders.cannot_resume(path, f"this job's strategy is {presets.name_of(self.plan)}")
        with self.job.activity("loading"):
            return folders.read_whole(path, keywords.get("weights_only", False))

    @overrides
    def load_model_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        if self.is_fitting:  # layers that were made in configure_model() would round the checkpoint's weights
            self.convert_weights_to_fp32(self.lightning_module)
        super().load_model_state_dict(*arguments, **keywords)

    @overrides
    def setup(self, trainer: Trainer) -> None:
        if self.is_fitting:
            self.convert_weights_to_fp32(self.lightning_module)
        self.apply_torch_options(self.lightning_module)
        default = importlib.import_module(f"{self.package}.plugins").Precision
        if type(self.precision_plugin).clip_grad_by_norm is default.clip_grad_by_norm:  # it discards the norm
            replace(self.precision_plugin, "clip_grad_by_norm", self.clip_by_norm)
        self.lay_out(trainer)

    def lay_out(self, trainer: Trainer) -> None:
        """Run Lightning's ``setup``, which wraps the model and makes the optimizers."""
        super().setup(trainer)

    @overrides
    def backward(self, loss: torch.Tensor, *arguments: Any, **keywords: Any) -> torch.Tensor:
        trainer = self.lightning_module.trainer
        if trainer.accumulate_grad_batches > 1:
            if trainer.is_last_batch:
                loss = loss * self.resuming.data.fullness()
            self._window_loss = self._window_loss + loss.detach()
        result: torch.Tensor = super().backward(loss, *arguments, **keywords)
        self.finish_backward(self.optimizers)
        return result

    @overrides
    def optimizer_step(self, optimizer: Optimizer, closure: Closure, *arguments: Any, **keywords: Any) -> object:
        trainer = self.lightning_module.trainer
        if trainer.accumulate_grad_batches > 1:
            closure = self._ending_the_window(optimizer, closure)
        with self.updating(optimizer, trainer.global_step + 1, closure) as checked:
            result = super().optimizer_step(optimizer, checked, *arguments, **keywords)
        if self.was_update_skipped:
            self._pause_schedulers()
        return result

    def _ending_the_window(self, optimizer: Optimizer, closure: Closure) -> Closure:
        """A closure after which the gradients, and the loss that it returns, are the mean over the window."""
        has_run = False

        def run_last_batch() -> object:
            nonlocal has_run
            if has_run:
                raise distcore.DistcoreError(
                    f"{type(optimizer).__name__} computes the loss several times for one update, but only the last of "
                    "the accumulated batches can be run again; set the accumulation to 1"
                )
            has_run = True
            last_loss = closure()
            loss = self._window_loss
            self._window_loss = 0.0
            factor = self._short_window_factor()
            if factor != 1:
                self.scale_gradients(optimizer, factor)
                loss = loss * factor
            return None if last_loss is None else loss

        return run_last_batch

    def _short_window_factor(self) -> float:
        """Lightning divides each loss by the accumulation, even where the window has fewer batches or a short one."""
        trainer = self.lightning_module.trainer
        accumulation = trainer.accumulate_grad_batches
        batch_index = trainer.fit_loop.batch_idx
        data = self.resuming.data
        length: float = batch_index + 1 - data.start_of_window(batch_index, accumulation)
        if trainer.is_last_batch:
            (total,) = self.job.sum_over_ranks([length - 1 + data.fullness()])
            length = total / self.world_size
        return float(accumulation / length)

    def _mean_of_metric(self, name: str) -> object:
        """Each rank's ``ReduceLROnPlateau`` would otherwise follow its own loss, and the learning rates would part."""
        value = self.lightning_module.trainer.callback_metrics.get(name)
        if value is None or self.world_size == 1:
            return value
        (total,) = self.job.sum_over_ranks([float(value)])
        return torch.tensor(total / self.world_size, dtype=value.dtype)

    def _pause_schedulers(self) -> None:
        """Lightning has no way to skip a scheduler's step, except for a ``frequency`` that no batch reaches."""
        for config in self.lr_scheduler_configs:
            if config.interval == "step":
                self._paused_schedulers.append((config, config.frequency))
                replace(config, "frequency", sys.maxsize)

    @overrides
    def on_train_batch_start(self, *arguments: Any, **keywords: Any) -> None:
        self.supervision.begin_batch()
        while self._paused_schedulers:
            config, frequency = self._paused_schedulers.pop()
            config.frequency = frequency
        super().on_train_batch_start(*arguments, **keywords)

    @overrides
    def on_validation_start(self) -> None:
        """Evaluate with rank 0's batch norm statistics, which are the ones that a checkpoint's model has."""
        if self.data_ranks == self.world_size > 1:
            for module in self.lightning_module.modules():
                if getattr(module, "track_running_stats", False):
                    copy_from_main(module.buffers(recurse=False), self.root_device)

    on_test_start = on_validation_start

    @property
    def gathers_weights(self) -> bool:
        """Whether a forward pass needs every rank."""
        return False

    @overrides
    def on_predict_start(self) -> None:
        """For ``predict()`` alone, Lightning does not pad the ranks' shares of the data to one length."""
        if self.gathers_weights:
            counts = self.job.all_gather(sum(self.lightning_module.trainer.num_predict_batches))
            if min(counts) != max(counts):
                raise distcore.DistcoreError(
                    f"the ranks have {min(counts)} to {max(counts)} batches to predict, but under "
                    f"{presets.name_of(self.plan)} each batch needs every rank; give the loader a "
                    "DistributedSampler(dataset, shuffle=False), which repeats a few samples, or use the preset ddp"
                )
        self.on_validation_start()

    @overrides
    def teardown(self) -> None:
        self.remove_step_hooks()
        super().teardown()
