"""Choose the devices of a Lightning strategy, from the config, the launcher and the script's own keywords."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

import distcore
from distcore_lightning import packages
from distcore_lightning.config import checks, settings
from distcore_lightning.internals import overrides, replace
from distcore_lightning.internals.strategies import Connected
from distcore_lightning.job import LightningJob
from distcore_lightning.ranks import children
from distcore_lightning.ranks.membership import Membership

if TYPE_CHECKING:
    from lightning_fabric.plugins import Precision


def set_rank_zero_only(position: distcore.ClusterEnvironment) -> None:
    """Lightning guesses its rank at import, and guesses wrong under MPI and in a pod."""
    from lightning_utilities.core.rank_zero import rank_zero_only

    replace(rank_zero_only, "rank", position.global_rank or 0)


class Configured(Connected):
    """Applies the config to a Trainer or Fabric, also where the script passes it only ``native``."""

    #: The distcore strategy that built this Lightning strategy.
    job: LightningJob

    @property
    def membership(self) -> Membership:
        return self.job.membership

    @property
    def plan(self) -> distcore.Plan:
        return self.job.plan

    @property
    def precision_attribute(self) -> str:
        return "precision" if self.package in packages.FABRIC else "precision_plugin"

    @property
    def precision_name(self) -> str:
        """Lightning's name for the precision in use, such as ``bf16-mixed``."""
        return str(getattr(self, self.precision_attribute).precision)

    def on_connected(self) -> None:
        self.membership.refresh()
        device = self.parallel_devices[0].type
        wanted = self.plan.resources.accelerator
        if wanted != "auto" and (wanted == "cpu") != (device == "cpu"):
            raise settings.conflict("resources.accelerator", wanted, "accelerator", device)
        self._apply_precision(device)

    def on_joined(self) -> None:
        """Called when this process has joined the job, at the start of each run of a Trainer or of Fabric."""

    def _apply_precision(self, device: str) -> None:
        wanted = settings.precision(self.plan)
        given = self.precision_name
        if wanted is None or wanted == given:
            return
        plugin = self.mixed_precision(wanted, device) if wanted != "32-true" else None
        if given != "32-true":
            raise settings.conflict("precision", wanted, "precision", given)
        replace(self, self.precision_attribute, plugin)

    def mixed_precision(self, precision: str, device: str) -> Precision:
        if precision == "16-mixed" and device == "cpu":
            raise distcore.ConfigError(checks.NO_FP16_ON_CPU)
        plugin: Precision = importlib.import_module(f"{self.package}.plugins").MixedPrecision(precision, device)
        return plugin

    def resolve_devices_and_nodes(self) -> tuple[int, int]:
        """The ranks on this node, and the nodes. The config overrides Lightning's defaults; other values must agree."""
        plan = self.plan
        devices = len(self.parallel_devices)
        nodes = self.requested_nodes
        is_default = devices == self.accelerator.auto_device_count()
        # A global batch size has been divided by the plan's world size, and the script may have used the result.
        is_script_free = plan.world_source == "smallest" and not plan.is_set("batch.global_size")
        if is_script_free and (plan.world_size == 1 or not is_default):
            return devices, max(nodes, plan.resources.nodes or 1)
        environment = self.membership.environment
        wanted_devices, wanted_nodes = settings.devices_and_nodes(plan, environment)
        is_shape_unknown = self.membership.is_rank and not (environment.local_world_size or plan.resources.nodes)
        if is_shape_unknown and devices * nodes == plan.world_size:
            return devices, nodes
        origin = f" (as {environment.name} launched it)" if self.membership.is_rank else ""
        if devices != wanted_devices and not is_default and not (devices == 1 and self.membership.is_rank):
            raise settings.conflict("resources.procs_per_node", f"{wanted_devices}{origin}", "devices", devices)
        if nodes not in (1, wanted_nodes):
            raise settings.conflict("resources.nodes", f"{wanted_nodes}{origin}", "num_nodes", nodes)
        return wanted_devices, wanted_nodes


class OneDevice(Configured):
    """The strategy for one device and no preset. It turns into DDP if the script asks Lightning for more devices."""

    def __init__(self, make_ddp: Callable[[], Configured]) -> None:
        super().__init__()
        self._make_ddp = make_ddp
        # Lightning passes on the script's devices, nodes and sync_batchnorm only where these attributes exist.
        self.parallel_devices = []
        self.num_nodes = 1
        self._layer_sync = None

    def on_connected(self) -> None:
        super().on_connected()
        if self.resolve_devices_and_nodes() != (1, 1):
            self.turn_into(self._make_ddp())

    @property
    @overrides
    def root_device(self) -> torch.device:
        return self.parallel_devices[0] if self.parallel_devices else super().root_device

    @overrides
    def setup_environment(self) -> None:
        self.job.device = self.root_device
        self.job.setup()
        self.on_joined()
        super().setup_environment()


class Distributed(Configured):
    """A strategy with a process group. distcore creates the group, and Lightning finds it initialized."""

    def on_connected(self) -> None:
        super().on_connected()
        membership = self.membership
        procs, self.num_nodes = self.resolve_devices_and_nodes()
        if len(self.parallel_devices) != procs:
            self.parallel_devices = self._devices(procs)
        if not membership.is_rank:
            membership.future_rank = None
            if procs * self.num_nodes == 1:
                return self.use_no_launcher()
            membership.prepare_to_start(procs, self.num_nodes)
        set_rank_zero_only(membership.position)
        if membership.forks_ranks:
            return self.use_fork_launcher()
        if membership.is_rank and children.is_interactive():  # Lightning would refuse, though it has nothing to start
            return self.use_no_launcher()
        self.use_script_launcher(procs, self._start_ranks)

    def _start_ranks(self) -> list[children.Process]:
        return self.membership.start_ranks(self.job.join_timeout)

    def _devices(self, procs: int) -> list[torch.device]:
        if not self.membership.is_rank or self.parallel_devices[0].type == "cpu":
            return list(self.accelerator.get_parallel_devices(self.accelerator.parse_devices(procs)))
        # Lightning looks its device up by local rank, and this process may see no device but its own.
        index = self.membership.position.device_index or 0
        if len(self.parallel_devices) == 1 and self.accelerator.auto_device_count() == 1:
            return self.parallel_devices * procs
        return list(self.accelerator.get_parallel_devices(self.accelerator.parse_devices([index])) * procs)

    @property
    @overrides
    def root_device(self) -> torch.device:
        device_index = self.membership.position.device_index
        index: int = self.local_rank if device_index is None else device_index
        if index < len(self.parallel_devices):
            return self.parallel_devices[index]
        device = self.parallel_devices[0]  # the launcher did not say how many ranks share this node
        return device if device.type == "cpu" else torch.device(device.type, index)

    def join_job(self) -> None:
        self.job.join_on(self.root_device)
        set_rank_zero_only(self.membership.position)
        self.on_joined()

    @overrides
    def setup_environment(self) -> None:
        self.join_job()
        super().setup_environment()
