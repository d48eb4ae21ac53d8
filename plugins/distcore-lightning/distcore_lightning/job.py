"""The part of the ``lightning`` backend that Lightning's own strategies lean on: joining the job, and stopping it."""

from __future__ import annotations

import os
import sys
import threading
from datetime import timedelta
from typing import TYPE_CHECKING

import distcore
from distcore_lightning.config import settings
from distcore_lightning.internals import signals
from distcore_lightning.ranks.membership import Membership, reset_deepspeed_groups
from distcore_torch import EngineStrategy

if TYPE_CHECKING:
    import torch

#: Lightning's timeout for a collective. torch's own is 10 minutes on NCCL.
_DEFAULT_TIMEOUT = timedelta(minutes=30)


class LightningJob(EngineStrategy):
    """A job whose ranks Lightning may start itself, and which a Trainer or Fabric joins when it starts."""

    starts_own_ranks = True

    def __init__(self, plan: distcore.Plan, environment: distcore.ClusterEnvironment) -> None:
        self.membership = Membership(plan, environment)
        #: How often the script has called ``should_stop()``. A Trainer leaves stopping to a script that polls.
        self.script_polls = 0
        super().__init__(plan, environment)

    @property
    def plan(self) -> distcore.Plan:
        """The job's plan. It is made again when Lightning starts the ranks itself."""
        return self.membership.plan

    @plan.setter
    def plan(self, plan: distcore.Plan) -> None:
        self.membership.plan = plan

    @property
    def environment(self) -> distcore.ClusterEnvironment:
        """Where this process runs. It becomes ``lightning`` when Lightning starts the ranks itself."""
        return self.membership.environment

    @environment.setter
    def environment(self, environment: distcore.ClusterEnvironment) -> None:
        self.membership.environment = environment

    @property
    def is_main(self) -> bool:
        return self.is_worker and self._rank == 0

    @property
    def data_rank(self) -> int | None:
        return None if self._rank is None else self.plan.layout.coordinates(self._rank)["data"]

    @property
    def group_timeout(self) -> timedelta:
        """The ``timeout`` of every process group: ``collective_timeout``, or Lightning's 30 minutes."""
        return super().group_timeout or _DEFAULT_TIMEOUT

    def setup(self) -> None:
        membership = self.membership
        membership.refresh()
        if membership.forks_ranks:  # touching a GPU here would make it unusable in the forks
            return
        _ = self.device  # raises for a missing framework or GPU, before any rank is started
        if not membership.is_rank and self.plan.world_size > 1:
            membership.prepare_to_start(*settings.devices_and_nodes(self.plan, self.environment))
            membership.start_ranks(self.join_timeout)
        if self.environment.world_size > 1:
            self._join_group()

    def join_on(self, device: torch.device) -> None:
        """Join the process group when Lightning starts on ``device``, whether or not the script called ``setup()``."""
        import torch.distributed as dist

        self.membership.recognize_fork()
        self.device = device
        self.setup()
        if not dist.is_initialized():
            self._join_group()
        world_size = self.membership.position.world_size
        if dist.get_world_size() != world_size:
            raise distcore.LaunchError(
                f"torch's process group has {dist.get_world_size()} ranks, but this job has {world_size}; "
                "leave init_process_group() to distcore"
            )

    def teardown(self) -> None:
        if "torch" in sys.modules:  # a process that only waits for its forks may not have imported it
            super().teardown()
            reset_deepspeed_groups()

    def is_alone(self) -> bool:
        """The process that forks a notebook's ranks has no peers of its own."""
        if not self.membership.is_rank:
            self.membership.refresh()
        return self.membership.forks_ranks or super().is_alone()

    def should_stop(self) -> bool:
        self.script_polls += 1
        return self.poll_stop_signals()

    def poll_stop_signals(self) -> bool:
        """``should_stop()``, as the Trainer asks it."""
        if threading.current_thread() is threading.main_thread():
            signals.release_stop_signals()
        return super().should_stop()

    @property
    def _rank(self) -> int | None:
        """A process that has yet to start its node's ranks will be the first of them."""
        if self.environment.creates_processes_externally:
            return self.environment.global_rank
        procs, nodes = settings.devices_and_nodes(self.plan, self.environment)
        return procs * (settings.node_rank(self.environment, nodes) or 0)

    def _join_group(self) -> None:
        os.environ.update(self.variables())  # setup() may have exported them before this process knew its rank
        super().setup()
