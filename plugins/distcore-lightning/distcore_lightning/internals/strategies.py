"""The private parts of Lightning's strategies and launchers.

Lightning has no public way to learn that a Trainer has finished configuring a strategy, to start its ranks before
``fit()``, or to see the arguments of ``fit()``.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from distcore_lightning.internals import Mixin, do_nothing, overrides, replace

if TYPE_CHECKING:
    from subprocess import Popen

    import torch
    from deepspeed import DeepSpeedEngine
    from lightning_fabric import Fabric
    from lightning_fabric.plugins.environments import ClusterEnvironment
    from lightning_fabric.strategies.launchers import _SubprocessScriptLauncher


class Connected(Mixin):
    """Calls ``on_connected`` once a Trainer or Fabric has set the accelerator, devices, nodes and precision."""

    #: The copy of Lightning that the class belongs to.
    package: str
    parallel_devices: list[torch.device]
    num_nodes: int
    requested_nodes = 1

    @overrides
    def _configure_launcher(self) -> None:
        self.requested_nodes = getattr(self, "_num_nodes", None) or self.num_nodes
        self.on_connected()

    def use_no_launcher(self) -> None:
        replace(self, "_launcher", None)

    def use_fork_launcher(self) -> None:
        launchers = importlib.import_module(f"{self.package}.strategies.launchers")
        replace(self, "_launcher", launchers._MultiProcessingLauncher(self, start_method="fork"))

    def use_script_launcher(self, procs: int, start: Callable[[], list[Popen[bytes]]]) -> None:
        """Use Lightning's launcher, which relays signals and sets thread counts, but let ``start`` start the ranks."""
        launcher = script_launcher(self.package, self.cluster_environment, procs, self.num_nodes)
        replace(launcher, "launch", _LaunchAfterStart(launcher, start))
        replace(self, "_launcher", launcher)

    def intercept_runs(self, prepare: Callable[[Any, tuple[Any, ...]], tuple[Any, ...]]) -> None:
        """Pass the Trainer and the arguments of each ``fit()``, ``test()`` and so on through ``prepare``."""
        launcher = self.launcher or _InThisProcess()
        if not isinstance(launcher.launch, _PreparedLaunch):
            replace(launcher, "launch", _PreparedLaunch(launcher, prepare))
        replace(self, "_launcher", launcher)

    def turn_into(self, other: Connected) -> None:
        """Become the strategy ``other``, and keep what the Trainer has set.

        Nothing plainer works: ``native`` is built before the Trainer's ``devices`` are known, the Trainer's reference
        to it cannot be reached from here, and Lightning tells strategies apart with ``isinstance``.
        """
        precision = "_precision_plugin" if hasattr(type(self), "precision_plugin") else "_precision"
        kept = {name: getattr(self, name) for name in ("_accelerator", precision, "_checkpoint_io")}
        layer_sync = self._layer_sync
        devices = self.parallel_devices
        nodes = self.requested_nodes
        self.__class__ = type(other)
        self.__dict__ = dict(vars(other))
        for name, value in kept.items():
            replace(self, name, value)
        if layer_sync is not None:
            replace(self, "_layer_sync", layer_sync)
        self.parallel_devices = devices
        self.num_nodes = nodes
        self._configure_launcher()

    def finish_fabric_config(self) -> None:
        self._format_config()
        replace(self, "_config_initialized", True)

    def set_mesh_shape(self, data: int, tensor: int) -> None:
        replace(self, "_data_parallel_size", data)
        replace(self, "_tensor_parallel_size", tensor)


class _LaunchAfterStart:
    """A launcher's ``launch`` method that first calls ``start``. Unlike a closure, it can be pickled."""

    def __init__(self, launcher: _SubprocessScriptLauncher, start: Callable[[], list[Popen[bytes]]]) -> None:
        self._launcher = launcher
        self._start = start

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        replace(self._launcher, "procs", self._start())
        return type(self._launcher).launch(self._launcher, *arguments, **keywords)


class _PreparedLaunch:
    """A launcher's ``launch`` method that first lets ``prepare`` change the arguments."""

    def __init__(self, launcher: object, prepare: Callable[[Any, tuple[Any, ...]], tuple[Any, ...]]) -> None:
        self._launcher: Any = launcher
        self._patched_launch = vars(launcher).get("launch")
        self._prepare = prepare

    def __call__(self, function: Callable[..., object], *arguments: Any, trainer: object, **keywords: Any) -> Any:
        launch = self._patched_launch or type(self._launcher).launch.__get__(self._launcher)
        return launch(function, *self._prepare(trainer, arguments), trainer=trainer, **keywords)


class _InThisProcess:
    """A Trainer's launcher that starts nothing."""

    is_interactive_compatible = True
    kill = do_nothing

    def launch(self, function: Callable[..., object], *arguments: Any, trainer: object, **keywords: Any) -> object:
        return function(*arguments, **keywords)


def script_launcher(
    package: str, cluster_environment: ClusterEnvironment, procs: int, nodes: int
) -> _SubprocessScriptLauncher:
    """The launcher that runs the script again for each further rank, supports Hydra, and ends the job if one fails."""
    launchers = importlib.import_module(f"{package}.strategies.launchers")
    launcher: _SubprocessScriptLauncher = launchers._SubprocessScriptLauncher(cluster_environment, procs, nodes)
    return launcher


def takes_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """An optimizer that wraps another often does not call ``Optimizer.__init__``, which sets up the hooks."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def set_deepspeed_clipping(engine: DeepSpeedEngine, norm: float) -> None:
    """Set the norm in both places where DeepSpeed keeps it: in its config, and in its optimizer."""
    replace(engine._config, "gradient_clipping", norm)
    if engine.optimizer is not None and engine.optimizer is not engine.basic_optimizer:
        replace(engine.optimizer, "clip_grad", norm)


def attach_to_fabric(model: torch.nn.Module, fabric: Fabric, package: str) -> None:
    """Do for a LightningModule what ``fabric.setup`` does besides wrapping: set its ``device`` and ``fabric``."""
    importlib.import_module(f"{package}.utilities.device_dtype_mixin")._update_properties(model, device=fabric.device)
    if isinstance(getattr(type(model), "fabric", None), property):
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


def is_in_backward_pass() -> bool:
    """Whether autograd is running, as it is when it computes a layer's activations again."""
    import torch

    return bool(torch._C._current_graph_task_id() != -1)
