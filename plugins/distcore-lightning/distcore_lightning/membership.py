"""How a process comes to be a rank, and what Lightning is told about it."""

from __future__ import annotations

import atexit
import os
import sys
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import distcore
from distcore_lightning import children, internals, packages, presets, settings
from distcore_lightning.environment import LightningRank

if TYPE_CHECKING:
    from distcore_lightning.strategy import LightningStrategy


class Membership:
    """A launched process is a rank from the start. A lone one becomes the first rank when it starts the others."""

    def __init__(self, strategy: LightningStrategy) -> None:
        self.strategy = strategy
        #: In a lone process, the rank that it is going to be.
        self.first: LightningRank | None = None

    @property
    def is_rank(self) -> bool:
        return self.strategy.environment.creates_processes_externally

    @property
    def reading(self) -> distcore.ClusterEnvironment:
        return self.strategy.environment if self.is_rank or self.first is None else self.first

    @property
    def forks(self) -> bool:
        """Whether the ranks are forks that last for one call of the Trainer, while this process only waits."""
        plan = self.strategy.plan
        is_chosen = not presets.is_named(plan) and presets.family_of(plan) in ("single_device", "ddp")
        return not self.is_rank and (plan.strategy == "ddp_notebook" or (is_chosen and children.is_interactive()))

    def refresh(self) -> None:
        """Catch up with ranks that were started since the Strategy was made."""
        environment, procs = self.strategy.environment, self.strategy.plan.resources.procs_per_node
        if not self.is_rank and (rank := children.own_rank()):
            self._adopt(rank)
        elif isinstance(environment, LightningRank) and environment.global_rank is None:
            if not procs:
                raise distcore.LaunchError("Lightning did not tell this rank its number; set resources.procs_per_node")
            number = (environment.node_rank or 0) * procs + (environment.local_rank or 0)
            self._adopt(replace(environment, global_rank=number, local_world_size=procs))

    def expect(self, procs: int, nodes: int) -> None:
        """In a lone process: plan for a job of this shape, and refuse it before anything has started."""
        first = children.first_rank(self.strategy.plan, self.strategy.environment, procs, nodes)
        self._plan_for(first)
        self.first = first

    def start(self) -> list[Any]:
        """Start the other ranks, unless something has, and give their processes."""
        self.refresh()
        if not self.is_rank and self.first is not None:
            _leave_own_world()
            os.environ.update(self.strategy.plan.env)
            children.start(self.first, packages.choose(packages.FABRIC), self.strategy.join_timeout)
            self.refresh()
        return children.started()

    def join(self, device: Any) -> None:
        """Lightning is about to run on ``device``. Whether or not the script has called ``setup()``, be in the job."""
        import torch.distributed as dist

        strategy = self.strategy
        if self.forks and self.first is not None:
            _leave_own_world()
            self._adopt(children.forked_rank(self.first))
        strategy.device = device
        strategy.setup()
        if not dist.is_initialized():
            strategy._join_group()
            if device.type != "cpu":  # NCCL complains of a group that is still there at exit
                atexit.register(_leave_at_exit, strategy)
        if dist.get_world_size() != self.reading.world_size:
            raise distcore.LaunchError(
                f"torch's process group has {dist.get_world_size()} ranks, but this job has "
                f"{self.reading.world_size}; leave init_process_group() to distcore"
            )

    def _adopt(self, rank: LightningRank) -> None:
        self.strategy.plan, self.strategy.environment = self._plan_for(rank), rank

    def _plan_for(self, rank: LightningRank) -> distcore.Plan:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", distcore.DistcoreWarning)  # they were issued for the first plan
            return distcore.get_strategy(config=self.strategy.plan.config, environment=rank).plan


def _leave_at_exit(strategy: distcore.Strategy) -> None:
    strategy.is_failing = children.has_failed()
    strategy.teardown()


def _leave_own_world() -> None:
    """An earlier Trainer on one device may have left a group that has only this process in it."""
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()
        forget_group()


def forget_group() -> None:
    """DeepSpeed remembers a process group that is gone, and would use it for the next Trainer."""
    if "deepspeed" in sys.modules and "distcore_deepspeed" in sys.modules:
        import torch.distributed as dist

        import distcore_deepspeed

        if not dist.is_initialized():
            distcore_deepspeed.forget_groups()


class Adapter(internals.Mixin):
    """distcore's ClusterEnvironment as Lightning's. It reads no variable, and Lightning cannot renumber it."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership

    @staticmethod
    def detect() -> bool:
        return True

    @property
    def creates_processes_externally(self) -> bool:
        return self._membership.is_rank

    @property
    def main_address(self) -> str:
        return self._membership.reading.main_address or "127.0.0.1"

    @property
    def main_port(self) -> int:
        return self._membership.reading.main_port or 0

    def world_size(self) -> int:
        return self._membership.reading.world_size

    def global_rank(self) -> int:
        return self._membership.reading.global_rank or 0

    def local_rank(self) -> int:
        local_rank = self._membership.reading.local_rank
        return self.global_rank() % self._procs() if local_rank is None else local_rank

    def node_rank(self) -> int:
        node_rank = self._membership.reading.node_rank
        return self.global_rank() // self._procs() if node_rank is None else node_rank

    def set_world_size(self, size: int) -> None:
        """Lightning multiplies devices by nodes, which is wrong where nodes differ."""

    def set_global_rank(self, rank: int) -> None:
        """Lightning numbers the ranks node by node, which is wrong where a scheduler deals them out in turn."""

    def _procs(self) -> int:
        return settings.shape(self._membership.strategy.plan, self._membership.reading)[0]
