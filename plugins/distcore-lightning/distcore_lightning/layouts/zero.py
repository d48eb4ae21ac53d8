"""Lightning's DeepSpeedStrategy, on distcore-deepspeed's config and corrections, and on CPUs as well as GPUs."""

from __future__ import annotations

import importlib
import inspect
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

import distcore
from distcore_lightning import folders, packages
from distcore_lightning.config import presets, settings
from distcore_lightning.internals import overrides
from distcore_lightning.internals.strategies import call_before_zero_grad, takes_step_hooks
from distcore_lightning.layouts.base import Closure, Layout, refuse_lbfgs
from distcore_lightning.layouts.clipping import parameters_of
from distcore_lightning.layouts.devices import Distributed
from distcore_torch.guards import require_separate_memory

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from lightning_fabric.plugins import Precision

    from distcore_deepspeed import ZeroGuard

_CONFIG_PATH = "PL_DEEPSPEED_CONFIG_PATH"
MANAGED_ACCUMULATION = "managed_gradient_accumulation"
#: The key in a checkpoint for the step counts of parameters that were unused in some steps.
STEP_COUNTS = "distcore_zero_step_counts"


def _device_type(plan: distcore.Plan) -> str:
    wanted = plan.resources.accelerator
    return "cuda" if wanted == "gpu" or (wanted == "auto" and torch.cuda.is_available()) else "cpu"


def prepare(plan: distcore.Plan) -> dict[str, Any]:
    """Make this process ready for DeepSpeed, and return the keywords of DeepSpeedStrategy."""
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


@dataclass
class ZeroEngine:
    """One of DeepSpeed's engines that has an optimizer."""

    native: DeepSpeedEngine
    guard: ZeroGuard
    #: The names in each of the optimizer's groups, from before ZeRO flattened them.
    group_members: list[list[str]]
    #: Whether there has been a backward pass since the last update.
    has_gradients: bool = False

    def refuse_to_discard_gradients(self) -> None:
        if self.has_gradients:
            raise distcore.DistcoreError(
                "zero_grad() was called between a backward pass and the update, but ZeRO has already partitioned those "
                "gradients and would apply them all the same; use torch.autograd.grad() for gradients that are not to "
                "be applied, or use the preset deepspeed_stage_1 or fsdp2"
            )


class Zero(Layout, Distributed):
    """Leaves the gradients to ZeroGuard, which agrees on each update itself."""

    def on_connected(self) -> None:
        #: The keys are DeepSpeed's optimizers, which replace the script's.
        self.engines: dict[object, ZeroEngine] = {}
        super().on_connected()
        device = self.parallel_devices[0].type
        if device != _device_type(self.plan):  # DeepSpeed chose its device when it was imported
            raise settings.conflict("resources.accelerator", _device_type(self.plan), "accelerator", device)
        # Lightning adds and enables a missing section, but does not change an existing section.
        for section, prefix in (("fp16", "16"), ("bf16", "bf16")):
            if self._uses_autocast:
                self.config.setdefault(section, {"enabled": False})
            elif section in self.config:
                self.config[section]["enabled"] = self.precision_name.startswith(prefix)

    @property
    def zero_stage(self) -> int:
        return int(self.config.get("zero_optimization", {}).get("stage", 0))

    @property
    def _uses_autocast(self) -> bool:
        return bool(self.config.get("torch_autocast", {}).get("enabled"))

    @property
    def needs_fp32_weights(self) -> bool:
        return super().needs_fp32_weights and self._uses_autocast  # otherwise DeepSpeed keeps master weights

    def mixed_precision(self, precision: str, device: str) -> Precision:
        plugin: Precision = importlib.import_module(f"{self.package}.plugins").DeepSpeedPrecision(precision)
        return plugin

    @property
    @overrides
    def root_device(self) -> torch.device:
        device = super().root_device
        return torch.device("cpu", 0) if device.type == "cpu" else device  # DeepSpeed needs an index

    @overrides
    def setup_environment(self) -> None:
        """Replaces Lightning's method, which refuses a CPU, and any GPU whose index is not the local rank."""
        import deepspeed

        import distcore_deepspeed

        self.join_job()
        # DeepSpeed uses this as the index of its device.
        os.environ["LOCAL_RANK"] = str(self.local_rank if self.root_device.type == "cpu" else self.root_device.index)
        # This is the second call, now that the rank is known.
        distcore_deepspeed.prepare_runtime(self.config, self.root_device.type, timeout=self.job.group_timeout)
        self.accelerator.setup_device(self.root_device)
        importlib.import_module(f"{packages.fabric_of(self.package)}.utilities.seed").reset_seed()
        deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)

    def let_script_accumulate(self) -> bool:
        """Let any number of backward passes come before a step, and return whether DeepSpeed can do that."""
        import deepspeed

        zero = self.config.get("zero_optimization", {})
        reduces_early = zero.get("overlap_comm") and self.zero_stage < 2
        is_compiled = self.config.get("compile", {}).get("deepcompile")
        if not hasattr(deepspeed.DeepSpeedEngine, MANAGED_ACCUMULATION) or reduces_early or is_compiled:
            return False
        self.config[MANAGED_ACCUMULATION] = False
        return True

    def refuse_accumulation(self) -> NoReturn:
        import deepspeed

        message = f"with this config, DeepSpeed {deepspeed.__version__} cannot leave accumulation to the script's loop"
        hint = "use a Trainer's; or DeepSpeed 0.20.3 or later, without DeepCompile or overlap_comm below stage 2"
        raise distcore.ConfigError(distcore.Finding.error("unsupported-setting", "batch.accumulation", message, hint))

    @contextmanager
    def guarding(self, model: nn.Module, optimizer: Optimizer | None) -> Iterator[list[DeepSpeedEngine]]:
        """Call ``deepspeed.initialize`` in this block and append the engine to the list. It then gets a ZeroGuard."""
        import distcore_deepspeed

        refuse_lbfgs(optimizer, "DeepSpeed")
        if optimizer is not None and self.zero_stage > 0:
            self._require_elementwise(optimizer)
            require_separate_memory(self.job, model)
        if self.zero_stage_3:
            _refuse_compiled_modules(model)
        members = parameters_of([optimizer]) if optimizer else list(model.parameters())
        group_members = super().group_members(optimizer) if optimizer else []
        # DeepSpeed would copy its master weights from weights that it has already rounded to half precision.
        exact = {}
        if self.precision_name != "32-true" and not self._uses_autocast:
            whole = [parameter for parameter in members if not hasattr(parameter, "ds_id")]
            exact = {parameter: parameter.data for parameter in whole if parameter.dtype == torch.float32}
        made: list[DeepSpeedEngine] = []
        yield made
        (native,) = made
        guard = distcore_deepspeed.ZeroGuard(native, self.job, members)
        guard.set_master_weights(exact)
        guard.show_shards()
        engine = ZeroEngine(native, guard, group_members)
        self.engines[native.optimizer] = engine
        if optimizer is not None:
            _refuse_reading_the_loss(optimizer)
            vars(native.optimizer).setdefault("defaults", optimizer.defaults)  # for LearningRateMonitor
        if native.optimizer is not None and not hasattr(native.optimizer, "add_param_group"):
            native.optimizer.add_param_group = _refuse_new_group
        if native.zero_optimization_stage() > 1:
            call_before_zero_grad(native.optimizer, engine.refuse_to_discard_gradients)

    def _require_elementwise(self, optimizer: Optimizer) -> None:
        import distcore_deepspeed

        try:
            distcore_deepspeed.ZeroGuard.require_elementwise(optimizer, self.job)
        except distcore.ConfigError as error:  # it is worded for an Engine
            (finding,) = error.findings
            hint = f"use the preset ddp; or {finding.hint}"
            raise distcore.ConfigError.of("strategy", finding.message, hint, code=finding.code) from None

    def group_members(self, optimizer: Optimizer) -> list[list[str]]:
        return self.engines[optimizer].group_members if optimizer in self.engines else []

    @contextmanager
    def updating(self, optimizer: Optimizer, step: int, closure: Closure | None) -> Iterator[Closure | None]:
        """Only report a skipped update, since ZeroGuard does the skipping."""
        yield closure
        for engine in self.engines.values():
            if optimizer in (engine.native, engine.native.optimizer):
                engine.has_gradients = False
                self.was_update_skipped = not engine.native.was_step_applied()
                if not engine.native.fp16_enabled():  # in fp16, an overflow is routine
                    self.updates.add(step, float("nan") if self.was_update_skipped else 0.0)

    def scale_gradients(self, optimizer: Optimizer, factor: float) -> None:
        self.engines[optimizer].guard.scale_next_update(factor)

    def require_no_new_parameters(self) -> None:
        for engine in self.engines.values():
            engine.guard.require_no_new_parameters()

    @property
    def is_validating(self) -> bool:
        """Whether a validation is known to be running, for which a script may swap in averaged weights."""
        return False

    @contextmanager
    def _checkpointing(self) -> Iterator[None]:
        with ExitStack() as stack:
            for engine in self.engines.values():
                stack.enter_context(engine.guard.checkpointing(keeps_edits=not self.is_validating))
            yield

    @overrides
    def save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        with self._checkpointing():
            super().save_checkpoint(*arguments, **keywords)

    @overrides
    def load_checkpoint(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        with self._checkpointing():
            return super().load_checkpoint(*arguments, **keywords)

    def step_counts(self) -> dict[str, object]:
        """The entry to add to a checkpoint. It is a collective."""
        return {STEP_COUNTS: [engine.guard.state_dict() for engine in self.engines.values()]}

    def resume_optimizers(self, checkpoint: dict[str, Any]) -> None:
        for engine, counts in zip(self.engines.values(), checkpoint.pop(STEP_COUNTS, ()), strict=False):
            engine.guard.load_state_dict(counts)

    def require_same_partitions(self, path: str | Path) -> None:
        """DeepSpeed resumes only from its own checkpoints, and only with each rank's partition as it was."""
        if folders.is_from_deepspeed(path):
            own_layout = (self.world_size if self.zero_stage > 0 else 0, self.zero_stage_3)
            if folders.zero_layout(path) == own_layout or self.config.get("checkpoint", {}).get("load_universal"):
                return
        elif not folders.is_from_fsdp(path) and not os.path.isfile(path):
            return  # Lightning explains a wrong path
        reason = f"this job is {presets.name_of(self.plan)} with a world size of {self.world_size}"
        raise folders.cannot_resume(path, reason)

    def refuse_unsafe_resume(self) -> None:
        import distcore_deepspeed

        distcore_deepspeed.refuse_unsafe_resume(self.config)


def _refuse_compiled_modules(model: nn.Module) -> None:
    """Stage 3 replaces each module's table of parameters, and torch.compile's wrapper passes that to its module."""
    for name, module in model.named_modules():
        if hasattr(module, "_orig_mod"):
            raise distcore.DistcoreError(
                f"{name or 'the model'} is wrapped by torch.compile(), on which ZeRO stage 3 fails; "
                "leave it uncompiled, or use the preset deepspeed_stage_2 or fsdp2"
            )


class _AbsentLoss(torch.Tensor):
    """What an optimizer's closure returns under DeepSpeed. Most optimizers only hand it back."""

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise distcore.DistcoreError(
            "this optimizer reads the loss, but DeepSpeed neither runs a closure nor gives an optimizer whole "
            "gradients; use the preset ddp"
        )


def _refuse_reading_the_loss(optimizer: Optimizer) -> None:
    """DeepSpeed steps the optimizer without a closure. One that needs it would fail obscurely, or guess."""
    if not takes_step_hooks(optimizer) or "closure" not in inspect.signature(optimizer.step).parameters:
        return
    loss = torch.zeros(()).as_subclass(_AbsentLoss)

    def pass_closure(
        _: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        has_closure = len(arguments) > 1 or keywords.get("closure") is not None
        return None if has_closure else (arguments, keywords | {"closure": lambda: loss})

    optimizer.register_step_pre_hook(pass_closure)


def _refuse_new_group(group: object) -> NoReturn:
    raise distcore.DistcoreError(
        "add_param_group() cannot be used once ZeRO has partitioned the optimizer; give the optimizer every parameter "
        "from the start and freeze them after DeepSpeed is initialized, as in on_train_start(), or use the preset fsdp2"
    )
