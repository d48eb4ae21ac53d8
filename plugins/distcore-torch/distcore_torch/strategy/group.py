"""The process group and collectives that every backend on PyTorch shares."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import time
from collections.abc import Collection, Mapping, Sequence, Sized
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

import distcore
from distcore_torch.strategy import descriptors
from distcore_torch.strategy.models import JobModels

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup
    from torch.utils.data import Dataset, DistributedSampler

    from distcore_torch.strategy.exchange import Exchange
    from distcore_torch.strategy.internals import FlightRecorder

T = TypeVar("T")
#: The oldest release on which the tests have run.
_OLDEST_TORCH = (2, 11)
_INTERFACE = "GLOO_SOCKET_IFNAME"
#: Silences NCCL's advice against the unbatched sends that torch's and DeepSpeed's pipeline schedules make on purpose.
_P2P_WARNING = "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING"


class ProcessGroupStrategy(distcore.Strategy):
    """Joins torch's default process group in ``setup()``, or uses one that is already there.

    The collectives run on gloo whatever the device, so that they never wait behind a GPU's queue.
    """

    frameworks: ClassVar[Sequence[str]] = ("torch",)
    compiler_modules: ClassVar[Collection[str]] = (
        "torch._dynamo.convert_frame",
        "torch._inductor.compile_fx",
        "torch.utils.cpp_extension",
    )
    _owns_group = False
    _cpu_group: ProcessGroup | None = None
    _exchange: Exchange | None = None
    _flight_recorder: FlightRecorder | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A Trainer may be pickled while it trains, as for a spawned loader worker, and a process group cannot be."""
        return vars(self) | {"_cpu_group": None, "_exchange": None}

    @property
    def models(self) -> JobModels:
        """The models of this job's Engines, which several strategies may have made."""
        from distcore_torch.strategy import shared_groups

        return shared_groups.get("models", JobModels)

    @property
    def group_timeout(self) -> timedelta | None:
        """The ``timeout`` for every process group that is made: ``collective_timeout``, or None for torch's own."""
        seconds = self.plan.collective_timeout
        return None if seconds is None else timedelta(seconds=seconds)

    @functools.cached_property
    def device(self) -> torch.device:
        """This rank's device."""
        with self.importing_framework():
            import torch

        _require_supported(torch.__version__)
        wanted = self.plan.resources.accelerator
        found = torch.accelerator.current_accelerator(check_available=True)
        if wanted == "auto":
            kind = found.type if found is not None and found.type != "mps" else "cpu"
        else:
            kind = "cuda" if wanted == "gpu" else wanted
        if kind == "cpu":
            return torch.device("cpu")
        count = torch.accelerator.device_count() if found is not None and found.type == kind else 0
        index = self.environment.device_index
        if index is None:
            raise distcore.LaunchError("this process's local rank is unknown, and so is its device; set LOCAL_RANK")
        if index >= count:
            raise distcore.LaunchError(
                f"this rank needs {kind} device {index}, but torch sees {count}; "
                "start fewer processes on each node, or set resources.accelerator to cpu"
            )
        return torch.device(kind, index)

    def variables(self) -> Mapping[str, str]:
        environment = self.environment
        variables = dict(super().variables())
        defaults = {}
        if environment.world_size > 1 and environment.main_address and _INTERFACE not in {*os.environ, *variables}:
            # Left alone, gloo advertises the address of the host's own name, which may be 127.0.1.1.
            interface = environment.network_interface or distcore.route_to(environment.main_address).interface
            if interface:
                defaults[_INTERFACE] = interface
        if self.plan.parallel.pipeline_stage > 1:
            defaults[_P2P_WARNING] = "false"
        if environment.world_size >= descriptors.LAZY_FROM_RANKS:
            defaults[descriptors.LAZY_CONNECTIONS] = "1"
        return {name: value for name, value in defaults.items() if name not in os.environ} | variables

    def setup(self) -> None:
        import torch

        _require_supported(torch.__version__)
        import torch.distributed as dist

        from distcore_torch.strategy.internals import FlightRecorder
        from distcore_torch.strategy.store import wait_for_all_ranks

        environment = self.environment
        device = self.device
        if environment.world_size > 1:
            atexit.unregister(let_gloo_finish)
            atexit.register(let_gloo_finish)
            self._flight_recorder = FlightRecorder()
            descriptors.raise_limit(environment.world_size)
        if device.type != "cpu":
            torch.accelerator.set_device_index(device.index)
        if dist.is_initialized():
            return
        store: dist.Store = dist.HashStore()
        if environment.world_size > 1:
            store = wait_for_all_ranks(environment, self.join_timeout)
        # A bound device makes NCCL split each later group from this one, which fails on some hosts with one rank.
        is_bound = device.type != "cpu" and environment.world_size > 1
        dist.init_process_group(
            dist.get_default_backend_for_device(device),
            store=store,
            rank=environment.global_rank or 0,
            world_size=environment.world_size,
            timeout=self.group_timeout,
            device_id=device if is_bound else None,
        )
        self._owns_group = True
        atexit.register(self._destroy_group_at_exit)
        self.barrier()  # rank 0 hosts the store, and must not leave while another rank still reads it

    def teardown(self) -> None:
        self._destroy_group(has_failed=self.is_failing)

    def _destroy_group_at_exit(self) -> None:
        """For a script that never calls ``teardown()``. Python sets ``sys.last_value`` for an uncaught exception."""
        self._destroy_group(has_failed=self.is_failing or hasattr(sys, "last_value"))

    def _destroy_group(self, has_failed: bool) -> None:
        import torch.distributed as dist

        from distcore_torch.strategy import shared_groups

        atexit.unregister(self._destroy_group_at_exit)
        # After a failure the other ranks may be inside a collective, which destroying the groups would wait for.
        if self._owns_group and dist.is_initialized() and not (has_failed and dist.get_world_size() > 1):
            dist.destroy_process_group()
            shared_groups.clear()
        self._owns_group = False
        self._cpu_group = None
        self._exchange = None
        self._flight_recorder = None

    def pending_collective(self) -> str | None:
        exchange = self._exchange
        if exchange is not None and exchange.pending:
            return exchange.pending
        recorder = self._flight_recorder
        return recorder.pending_collective() if recorder else None

    def sampler(
        self, dataset: Sized, *, shuffle: bool = True, seed: int = 0, drop_last: bool = False, pad: bool = True
    ) -> DistributedSampler[int]:
        """A ``DistributedSampler`` by data rank, so that the ranks of one copy of the model see the same samples.

        Args:
            dataset: The whole dataset, which is the same on every rank.
            shuffle: Whether each epoch has its own order. Call the sampler's ``set_epoch`` before each one.
            seed: The seed of those orders.
            drop_last: Whether to leave out the last samples, so that the shares are equal.
            pad: Whether to repeat samples, so that the shares are equal. Pass False for ``Engine.evaluate``.
        """
        from torch.utils.data import DistributedSampler

        ranks = self.plan.layout.size("data")
        rank = self.data_rank or 0
        sampler: DistributedSampler[int] = DistributedSampler(
            cast("Dataset[object]", dataset), ranks, rank, shuffle=shuffle, seed=seed, drop_last=drop_last
        )
        if not (pad or drop_last):
            sampler.total_size = len(dataset)
            sampler.num_samples = len(range(rank, len(dataset), ranks))
        return sampler

    def host_group(self) -> ProcessGroup | None:
        """A gloo group of all ranks, or None where the default group is one."""
        import torch.distributed as dist

        if not dist.is_initialized():
            raise distcore.LaunchError("a collective was called outside the job; call it inside `with strategy:`")
        if self._cpu_group is None and "gloo" not in dist.get_backend():
            from distcore_torch.strategy import shared_groups

            make = functools.partial(dist.new_group, backend="gloo", timeout=self.group_timeout)
            self._cpu_group = shared_groups.get(("cpu", self.group_timeout), make)
        return self._cpu_group

    @property
    def computes_on_gloo(self) -> bool:
        """Whether the job's tensors are on the host, and its default group is the hosts' own."""
        return self.device.type == "cpu" and self.host_group() is None

    def is_alone(self) -> bool:
        """Whether this process has no peers to exchange anything with."""
        return not self.is_distributed

    def all_gather(self, value: T) -> list[T]:
        if self.is_alone():
            return [value]
        import torch.distributed as dist

        group = self.host_group()
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, group=group)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        if self.is_alone():
            return super().broadcast(value, source)
        import torch
        import torch.distributed as dist

        carried = [value]
        dist.broadcast_object_list(carried, source % dist.get_world_size(), self.host_group(), torch.device("cpu"))
        return carried[0]

    def barrier(self) -> None:
        self.sum_over_ranks([0.0])

    def all_reduce(self, value: float, op: str = "sum") -> float:
        if op in ("min", "max") and isinstance(value, float):
            return self._reduce([value], op)[0]
        return super().all_reduce(value, op)  # which keeps an integer exact, and takes any other kind of number

    def sum_over_ranks(self, values: Sequence[float]) -> Sequence[float]:
        return self._reduce(values, "sum")

    def _reduce(self, values: Sequence[float], op: str) -> Sequence[float]:
        if self.is_alone():
            return values
        return self.exchange().reduce(values, op)

    def exchange(self) -> Exchange:
        """What combines a few numbers over all ranks, on the host."""
        if self._exchange is None:
            from distcore_torch.strategy.exchange import Exchange

            self._exchange = Exchange(self.host_group())
        return self._exchange


def _require_supported(version: str) -> None:
    if tuple(int(part) for part in version.split(".")[:2]) < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        raise distcore.PluginError(
            f"distcore-torch needs torch {oldest} or newer, and this is {version}; upgrade it: pip install -U torch"
        )


def let_gloo_finish() -> None:
    """Keep a rank that has done its work from aborting as it exits (pytorch/pytorch#190489).

    gloo's threads take the GIL to drop a collective's tensors after the call has returned, and abort the process if
    Python has begun to finalise. Nothing joins them while a model still refers to the group, so yield to them first.
    """
    time.sleep(0.1)
