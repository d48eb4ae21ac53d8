"""The training loop on DeepSpeed's engine, for every ZeRO stage and offload."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist

from distcore_deepspeed import internals
from distcore_deepspeed.config import settings
from distcore_deepspeed.config.build import NVME_BUFFER_SIZE
from distcore_deepspeed.config.settings import look_up
from distcore_deepspeed.engine import checkpoint
from distcore_deepspeed.engine.config import engine_config, refuse
from distcore_torch import Engine

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
#: Optimizers whose update of one element depends on the rest of its tensor.
_NEED_SHAPES = ("Adafactor", "Muon", "Lamb", "LAMB", "LARS", "Lars", "Shampoo")


class DeepSpeedEngine(Engine):
    """``native`` is what ``deepspeed.initialize`` gave."""

    native: Any

    def lay_out(self, model: Any) -> None:
        internals.require_version()
        internals.forget_pipeline()
        config = engine_config(self.strategy)
        self.model = self._make_model(model)
        self.parts.apply_recompute(self.model)
        is_half = any(look_up(config, key) for key in settings.precision_switches(config).values())
        self._dtype = _HALF[self.strategy.plan.precision] if is_half else torch.float32
        module = self._place(config)
        with internals.showing_shapes(self.model):
            self.create_optimizer(self.model)
        if self.scheduler is not None and "scheduler" in config:
            refuse("deepspeed.config.scheduler", "make_optimizer gives a scheduler as well", "remove one of them")
        self._keep_trainable(module)
        self._is_zero = internals.has_loss_scale(config)
        if self.strategy.plan.parallel.zero_stage and (kind := type(self.optimizer).__name__) in _NEED_SHAPES:
            message = f"ZeRO gives the optimizer flat slices of the parameters, on which {kind} would update wrongly"
            refuse("make_optimizer", message, "use an element-wise optimizer such as AdamW, or zero_stage 0")
        if not self._is_zero:  # only ZeRO can be told to rescale; for the rest, one pass both scales and clips
            config["gradient_clipping"] = 0.0
        with internals.without_trial_step(self.optimizer):
            self.native = deepspeed.initialize(model=module, optimizer=self.optimizer, config=config)[0]
        self._masters = internals.whole_masters(self.native)
        self._scale_loss = internals.loss_scaling(self.native)
        if not self._is_zero:
            self.optimizer.register_step_pre_hook(self._scale_and_clip)

    def _make_model(self, source: Any) -> Any:
        """The module, or what the factory makes. Only rank 0's values count.

        ``zero.Init`` shards a parameter as soon as its module is finished, so a parent's ``nn.init`` on it silently
        does nothing. Instead rank 0 calls the factory plainly, and the others hold only untouched address space.
        """
        parallel = self.strategy.plan.parallel
        if isinstance(source, torch.nn.Module) or (parallel.zero_stage < 3 and parallel.pipeline_stage == 1):
            model = source if isinstance(source, torch.nn.Module) else source()
            self.require_same_model(model)
            values: dict[str, Any] = {}
        else:
            model, values = self.build_on_meta_device(source)
        for name, tensor in model.named_parameters():
            if tensor.is_meta:
                self.replace_data(
                    tensor, values.pop(name) if name in values else torch.empty_like(tensor, device="cpu")
                )
            tensor.data = tensor.data.contiguous()  # DeepSpeed cannot send one in another format, such as channels_last
        return model

    def _share(self, tensor: Any) -> None:
        """Move it to the device, with rank 0's values."""
        tensor.data = tensor.data.to(self.strategy.device).contiguous()
        dist.broadcast(tensor.data.view(-1).view(torch.uint8), 0)

    def _place(self, config: dict[str, Any]) -> Any:
        """Place ``self.model``'s weights, and give the module for ``deepspeed.initialize``."""
        model, device = self.model, self.strategy.device
        for buffer in model.buffers():
            self._share(buffer)
        if self._dtype != torch.float32:
            model.register_forward_pre_hook(lambda _, *inputs: self._cast(inputs), with_kwargs=True)
        if self.strategy.plan.parallel.zero_stage < 3:
            return model.to(device)
        swapped = settings.nvme_blocks(config).get("offload_param")
        if swapped and swapped.get("buffer_size", NVME_BUFFER_SIZE) == NVME_BUFFER_SIZE:
            largest = max(getattr(parameter, "ds_numel", parameter.numel()) for parameter in model.parameters())
            shard = math.ceil(largest / self.strategy.plan.world_size)
            swapped["buffer_size"] = math.ceil(shard / 2**20) * 2**20
        if self._dtype != torch.float32:
            internals.shard_as(model, self._dtype)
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
        for parameter in self.optimizer.state.keys() - held:  # Adagrad makes its state at once
            del self.optimizer.state[parameter]
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        self._members = [[names[parameter] for parameter in group["params"]] for group in self._groups]
        if not any(self.strategy.all_gather(any(self._members))):
            message = "its optimizer has nothing to train"
            refuse("make_optimizer", message, "give it the parameters of the model that make_optimizer is passed")
        self._fill_groups(module)
        self._used = [index for index, group in enumerate(self._groups) if group["params"]]

    def _fill_groups(self, module: Any) -> None:
        """Where ranks hold different parameters, see that they have the same groups."""

    def add_gradients(self, loss: Any) -> None:
        internals.backward(self.native, self._scale_loss(loss))

    def step_scheduler(self) -> None:
        """A scheduler counts on the empty groups that DeepSpeed has dropped."""
        self.optimizer.param_groups = list(self._groups)
        try:
            super().step_scheduler()
        finally:
            self.optimizer.param_groups = [self._groups[index] for index in self._used]

    def apply_gradients(self, scale: float) -> float:
        if self._is_zero:
            with internals.gradients_scaled(self.native, scale):
                self._step()
            norm = internals.measured_norm(self.native)
        else:
            self._scale, self._norm = scale, math.inf  # as it stays where DeepSpeed skips the step
            self._step()
            norm = self._norm
        return norm

    def _step(self) -> None:
        self.native.step()

    def _scale_and_clip(self, *_: Any) -> None:
        parameters = [
            each for group in self.optimizer.param_groups for each in group["params"] if each.grad is not None
        ]
        norm = internals.measured_norm(self.native) if self._masters is None else self._norm_of(self._masters)
        self._norm = self._scale * norm
        limit = self.strategy.plan.gradient_clipping
        factor = self._scale * (min(limit / (self._norm + 1e-6), 1.0) if limit else 1.0)
        if factor != 1.0:
            for parameter in parameters:
                parameter.grad.mul_(factor)

    def _norm_of(self, masters: Mapping[Any, Any]) -> float:
        gradients = [master.grad for master in masters.values() if master.grad is not None]
        return float(torch.nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients]))

    def _summary(self) -> checkpoint.Summary:
        return {
            "shapes": {
                name: list(getattr(each, "ds_shape", each.shape)) for name, each in self.model.named_parameters()
            },
            "members": self._members,
            "stage": self.strategy.plan.layout.coordinates(self.strategy.environment.global_rank or 0)["pipeline"],
        }

    def write_state(self, folder: Path) -> None:
        checkpoint.save(self.strategy, self.native, folder, self._summary())

    def read_state(self, folder: Path, manifest: Mapping[str, Any]) -> None:
        checkpoint.load(self.strategy, self.native, folder, manifest, self._summary(), self.together)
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
        return self._gather(parameter, keep=self.strategy.is_main)

    def _gather(self, parameter: Any, keep: bool) -> Any:
        """A copy on the CPU where ``keep``, in full precision where the optimizer has that. It is a collective."""
        master = None
        if self._masters is not None:
            master = self._masters.get(parameter)
        elif parameter.requires_grad and parameter.dtype != torch.float32:
            master = deepspeed.utils.safe_get_full_fp32_param(parameter)
        if master is not None:
            return master.detach().to("cpu", copy=True) if keep else None
        with deepspeed.zero.GatheredParameters([parameter]):
            return parameter.detach().to("cpu", copy=True) if keep else None

    def _whole_buffer(self, buffer: Any) -> Any:
        return buffer.detach().to("cpu", copy=True)
