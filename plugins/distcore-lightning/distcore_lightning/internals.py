"""Every use of Lightning's private API.

Lightning has no public way to learn that a Trainer has finished configuring a strategy, to start its ranks before
``fit()``, or to switch off its handling of SIGTERM.
"""

from __future__ import annotations

import importlib
import signal
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import distcore

_OLDEST, _NEXT_MAJOR = (2, 4), (3, 0)

if TYPE_CHECKING:
    from subprocess import Popen

    import torch
    from lightning_fabric.plugins.environments import ClusterEnvironment
    from lightning_fabric.strategies.launchers import _SubprocessScriptLauncher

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
        devices, nodes = self.parallel_devices, self.requested_nodes
        self.__class__, self.__dict__ = type(other), state
        self.parallel_devices, self.num_nodes = devices, nodes
        self._configure_launcher()

    def finish_fabric_config(self) -> None:
        self._format_config()
        self._config_initialized = True

    def set_mesh_shape(self, data: int, tensor: int) -> None:
        self._data_parallel_size, self._tensor_parallel_size = data, tensor


class _LaunchAfterStart:
    """A launcher's ``launch`` method that first calls ``start``. Unlike a closure, it can be pickled."""

    def __init__(self, launcher: _SubprocessScriptLauncher, start: Callable[[], list[Popen[bytes]]]) -> None:
        self._launcher, self._start = launcher, start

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
