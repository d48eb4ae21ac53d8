"""The process group and collectives that every backend on PyTorch shares."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import os
import socket
import time
from collections.abc import Mapping, Sequence, Sized
from datetime import timedelta
from typing import Any, ClassVar, TypeVar

import distcore

T = TypeVar("T")
_generations = itertools.count()


class ProcessGroupStrategy(distcore.Strategy):
    """Joins torch's default process group in ``setup()``, or uses one that is already there.

    The collectives run on gloo whatever the device, so that they never wait behind a GPU's queue.
    """

    frameworks: ClassVar[Sequence[str]] = ("torch",)
    _owns_group = False
    _cpu_group: Any = None

    @functools.cached_property
    def device(self) -> Any:
        """This rank's ``torch.device``."""
        with self.importing_framework():
            import torch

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
            raise distcore.LaunchError("this rank's place on its node is unknown, and so is its device; set LOCAL_RANK")
        if index >= count:
            raise distcore.LaunchError(
                f"this rank needs {kind} device {index}, but torch sees {count}; "
                "start fewer processes on each node, or set resources.accelerator to cpu"
            )
        return torch.device(kind, index)

    def variables(self) -> Mapping[str, str]:
        environment, variables = self.environment, dict(super().variables())
        if (
            environment.world_size > 1
            and environment.main_address
            and "GLOO_SOCKET_IFNAME" not in {*os.environ, *variables}
        ):
            # Left alone, gloo advertises the address of the host's own name, which may be 127.0.1.1.
            interface = environment.network_interface or distcore.route_to(environment.main_address).interface
            variables |= {"GLOO_SOCKET_IFNAME": interface} if interface else {}
        return variables

    def setup(self) -> None:
        import torch
        import torch.distributed as dist

        if self.environment.world_size > 1:
            atexit.unregister(_let_gloo_finish)
            atexit.register(_let_gloo_finish)
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device.index)
        if dist.is_initialized():
            return
        environment = self.environment
        store = dist.HashStore() if environment.world_size == 1 else self._meet()
        backend = dist.get_default_backend_for_device(self.device)
        dist.init_process_group(backend, store=store, rank=environment.global_rank, world_size=environment.world_size)
        self._owns_group = True
        self.barrier()  # rank 0 hosts the store, and must not leave while another rank still reads it

    def _meet(self) -> Any:
        """Wait at the store for every rank, for ``join_timeout``; torch's own wait is half an hour and names nobody."""
        import torch.distributed as dist

        environment, seconds = self.environment, self.join_timeout
        host, port, rank = environment.main_address, environment.main_port, environment.global_rank
        if not host or not port:
            raise distcore.LaunchError(
                f"{environment.name} does not say where rank 0 is; set MASTER_ADDR and MASTER_PORT"
            )
        is_host = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        try:
            shared = _store(host, port, is_host, seconds)
        except RuntimeError as error:
            problem = "cannot listen on" if is_host else f"waited {seconds:g} s in vain for rank 0 at"
            raise distcore.LaunchError(
                f"rank {rank} {problem} {host}:{port}; check MASTER_ADDR and MASTER_PORT"
            ) from error
        store = dist.PrefixStore(f"distcore/{environment.restart_count}/{next(_generations)}", shared)
        keys = [f"arrived/{number}" for number in range(environment.world_size)]
        try:
            store.set(keys[rank or 0], "")
            if store.add("arrivals", 1) == len(keys):
                store.set("complete", "")
            store.wait(["complete"], timedelta(seconds=seconds))
        except dist.DistStoreError:
            absent = ", ".join([str(number) for number, key in enumerate(keys) if not store.check([key])][:20])
            raise distcore.LaunchError(
                f"rank {absent} did not join within {seconds:g} s; see its output, or raise DISTCORE_JOIN_TIMEOUT"
            ) from None
        except dist.DistNetworkError as error:
            raise distcore.LaunchError("rank 0 left before every rank had joined; see its output") from error
        return store

    def teardown(self) -> None:
        import torch.distributed as dist

        # After a failure the peers may be inside a collective, which destroying the group would wait for.
        if self._owns_group and dist.is_initialized() and not self.is_failing:
            dist.destroy_process_group()
        self._owns_group, self._cpu_group = False, None

    def sampler(
        self, dataset: Sized, *, shuffle: bool = True, seed: int = 0, drop_last: bool = False, pad: bool = True
    ) -> Any:
        """A ``DistributedSampler`` by data rank, so that the ranks of one copy of the model see the same samples.

        With ``pad=False`` no sample is repeated to make the shares equal, which suits ``Engine.evaluate``.
        """
        from torch.utils.data import DistributedSampler

        ranks, rank = self.plan.layout.size("data"), self.data_rank or 0
        sampler = DistributedSampler(dataset, ranks, rank, shuffle=shuffle, seed=seed, drop_last=drop_last)
        if not (pad or drop_last):
            sampler.total_size, sampler.num_samples = len(dataset), len(range(rank, len(dataset), ranks))
        return sampler

    def _group(self) -> Any:
        import torch.distributed as dist

        if not dist.is_initialized():
            raise distcore.LaunchError("a collective was called outside the job; call it inside `with strategy:`")
        if self._cpu_group is None and "gloo" not in dist.get_backend():
            self._cpu_group = dist.new_group(backend="gloo")
        return self._cpu_group

    def all_gather(self, value: T) -> list[T]:
        if not self.is_distributed:
            return [value]
        import torch.distributed as dist

        group = self._group()
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, group=group)
        return values

    def all_reduce(self, value: float, op: str = "sum") -> float:
        # should_stop() calls this at every step, where pickling would show.
        if not self.is_distributed or op not in ("min", "max") or not isinstance(value, float):
            return super().all_reduce(value, op)
        import torch
        import torch.distributed as dist

        tensor = torch.tensor(value, dtype=torch.float64, device="cpu")
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op.upper()), group=self._group())
        return float(tensor)

    def _sum(self, values: Sequence[float]) -> Sequence[float]:
        """Each number added up over every rank, in one collective and without pickling."""
        if not self.is_distributed:
            return values
        import torch
        import torch.distributed as dist

        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(tensor, group=self._group())
        return list(tensor.tolist())


def _let_gloo_finish() -> None:
    """Keep a rank that has done its work from aborting as it exits (pytorch/pytorch#190489).

    gloo's threads take the GIL to drop a collective's tensors after the call has returned, and abort the process if
    Python has begun to finalise. Nothing joins them while a model still refers to the group, so yield to them first.
    """
    time.sleep(0.1)


@functools.cache
def _store(host: str, port: int, is_host: bool, seconds: float) -> Any:
    """One for the life of the process: on a second ``setup()``, a quick rank would reach the one that is closing."""
    import torch.distributed as dist

    # Left to itself the store listens on every interface, though no other host can be in a job that meets on loopback.
    listener = None
    if is_host and host == "127.0.0.1":
        with contextlib.suppress(OSError):  # the script's own earlier store may have the port, and is then shared
            listener = socket.create_server((host, port), backlog=1024).detach()
    timeout = timedelta(seconds=seconds)
    return dist.TCPStore(
        host, port, None, is_host, timeout, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener
    )
