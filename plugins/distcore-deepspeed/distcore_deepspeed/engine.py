"""The training loop on DeepSpeed's engine, for every ZeRO stage and offload."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import deepspeed
import torch

import distcore
from distcore_deepspeed import checkpoint, internals, settings, weights
from distcore_deepspeed.config import NVME_BUFFER_SIZE, batch_terms
from distcore_deepspeed.settings import ZERO, look_up
from distcore_torch import Engine

#: Keys that replace the loop that ``prepare`` gives, or the checkpoints that it writes.
_OWN_LOOPS = (
    *(f"{ZERO}.zenflow", f"{ZERO}.reflow", f"{ZERO}.offload_optimizer.super_offload", f"{ZERO}.elastic_checkpoint"),
    *("compile.deepcompile", "hybrid_engine.enabled", "expert_parallel.enabled", "autotuning.enabled"),
    *("checkpoint.load_universal", "checkpoint.use_node_local_storage", "checkpoint.writer"),
)
_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


def refuse(key: str, message: str, hint: str) -> NoReturn:
    raise distcore.ConfigError(distcore.Finding.error("unsupported-setting", key, message, hint))


class DeepSpeedEngine(Engine):
    """``native`` is what ``deepspeed.initialize`` gave."""

    native: Any

    def _build(self, model: Any) -> None:
        internals.require_version()
        internals.forget_pipeline()
        config = self._config()
        self.model = weights.make_model(self.strategy, model)
        self._parts.apply_recompute(self.model)
        is_half = any(look_up(config, key) for key in settings.precision_switches(config).values())
        self._dtype = _HALF[self.strategy.plan.precision] if is_half else torch.float32
        module = self._lay_out(config)
        self._make_optimizer(self.model)
        if self.scheduler is not None and "scheduler" in config:
            refuse("deepspeed.config.scheduler", "make_optimizer gives a scheduler as well", "remove one of them")
        self._keep_trainable(module)
        self._is_zero = internals.has_loss_scale(config)
        if not self._is_zero:  # only ZeRO can be told to rescale; for the rest, one pass both scales and clips
            config["gradient_clipping"] = 0.0
        self.native = deepspeed.initialize(model=module, optimizer=self.optimizer, config=config)[0]
        if not self._is_zero:
            self.optimizer.register_step_pre_hook(self._scale_and_clip)

    def _config(self) -> dict[str, Any]:
        """``strategy.native``, where the plan's values stand in for "auto"."""
        plan, config = self.strategy.plan, copy.deepcopy(self.strategy.native)
        direct = "remove it, or hand strategy.native to deepspeed.initialize"
        if plan.parallel.model_parallel > 1:
            refuse("parallel.model_parallel", "prepare() has no tensor parallelism on DeepSpeed", "use backend: torch")
        for key in _OWN_LOOPS:
            if look_up(config, key) not in (None, False):
                refuse(f"deepspeed.config.{key}", f"prepare() cannot apply {key}", direct)
        if look_up(config, f"{ZERO}.compute_grad_norm") is False:
            refuse(f"deepspeed.config.{ZERO}.compute_grad_norm", "the engine reports grad_norm", direct)
        if config.get("gradient_allreduce_op", "mean") == "sum":
            refuse("deepspeed.config.gradient_allreduce_op", "the engine weighs each rank's gradient itself", direct)
        if config.pop("optimizer", None) is not None:
            _warn("deepspeed.config.optimizer is not applied, since make_optimizer gives the optimizer")
        if plan.parallel.zero_stage < 2 and config[ZERO].pop("overlap_comm", None) is True:
            _warn(f"deepspeed.config.{ZERO}.overlap_comm is not applied by prepare() below ZeRO stage 2")
        if "scheduler" in config and (unset := list(settings.automatic_keys(config["scheduler"]))):
            refuse(f"deepspeed.config.scheduler.{unset[0]}", 'only the Trainer fills in "auto"', "give it a value")
        for key in list(settings.automatic_keys(config)):
            block, _, name = key.rpartition(".")
            del (look_up(config, block) if block else config)[name]
        terms = batch_terms(plan) | {"micro_size": plan.batch.micro_size or 1}
        config |= {settings.BATCH_KEYS[name]: value for name, value in terms.items()}
        config["gradient_clipping"] = plan.gradient_clipping or 0.0
        config[ZERO]["stage"] = plan.parallel.zero_stage
        # Any number of backward passes may then come before a step.
        config["managed_gradient_accumulation"] = plan.parallel.pipeline_stage > 1
        return config

    def _lay_out(self, config: dict[str, Any]) -> Any:
        """Place ``self.model``'s weights, and give the module for ``deepspeed.initialize``."""
        model, device = self.model, self.strategy.device
        for buffer in model.buffers():
            weights.share(buffer, device)
        if self._dtype != torch.float32:
            model.register_forward_pre_hook(lambda _, *inputs: self._cast(inputs), with_kwargs=True)
        if self.strategy.plan.parallel.zero_stage < 3:
            return model.to(device)
        swapped = settings.nvme_blocks(config).get("offload_param")
        if swapped and swapped.get("buffer_size", NVME_BUFFER_SIZE) == NVME_BUFFER_SIZE:
            largest = max(getattr(parameter, "ds_numel", parameter.numel()) for parameter in model.parameters())
            shard = math.ceil(largest / self.strategy.plan.world_size)
            swapped["buffer_size"] = math.ceil(shard / 2**20) * 2**20
        for parameter in model.parameters():
            if parameter.is_floating_point() and self._dtype != torch.float32:
                parameter._ds_zero_init_dtype = self._dtype
        deepspeed.zero.Init(module=model, config_dict_or_path=config, dtype=self._dtype)
        return model

    def _cast(self, value: Any) -> Any:
        """DeepSpeed's half precision is that of the weights, so the model's inputs must follow."""
        if isinstance(value, torch.Tensor):
            return value.to(self._dtype) if value.is_floating_point() else value
        if type(value) is dict:
            return {key: self._cast(inner) for key, inner in value.items()}
        return type(value)(map(self._cast, value)) if type(value) in (list, tuple) else value

    def _keep_trainable(self, module: Any) -> None:
        """Leave in the optimizer what this rank trains. DeepSpeed drops empty groups, which a scheduler counts on."""
        is_sharded = self.strategy.plan.parallel.zero_stage > 0
        held = {parameter for parameter in module.parameters() if parameter.requires_grad or not is_sharded}
        self._groups = list(self.optimizer.param_groups)
        for group in self._groups:
            kept = [parameter in held for parameter in group["params"]]
            for key in group.keys() & {"params", "param_names"}:
                group[key] = [each for each, is_kept in zip(group[key], kept, strict=True) if is_kept]
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        self._members = [[names[parameter] for parameter in group["params"]] for group in self._groups]
        if not any(self.strategy.all_gather(any(self._members))):
            message = "its optimizer has nothing to train"
            refuse("make_optimizer", message, "give it the parameters of the model that make_optimizer is passed")
        self._fill_groups(module)
        self._used = [index for index, group in enumerate(self._groups) if group["params"]]

    def _fill_groups(self, module: Any) -> None:
        """Where ranks hold different parameters, see that they have the same groups."""

    def _backward(self, loss: Any) -> None:
        internals.backward(self.native, loss)

    def update(self) -> float:
        try:
            return super().update()
        finally:
            self.optimizer.param_groups = [self._groups[index] for index in self._used]

    def _update(self, scale: float) -> float:
        if self._is_zero:
            with internals.gradients_scaled(self.native, scale):
                self._step()
            norm = internals.measured_norm(self.native)
        else:
            self._scale, self._norm = scale, math.inf  # as it stays where DeepSpeed skips the step
            self._step()
            norm = self._norm
        self.optimizer.param_groups = list(self._groups)
        return norm

    def _step(self) -> None:
        self.native.step()

    def _scale_and_clip(self, *_: Any) -> None:
        parameters = [
            each for group in self.optimizer.param_groups for each in group["params"] if each.grad is not None
        ]
        is_wrapped = self.native.optimizer is not self.optimizer
        self._norm = self._scale * (internals.measured_norm(self.native) if is_wrapped else self._norm_of(parameters))
        limit = self.strategy.plan.gradient_clipping
        factor = self._scale * (min(limit / (self._norm + 1e-6), 1.0) if limit else 1.0)
        if factor != 1.0:
            for parameter in parameters:
                parameter.grad.mul_(factor)

    def _norm_of(self, parameters: list[Any]) -> float:
        gradients = [each.grad.coalesce().values() if each.grad.is_sparse else each.grad for each in parameters]
        return float(torch.nn.utils.get_total_norm(gradients))

    def _summary(self) -> checkpoint.Summary:
        return {
            "shapes": {
                name: list(getattr(each, "ds_shape", each.shape)) for name, each in self.model.named_parameters()
            },
            "members": self._members,
            "stage": self.strategy.plan.layout.coordinates(self.strategy.environment.global_rank or 0)["pipeline"],
        }

    def _save_state(self, folder: Path) -> None:
        checkpoint.save(self.strategy, self.native, folder, self._summary())

    def _load_state(self, folder: Path, manifest: Mapping[str, Any]) -> None:
        checkpoint.load(self.strategy, self.native, folder, manifest, self._summary())
        for index, group in zip(self._used, self.optimizer.param_groups, strict=True):
            self._groups[index] = group

    def full_state(self) -> dict[str, Any]:
        keep = self.strategy.is_main
        values = {parameter: self._whole(parameter) for parameter in self.model.parameters()}
        state = self.model.state_dict(keep_vars=True)
        for name, value in state.items():
            if isinstance(value, torch.Tensor):
                state[name] = values[value] if value in values else self._whole_buffer(value)
        return dict(state) if keep else {}

    def _whole(self, parameter: Any) -> Any:
        return weights.whole(self.native, parameter, keep=self.strategy.is_main)

    def _whole_buffer(self, buffer: Any) -> Any:
        return buffer.detach().to("cpu", copy=True)


def _warn(message: str) -> None:
    warnings.warn(message, distcore.DistcoreWarning, stacklevel=2)
