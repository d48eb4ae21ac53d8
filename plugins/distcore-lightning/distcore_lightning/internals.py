"""The uses of Lightning's and torch's private API.

Lightning has no public way to learn that a Trainer has finished configuring a strategy, to start its ranks before
``fit()``, to switch off its handling of SIGTERM, or to read a checkpoint's position in the data. torch has none to tell
which of FSDP2's parameters were used, or to set the timeout of a mesh that Lightning has made.
"""

from __future__ import annotations

import importlib
import signal
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import distcore

_OLDEST = (2, 4)
_NEXT_MAJOR = (3, 0)

if TYPE_CHECKING:
    from datetime import timedelta
    from subprocess import Popen

    import torch
    from deepspeed import DeepSpeedEngine
    from lightning_fabric import Fabric
    from lightning_fabric.plugins.environments import ClusterEnvironment
    from lightning_fabric.strategies.launchers import _SubprocessScriptLauncher
    from pytorch_lightning import Trainer
    from torch.distributed import ProcessGroup
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    class Mixin(Any):  # type: ignore[misc]
        """The base of a mixin for classes of the Trainer and of Fabric, in either copy of Lightning."""
else:
    Mixin = object


def require_known_version(package: str) -> None:
    version = importlib.import_module(package.partition(".")[0]).__version__
    release = tuple(int(part) for part in version.split(".")[:2])
    if release < _OLDEST:
        raise distcore.PluginError(f"distcore-lightning needs Lightning 2.4 or later, not {version}; upgrade it")
    if release >= _NEXT_MAJOR:
        message = f"distcore-lightning is made for Lightning 2, and may not work with {version}"
        warnings.warn(message, distcore.DistcoreWarning, stacklevel=2)


class Connected(Mixin):
    """Calls ``on_connected`` once a Trainer or Fabric has set the accelerator, devices, nodes and precision."""

    #: The copy of Lightning that the class belongs to.
    package: str
    parallel_devices: list[torch.device]
    num_nodes: int
    requested_nodes = 1

    def _configure_launcher(self) -> None:
        self.requested_nodes = getattr(self, "_num_nodes", None) or self.num_nodes
        self.on_connected()

    def use_no_launcher(self) -> None:
        self._launcher: Any = None

    def use_fork_launcher(self) -> None:
        launchers = importlib.import_module(f"{self.package}.strategies.launchers")
        self._launcher = launchers._MultiProcessingLauncher(self, start_method="fork")

    def use_script_launcher(self, procs: int, start: Callable[[], list[Popen[bytes]]]) -> None:
        """Use Lightning's launcher, which relays signals and sets thread counts, but let ``start`` start the ranks."""
        self._launcher = script_launcher(self.package, self.cluster_environment, procs, self.num_nodes)
        self._launcher.launch = _LaunchAfterStart(self._launcher, start)

    def turn_into(self, other: Connected) -> None:
        """Become the strategy ``other``, and keep what the Trainer has set.

        Nothing plainer works: ``native`` is built before the Trainer's ``devices`` are known, the Trainer's reference
        to it cannot be reached from here, and Lightning tells strategies apart with ``isinstance``.
        """
        kept = ("_accelerator", "_precision_plugin", "_precision", "_checkpoint_io", "_layer_sync")
        state = vars(other) | {name: value for name, value in vars(self).items() if name in kept}
        devices = self.parallel_devices
        nodes = self.requested_nodes
        self.__class__ = type(other)
        self.__dict__ = state
        self.parallel_devices = devices
        self.num_nodes = nodes
        self._configure_launcher()

    def finish_fabric_config(self) -> None:
        self._format_config()
        self._config_initialized = True

    def set_mesh_shape(self, data: int, tensor: int) -> None:
        self._data_parallel_size = data
        self._tensor_parallel_size = tensor


class _LaunchAfterStart:
    """A launcher's ``launch`` method that first calls ``start``. Unlike a closure, it can be pickled."""

    def __init__(self, launcher: _SubprocessScriptLauncher, start: Callable[[], list[Popen[bytes]]]) -> None:
        self._launcher = launcher
        self._start = start

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self._launcher.procs = self._start()
        return type(self._launcher).launch(self._launcher, *arguments, **keywords)


def script_launcher(
    package: str, cluster_environment: ClusterEnvironment, procs: int, nodes: int
) -> _SubprocessScriptLauncher:
    """The launcher that runs the script again for each further rank, supports Hydra, and ends the job if one fails."""
    launchers = importlib.import_module(f"{package}.strategies.launchers")
    launcher: _SubprocessScriptLauncher = launchers._SubprocessScriptLauncher(cluster_environment, procs, nodes)
    return launcher


def release_stop_signals() -> None:
    """Remove a running Trainer's handling of TERM and USR1, so that distcore's works now and after ``fit()``.

    The Trainer's handler starts a broadcast that the other ranks do not expect, and then ends the run without saving.
    """
    for handler in getattr(signal.getsignal(signal.SIGTERM), "signal_handlers", ()):
        originals = getattr(getattr(handler, "__self__", None), "_original_handlers", {})
        originals.pop(signal.SIGUSR1, None)
        if signal.SIGTERM in originals:
            signal.signal(signal.SIGTERM, originals.pop(signal.SIGTERM) or signal.SIG_DFL)


def use_lightnings_signal_handlers(trainer: Trainer, enabled: bool) -> None:
    """Choose whether the Trainer's next run installs the handler that ``release_stop_signals`` describes.

    Without that handler, the broadcast of its flag before every batch would only make the host wait for the device.
    """
    methods = {
        "register_signal_handlers": trainer._signal_connector,
        "_broadcast_sigterm_tensor": trainer.fit_loop.epoch_loop,
    }
    for name, owner in methods.items():
        vars(owner).pop(name, None)
        if not enabled:
            vars(owner)[name] = do_nothing


def do_nothing() -> None:
    pass


class SavedProgress:
    """The position of the training loop in a Trainer's checkpoint."""

    def __init__(self, checkpoint: Mapping[str, Any]) -> None:
        loop = checkpoint["loops"]["fit_loop"]
        epochs = loop["epoch_progress"]["current"]
        self._batches = loop["epoch_loop.batch_progress"]
        is_epoch_open = epochs["started"] > epochs["processed"]
        self._is_mid_epoch = is_epoch_open and not self._batches["is_last_batch"]
        #: The epoch whose data is read next.
        self.epoch: int = epochs["processed"] + (is_epoch_open and not self._is_mid_epoch)
        #: Whether the data loader saved its own position.
        self.has_loader_state = bool(loop["state_dict"].get("combined_loader"))

    @property
    def batches(self) -> int:
        """How many batches of ``epoch`` were trained on."""
        return int(self._batches["current"]["processed"]) if self._is_mid_epoch else 0

    def move_to(self, batches: int) -> None:
        shift = batches - self.batches
        for counters in (self._batches["current"], self._batches["total"]):
            for name in counters:
                counters[name] += shift


def set_group_timeout(group: ProcessGroup, timeout: timedelta) -> None:
    import torch.distributed as dist

    if hasattr(group, "set_timeout"):
        group.set_timeout(timeout)
    else:
        dist.distributed_c10d._set_pg_timeout(timeout, group)


class FSDPParameter:
    """One of the parameters that an FSDP2 unit manages."""

    def __init__(self, state: FSDPParam) -> None:
        self._state = state

    @property
    def sharded(self) -> torch.Tensor:
        return self._state.sharded_param

    @property
    def gathered(self) -> torch.Tensor | None:
        """The unsharded copy that the forward pass uses, or None before the first pass."""
        return getattr(self._state, "_unsharded_param", None)


def fsdp_parameters(unit: FSDPModule) -> list[FSDPParameter]:
    """The parameters that ``unit`` manages. This needs torch 2.13 or later."""
    return [FSDPParameter(each) for group in unit._get_fsdp_state()._fsdp_param_groups for each in group.fsdp_params]


def takes_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """An optimizer that wraps another often does not call ``Optimizer.__init__``, which sets up the hooks."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def set_deepspeed_clipping(engine: DeepSpeedEngine, norm: float) -> None:
    """Set the norm in both places where DeepSpeed keeps it: in its config, and in its optimizer."""
    engine._config.gradient_clipping = norm
    if engine.optimizer is not None and hasattr(engine.optimizer, "clip_grad"):
        engine.optimizer.clip_grad = norm


def attach_to_fabric(model: torch.nn.Module, fabric: Fabric, package: str) -> None:
    """Do for a LightningModule what ``fabric.setup`` does besides wrapping: set its ``device`` and ``fabric``."""
    importlib.import_module(f"{package}.utilities.device_dtype_mixin")._update_properties(model, device=fabric.device)
    if hasattr(model, "_fabric"):
        model.fabric = fabric  # type: ignore[assignment]


def call_before_zero_grad(optimizer: Any, callback: Callable[[], None]) -> None:
    """Call back when the script, rather than DeepSpeed, calls ``zero_grad``.

    Nothing plainer than a subclass works: the script holds Lightning's wrapper, which inherits from the optimizer's
    class and so does not see an attribute of the instance.
    """
    base = type(optimizer)

    def zero_grad(self: object, *arguments: object, **keywords: object) -> None:
        if self is not optimizer:
            callback()
        base.zero_grad(optimizer, *arguments, **keywords)

    optimizer.__class__ = type(base.__name__, (base,), {"zero_grad": zero_grad})
