"""Lightning's DeepSpeedStrategy, on distcore-deepspeed's config and on CPUs as well as GPUs."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import distcore
from distcore_lightning import settings
from distcore_lightning.loops import TrainerLoop
from distcore_lightning.placement import Ranks

_CONFIG_PATH = "PL_DEEPSPEED_CONFIG_PATH"


def _device_type(plan: distcore.Plan) -> str:
    import torch

    wanted = plan.resources.accelerator
    return "cuda" if wanted == "gpu" or (wanted == "auto" and torch.cuda.is_available()) else "cpu"


def prepare(plan: distcore.Plan) -> dict[str, Any]:
    """Make this process ready for DeepSpeed, and give the keywords of DeepSpeedStrategy."""
    import distcore_deepspeed

    if find_spec("deepspeed") is None:
        raise distcore.PluginError(
            "this strategy needs deepspeed, which is not installed; install your own build, or a tested one from "
            "distcore's checkout: pip install './plugins/distcore-deepspeed[framework]'"
        )
    if os.environ.get(_CONFIG_PATH):
        message = f"{_CONFIG_PATH} is ignored, since distcore's config decides; unset it, or pass that file with -c"
        warnings.warn(message, distcore.DistcoreWarning, stacklevel=2)
    config = distcore.expand(settings.deepspeed_config(plan))
    distcore_deepspeed.prepare_runtime(config, _device_type(plan))
    parameters = config.get("zero_optimization", {}).get("offload_param") or {}
    return {"config": config, "remote_device": "nvme" if parameters.get("device") == "nvme" else None}


class Zero(Ranks):
    def on_connected(self) -> None:
        super().on_connected()
        device = self.parallel_devices[0].type
        if device != _device_type(self.plan):  # DeepSpeed fixed its own when it was imported
            raise settings.conflict("resources.accelerator", _device_type(self.plan), "accelerator", device)
        # Lightning switches on a section that is missing, and leaves alone one that is there.
        precision = getattr(self, self.precision_attribute).precision
        for section, prefix in (("fp16", "16"), ("bf16", "bf16")):
            if self.config.get("torch_autocast", {}).get("enabled"):
                self.config.setdefault(section, {"enabled": False})
            elif section in self.config:
                self.config[section]["enabled"] = precision.startswith(prefix)

    def mixed_precision(self, precision: str, device: str) -> Any:
        return importlib.import_module(f"{self.package}.plugins").DeepSpeedPrecision(precision)

    @property
    def root_device(self) -> Any:
        device = super().root_device
        return type(device)("cpu", 0) if device.type == "cpu" else device  # DeepSpeed needs an index

    def setup_environment(self) -> None:
        """In place of Lightning's, which refuses a CPU, and any GPU whose index is not the local rank."""
        import deepspeed
        import torch.distributed as dist

        self.join()
        self.accelerator.setup_device(self.root_device)
        importlib.import_module(f"{self.package}.utilities.seed").reset_seed()
        # DeepSpeed takes this for the index of its device.
        os.environ["LOCAL_RANK"] = str(self.local_rank if self.root_device.type == "cpu" else self.root_device.index)
        deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)

    def refuse_unsafe_resume(self) -> None:
        import distcore_deepspeed

        distcore_deepspeed.refuse_unsafe_resume(self.config)


class TrainerZero(TrainerLoop, Zero):
    def connect(self, model: Any) -> None:
        super().connect(model)
        # Without this key DeepSpeed clips at 1.0, and with it Lightning ignores the Trainer's value.
        self.config["gradient_clipping"] = model.trainer.gradient_clip_val or 0.0

    def load_checkpoint(self, *arguments: Any, **keywords: Any) -> Any:
        if self.lightning_module.trainer.state.fn == "fit":
            self.refuse_unsafe_resume()
        return super().load_checkpoint(*arguments, **keywords)


class FabricZero(Zero):
    def setup_environment(self) -> None:
        super().setup_environment()
        self.config["gradient_accumulation_steps"] = self.plan.batch.accumulation or 1
        self.finish_fabric_config()

    def load_checkpoint(self, path: Any, state: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(state, dict) and any(hasattr(value, "param_groups") for value in state.values()):
            self.refuse_unsafe_resume()
        return super().load_checkpoint(path, state, *arguments, **keywords)

    def take_micro_batch(self, fabric: Any, model: Any, optimizer: Any, compute_loss: Callable[[], Any]) -> Any:
        """The engine scales the loss, counts the micro-batches, clips and clears the gradients."""
        loss = compute_loss()
        fabric.backward(loss, model=model)
        optimizer.step()
        return loss.detach()
