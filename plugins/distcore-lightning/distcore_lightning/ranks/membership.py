"""Which rank this process is. That can change while it runs, since Lightning may start the other ranks itself."""

from __future__ import annotations

import os
import sys
import warnings
from dataclasses import replace

import distcore
from distcore_lightning import packages
from distcore_lightning.config import presets
from distcore_lightning.environment import LightningRank
from distcore_lightning.ranks import children


class Membership:
    """The current plan and environment of a LightningStrategy.

    A launched process is a rank from the start. Any other process becomes its node's first rank when it starts the
    rest, and the job is then planned again for the new world size.
    """

    def __init__(self, plan: distcore.Plan, environment: distcore.ClusterEnvironment) -> None:
        self.plan = plan
        self.environment = environment
        #: In a process that was not launched, the rank that it will be once it has started the others.
        self.future_rank: LightningRank | None = None

    @property
    def is_rank(self) -> bool:
        return self.environment.creates_processes_externally

    @property
    def position(self) -> distcore.ClusterEnvironment:
        """What Lightning is told about this process: its future rank if it has one, and otherwise its environment."""
        return self.environment if self.is_rank or self.future_rank is None else self.future_rank

    @property
    def forks_ranks(self) -> bool:
        """Whether the ranks are forks that last for one call of the Trainer, while this process only waits."""
        if self.is_rank:
            return False
        is_automatic = not presets.is_named(self.plan) and presets.family_of(self.plan) in ("single_device", "ddp")
        return self.plan.strategy == "ddp_notebook" or (is_automatic and children.is_interactive())

    def refresh(self) -> None:
        """Update the plan and the environment, if ranks were started after the Strategy was made."""
        environment = self.environment
        procs = self.plan.resources.procs_per_node
        rank = None if self.is_rank else children.own_rank()
        if rank is not None:
            self._become(rank)
        elif isinstance(environment, LightningRank) and environment.global_rank is None:
            if not procs:
                raise distcore.LaunchError("Lightning did not tell this rank its number; set resources.procs_per_node")
            number = (environment.node_rank or 0) * procs + (environment.local_rank or 0)
            self._become(replace(environment, global_rank=number, local_world_size=procs))

    def prepare_to_start(self, procs: int, nodes: int) -> None:
        """Set ``future_rank`` for a job of this shape, or refuse the shape before any rank has started."""
        rank = children.first_rank(self.plan, self.environment, procs, nodes)
        self._plan_for(rank)
        self.future_rank = rank

    def start_ranks(self, exit_timeout: float) -> list[children.Process]:
        """Start this node's other ranks, unless they are running, and return their processes."""
        self.refresh()
        if not self.is_rank and self.future_rank is not None:
            _destroy_single_process_group()
            os.environ.update(self.plan.env)
            children.start(self.future_rank, packages.choose(packages.FABRIC), exit_timeout)
            self.refresh()
        return children.processes()

    def recognize_fork(self) -> None:
        """In a process that Lightning has forked for a notebook, take on that fork's rank."""
        if self.forks_ranks and self.future_rank is not None:
            _destroy_single_process_group()
            self._become(children.forked_rank(self.future_rank))

    def _become(self, rank: LightningRank) -> None:
        self.plan = self._plan_for(rank)
        self.environment = rank

    def _plan_for(self, rank: LightningRank) -> distcore.Plan:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", distcore.DistcoreWarning)  # they were already issued for the first plan
            return distcore.get_strategy(config=self.plan.config, environment=rank).plan


def _destroy_single_process_group() -> None:
    """An earlier Trainer on one device may have left a process group that holds only this process."""
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()
        reset_deepspeed_groups()


def reset_deepspeed_groups() -> None:
    """DeepSpeed remembers a process group after it is destroyed, and would use it for the next Trainer."""
    if "deepspeed" in sys.modules and "distcore_deepspeed" in sys.modules:
        import torch.distributed as dist

        import distcore_deepspeed

        if not dist.is_initialized():
            distcore_deepspeed.forget_groups()
