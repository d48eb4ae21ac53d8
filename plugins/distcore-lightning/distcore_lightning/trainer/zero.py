"""DeepSpeed under a Trainer, which accumulates, clips and steps as it does under DDP."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

import distcore
from distcore_lightning import folders
from distcore_lightning.internals import fit_loop, overrides, replace
from distcore_lightning.internals.strategies import set_deepspeed_clipping
from distcore_lightning.layouts.zero import MANAGED_ACCUMULATION, Zero
from distcore_lightning.trainer.loop import NEEDS_WHOLE_MODEL, TrainerLoop

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from pytorch_lightning import LightningModule

#: Where WeightAveraging keeps the model's own weights, once it has made the average the checkpoint's.
_UNAVERAGED_WEIGHTS = "current_model_state"
#: The engines that are attached to a model. Another Trainer may take over that model, or a part of it.
_attached_engines: weakref.WeakSet[DeepSpeedEngine] = weakref.WeakSet()


class TrainerZero(Zero, TrainerLoop):
    """Leaves accumulation to the Trainer, as under DDP.

    Lightning's own strategy leaves it to DeepSpeed, which divides the loss a second time and counts its windows across
    the end of an epoch.
    """

    loads_folders = True
    _is_accumulating = False

    @property
    @overrides
    def handles_gradient_accumulation(self) -> bool:
        return False

    def unsuited_callbacks(self) -> dict[str, str]:
        unsuited = {
            "LearningRateFinder": "it cannot schedule ZeRO's optimizer; run lr_find() with the preset ddp or fsdp2, "
            "whose result holds here too",
            "StochasticWeightAveraging": NEEDS_WHOLE_MODEL,
        }
        if self.zero_stage_3:
            unsuited["WeightAveraging"] = NEEDS_WHOLE_MODEL
        return unsuited

    @overrides
    def connect(self, model: LightningModule) -> None:
        super().connect(model)
        # Without this key DeepSpeed clips at 1.0, and with it Lightning ignores the Trainer's value.
        self.config["gradient_clipping"] = model.trainer.gradient_clip_val or 0.0
        # It serves only DeepSpeed's log. Lightning would make the loader to ask it, and fails on most but a plain one.
        self.config.setdefault("train_micro_batch_size_per_gpu", 1)
        replace(self.precision_plugin, "clip_gradients", self._clip_gradients)
        if not model.automatic_optimization:
            self.let_script_accumulate()

    @overrides
    def init_deepspeed(self) -> None:
        if self.is_fitting:
            self.engines.clear()
            _retire_engines_of(self.lightning_module)
        super().init_deepspeed()
        _attached_engines.add(self.model)

    @overrides
    def _setup_model_and_optimizer(self, model: nn.Module, optimizer: Optimizer | None, *others: Any) -> Any:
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
            set_deepspeed_clipping(self.model, clip_val)

    @overrides
    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """The Trainer runs every batch of a window but the last inside this block."""
        self._is_accumulating = True
        try:
            yield
        finally:
            self._is_accumulating = False

    @overrides
    def training_step(self, *arguments: Any, **keywords: Any) -> object:
        self.require_no_new_parameters()
        if self.config.get(MANAGED_ACCUMULATION, True):
            self.model.set_gradient_accumulation_boundary(not self._is_accumulating)
        return super().training_step(*arguments, **keywords)

    @overrides
    def backward(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        engine = self.engines[self.model.optimizer]
        is_manual = not self.lightning_module.automatic_optimization
        if engine.has_gradients and is_manual and self.config.get(MANAGED_ACCUMULATION, True):
            self.refuse_accumulation()
        engine.has_gradients = True
        with engine.guard.explaining_errors():
            loss = super().backward(*arguments, scale_wrt_gas=False, **keywords)
        if self._is_accumulating:
            self._release_large_parameters()
        return loss

    @property
    def is_validating(self) -> bool:
        return bool(self.lightning_module.trainer.validating)

    @overrides
    def validation_step(self, *arguments: Any, **keywords: Any) -> object:
        result = super().validation_step(*arguments, **keywords)
        if self.is_fitting and fit_loop.is_last_validation_batch(self.lightning_module.trainer):
            self._release_large_parameters()
        return result

    @overrides
    def on_train_end(self) -> None:
        self._release_large_parameters()  # it also keeps the last edits, for an engine that evaluates

    def _release_large_parameters(self) -> None:
        """The script's hooks may now edit the weights, and must find a shard in each large parameter."""
        for engine in self.engines.values():
            if engine.guard.shards:
                engine.guard.shards.release_large()

    @property
    def gathers_weights(self) -> bool:
        return not all(getattr(parameter, "ds_persist", True) for parameter in self.lightning_module.parameters())

    @overrides
    def optimizer_step(self, optimizer: Optimizer, *arguments: Any, **keywords: Any) -> object:
        result = super().optimizer_step(optimizer, *arguments, **keywords)
        set_deepspeed_clipping(self.model, self.config["gradient_clipping"])
        return result

    @overrides
    def save_checkpoint(self, checkpoint: dict[str, Any], *arguments: Any, **keywords: Any) -> None:
        if self.zero_stage_3 and not self.engines:
            raise distcore.DistcoreError("at ZeRO stage 3 only the Trainer that has run fit() can save a checkpoint")
        checkpoint = checkpoint | self.step_counts()
        if _UNAVERAGED_WEIGHTS in checkpoint:  # Lightning drops "state_dict", and has DeepSpeed save the model
            checkpoint[folders.REPLACED_WEIGHTS] = checkpoint["state_dict"]
        super().save_checkpoint(checkpoint, *arguments, **keywords)

    @property
    @overrides
    def deepspeed_engine(self) -> DeepSpeedEngine:
        """The engine that saves and loads. One that evaluates has no optimizer's state, and at stage 3 cannot save."""
        return next((engine.native for engine in self.engines.values()), self.model)

    @overrides
    def load_checkpoint(self, path: Any, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        if not self.is_fitting:
            return self._read_weights(path, **keywords)
        self.refuse_unsafe_resume()
        self.require_same_partitions(path)
        checkpoint = super().load_checkpoint(path, *arguments, **keywords)
        self.resume_optimizers(checkpoint)
        set_deepspeed_clipping(self.model, self.config["gradient_clipping"])  # not the saved job's
        if folders.REPLACED_WEIGHTS in checkpoint:
            checkpoint["state_dict"] = checkpoint.pop(folders.REPLACED_WEIGHTS)
        return checkpoint

    def _read_weights(self, path: Any, **keywords: Any) -> dict[str, Any]:
        """DeepSpeed loads stage 3's weights only through an optimizer, and an engine for evaluating has none."""
        with self.job.activity("loading"):
            if folders.is_sharded(path):
                return folders.read_whole(path, weights_only=False, is_lazy=True)  # DeepSpeed's own loading trusts them
            checkpoint: dict[str, Any] = self.checkpoint_io.load_checkpoint(path, **keywords)
            return checkpoint

    @overrides
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if not self.is_fitting:  # otherwise DeepSpeed has loaded it
            with self.job.activity("loading"):
                _load_weights(self.lightning_module, checkpoint["state_dict"], strict, self.is_global_zero)


def _retire_engines_of(model: nn.Module) -> None:
    """Each ``fit()``, ``test()`` and so on has a new engine. An earlier one's hooks would take this one's gradients."""
    import distcore_deepspeed

    parameters = set(model.parameters())
    earlier = [engine for engine in _attached_engines if not parameters.isdisjoint(engine.module.parameters())]
    _attached_engines.difference_update(earlier)
    distcore_deepspeed.ZeroGuard.retire(earlier)


def _load_weights(model: nn.Module, saved: Mapping[str, Any], strict: bool, is_main: bool) -> None:
    """Like ``load_state_dict``, for a model whose parameters may be partitioned. Only one is whole at a time."""
    import deepspeed

    own = model.state_dict(keep_vars=True)
    partitioned = {name: value for name, value in own.items() if hasattr(value, "ds_id")}
    if strict and own.keys() != saved.keys():
        name = min(own.keys() ^ saved.keys())
        lacking = "checkpoint" if name in own else "model"
        raise distcore.DistcoreError(f"the {lacking} has no {name}; to load the rest, set strict_loading to False")
    for name, parameter in partitioned.items():
        if name in saved:
            if saved[name].shape != parameter.ds_shape:
                raise distcore.DistcoreError(f"{name} has another shape in the checkpoint: {tuple(saved[name].shape)}")
            with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
                if is_main:
                    parameter.data.copy_(saved[name].contiguous())
    rest = {name: value for name, value in saved.items() if name not in partitioned}
    whole = {name: value.contiguous() if hasattr(value, "contiguous") else value for name, value in rest.items()}
    model.load_state_dict(whole, strict=False)
