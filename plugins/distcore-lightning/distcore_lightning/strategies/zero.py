"""Lightning's DeepSpeedStrategy, on distcore-deepspeed's config and on CPUs as well as GPUs."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

import distcore
from distcore_lightning import packages
from distcore_lightning.config import settings
from distcore_lightning.strategies.loops import FabricLoop, TrainerLoop
from distcore_lightning.strategies.placement import Distributed

_CONFIG_PATH = "PL_DEEPSPEED_CONFIG_PATH"
_MANAGED = "managed_gradient_accumulation"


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


class Zero(Distributed):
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

        import distcore_deepspeed

        self.join_job()
        distcore_deepspeed.prepare_runtime(self.config, self.root_device.type)  # again, now that the rank is known
        self.accelerator.setup_device(self.root_device)
        importlib.import_module(f"{packages.fabric_of(self.package)}.utilities.seed").reset_seed()
        # DeepSpeed takes this for the index of its device.
        os.environ["LOCAL_RANK"] = str(self.local_rank if self.root_device.type == "cpu" else self.root_device.index)
        deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)

    def refuse_unsafe_resume(self) -> None:
        import distcore_deepspeed

        distcore_deepspeed.refuse_unsafe_resume(self.config)


class TrainerZero(TrainerLoop, Zero):
    """Leaves accumulation to the Trainer, as under DDP.

    Lightning's own strategy leaves it to DeepSpeed, which divides the loss a second time and counts its windows across
    the end of an epoch.
    """

    handles_gradient_accumulation = False
    _is_accumulating = False

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """The Trainer runs every batch of a window but the last inside this."""
        self._is_accumulating = True
        try:
            yield
        finally:
            self._is_accumulating = False

    def training_step(self, *arguments: Any, **keywords: Any) -> Any:
        self.model.set_gradient_accumulation_boundary(not self._is_accumulating)
        return super().training_step(*arguments, **keywords)

    def backward(self, *arguments: Any, **keywords: Any) -> Any:
        return super().backward(*arguments, scale_wrt_gas=False, **keywords)

    def connect(self, model: Any) -> None:
        super().connect(model)
        # Without this key DeepSpeed clips at 1.0, and with it Lightning ignores the Trainer's value.
        self.config["gradient_clipping"] = model.trainer.gradient_clip_val or 0.0

    def load_checkpoint(self, *arguments: Any, **keywords: Any) -> Any:
        if self.lightning_module.trainer.state.fn == "fit":
            self.refuse_unsafe_resume()
        return super().load_checkpoint(*arguments, **keywords)


class FabricZero(FabricLoop, Zero):
    """Makes DeepSpeed follow the same loop as DDP: backward for each micro-batch, then clip, then one step."""

    def setup_environment(self) -> None:
        import deepspeed

        super().setup_environment()
        zero = self.config.get("zero_optimization", {})
        has_early_reduction = zero.get("overlap_comm") and zero.get("stage", 0) < 2
        is_compiled = self.config.get("compile", {}).get("deepcompile")
        if hasattr(deepspeed.DeepSpeedEngine, _MANAGED) and not has_early_reduction and not is_compiled:
            self.config[_MANAGED] = False
        elif (self.plan.batch.accumulation or 1) > 1:
            message = f"with this config, DeepSpeed {deepspeed.__version__} cannot leave accumulation to Fabric's loop"
            hint = "use a Trainer; or a DeepSpeed of 0.20.3 or later, without DeepCompile or overlap_comm below stage 2"
            finding = distcore.Finding.error("unsupported-setting", "batch.accumulation", message, hint)
            raise distcore.ConfigError(finding)
        self.config["gradient_accumulation_steps"] = 1
        self.engines: dict[int, Any] = {}
        self.finish_fabric_config()

    def setup_module_and_optimizers(self, *arguments: Any, **keywords: Any) -> Any:
        result = super().setup_module_and_optimizers(*arguments, **keywords)
        self.engines[id(result[1][0])] = result[0]
        return result

    def optimizer_step(self, optimizer: Any, **keywords: Any) -> Any:
        """Fabric steps the bare optimizer, which skips the engine's reduction of accumulated gradients."""
        self._has_clipped = True
        return super().optimizer_step(self.engines.get(id(optimizer), optimizer), **keywords)

    def clip_norm(self, module: Any, optimizer: Any, max_norm: float, norm_type: float = 2.0, **keywords: Any) -> None:
        """The engine clips as it steps, to the norm that it was made with."""
        if (max_norm, norm_type) != (self.config["gradient_clipping"], 2.0):
            message = f"DeepSpeed clips only to the config's 2-norm, and the script asks for a {norm_type:g}-norm of"
            hint = f"set gradient_clipping to {max_norm}"
            finding = distcore.Finding.error("script-conflict", "gradient_clipping", f"{message} {max_norm}", hint)
            raise distcore.ConfigError(finding)

    def without_sync(self, fabric: Any, model: Any, enabled: bool) -> AbstractContextManager[None]:
        return nullcontext()  # the engine decides when to reduce

    def load_checkpoint(self, path: Any, state: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(state, dict) and any(hasattr(value, "param_groups") for value in state.values()):
            self.refuse_unsafe_resume()
        return super().load_checkpoint(path, state, *arguments, **keywords)
