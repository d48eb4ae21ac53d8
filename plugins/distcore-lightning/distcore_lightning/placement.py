"""Which devices a Lightning strategy runs on, when the config, the launcher and the script each have a say."""

from __future__ import annotations

import importlib
from typing import Any

import distcore
from distcore_lightning import checks, children, internals, packages, settings
from distcore_lightning.membership import Membership


def announce(reading: distcore.ClusterEnvironment) -> None:
    """Lightning guesses its rank at import, and guesses wrong under MPI and in a pod."""
    from lightning_utilities.core.rank_zero import rank_zero_only

    rank_zero_only.rank = reading.global_rank or 0


class Configured(internals.Connected):
    """Holds a Trainer or Fabric to the config, also where the script passes it only ``native``."""

    membership: Membership

    @property
    def plan(self) -> distcore.Plan:
        return self.membership.strategy.plan

    @property
    def precision_attribute(self) -> str:
        return "precision" if self.package in packages.FABRIC else "precision_plugin"

    def on_connected(self) -> None:
        self.membership.refresh()
        device, wanted = self.parallel_devices[0].type, self.plan.resources.accelerator
        if wanted != "auto" and (wanted == "cpu") != (device == "cpu"):
            raise settings.conflict("resources.accelerator", wanted, "accelerator", device)
        self._apply_precision(device)

    def _apply_precision(self, device: str) -> None:
        wanted, given = settings.precision(self.plan), getattr(self, self.precision_attribute).precision
        if wanted is None or wanted == given:
            return
        plugin = self.mixed_precision(wanted, device) if wanted != "32-true" else None
        if given != "32-true":
            raise settings.conflict("precision", wanted, "precision", given)
        setattr(self, self.precision_attribute, plugin)

    def mixed_precision(self, precision: str, device: str) -> Any:
        if precision == "16-mixed" and device == "cpu":
            raise distcore.ConfigError(checks.NO_FP16_ON_CPU)
        return importlib.import_module(f"{self.package}.plugins").MixedPrecision(precision, device)

    def agree_on_shape(self) -> tuple[int, int]:
        """The ranks on this node, and the nodes. Lightning's defaults give way; anything else must agree."""
        plan, devices, nodes = self.plan, len(self.parallel_devices), self.requested_nodes
        is_default = devices == self.accelerator.auto_device_count()
        # A global batch size has been divided by the plan's world, and the script may have used the result.
        is_open = plan.world_source == "smallest" and not plan.is_set("batch.global_size")
        if is_open and (plan.world_size == 1 or not is_default):
            return devices, max(nodes, plan.resources.nodes or 1)
        environment = self.membership.strategy.environment
        wanted_devices, wanted_nodes = settings.shape(plan, environment)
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
    """No preset and one device. Lightning hands over its devices and nodes because these attributes exist."""

    parallel_devices: Any = None
    num_nodes = 1
    _layer_sync = None

    def on_connected(self) -> None:
        from distcore_lightning import native

        super().on_connected()
        if self.agree_on_shape() != (1, 1):
            self.become(native.build(self.membership, self.package, family="ddp"))

    @property
    def root_device(self) -> Any:
        return self.parallel_devices[0] if self.parallel_devices else super().root_device

    def setup_environment(self) -> None:
        self.membership.strategy.device = self.root_device
        self.membership.strategy.setup()
        super().setup_environment()


class Ranks(Configured):
    """A strategy with a process group. distcore forms the group, and Lightning finds it ready."""

    def on_connected(self) -> None:
        super().on_connected()
        membership = self.membership
        procs, self.num_nodes = self.agree_on_shape()
        if len(self.parallel_devices) != procs:
            self.parallel_devices = self._devices(procs)
        if not membership.is_rank:
            membership.first = None
            if procs * self.num_nodes == 1:
                return self.use_no_launcher()
            membership.expect(procs, self.num_nodes)
        announce(membership.reading)
        if membership.forks:
            return self.use_fork_launcher()
        if membership.is_rank and children.is_interactive():  # Lightning would refuse, though it has nothing to start
            return self.use_no_launcher()
        self.use_script_launcher(procs, membership.start)

    def _devices(self, procs: int) -> list[Any]:
        if not self.membership.is_rank or self.parallel_devices[0].type == "cpu":
            return list(self.accelerator.get_parallel_devices(self.accelerator.parse_devices(procs)))
        # Lightning looks its device up by local rank, and this process may see no device but its own.
        index = self.membership.reading.device_index or 0
        if len(self.parallel_devices) == 1 and self.accelerator.auto_device_count() == 1:
            return list(self.parallel_devices * procs)
        return list(self.accelerator.get_parallel_devices(self.accelerator.parse_devices([index])) * procs)

    @property
    def root_device(self) -> Any:
        index = self.membership.reading.device_index
        index = self.local_rank if index is None else index
        if index < len(self.parallel_devices):
            return self.parallel_devices[index]
        device = self.parallel_devices[0]  # the launcher did not say how many ranks share this node
        return device if device.type == "cpu" else type(device)(device.type, index)

    def join(self) -> None:
        self.membership.join(self.root_device)
        announce(self.membership.reading)

    def setup_environment(self) -> None:
        self.join()
        super().setup_environment()


class Replicas(Ranks):
    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}  # nodes may differ in their ranks
