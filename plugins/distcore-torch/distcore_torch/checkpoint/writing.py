"""Write a flat state with torch's distributed checkpoint, at once or in the background."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import BlockingAsyncStager

import distcore
from distcore_torch.strategy.group import ProcessGroupStrategy

T = TypeVar("T")


def write(folder: Path, state: dict[str, object]) -> list[Path]:
    """Write the state, and return the files that this rank has written."""
    with translating_errors(f"save {folder}"):
        dcp.save(state, storage_writer=_Writer(folder))
    return _own_files(folder)


def _own_files(folder: Path) -> list[Path]:
    return list(folder.glob(f"__{dist.get_rank()}_*.distcp"))


class _Writer(dcp.FileSystemWriter):
    """A writer that is also the stager with which ``async_save`` copies the state."""

    def __init__(self, folder: Path, pinned: BlockingAsyncStager | None = None) -> None:
        super().__init__(folder, sync_files=False)  # the Engine flushes each file while it computes the checksum
        self._pinned = pinned

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        # The writing thread would otherwise wait on a CUDA stream, and a new thread's current device is GPU 0.
        self.per_thread_copy_ahead = 0
        if self._pinned is not None:
            return self._pinned.stage(state_dict)
        # torch's own staging copies a DTensor twice.
        return {
            key: value.to("cpu", copy=True) if torch.is_tensor(value) else value for key, value in state_dict.items()
        }


class BackgroundWriter:
    """Runs ``async_save`` on a group of its own, since training goes on using the others."""

    def __init__(self, strategy: ProcessGroupStrategy) -> None:
        self._is_cuda = strategy.device.type == "cuda"
        self._group = dist.new_group(backend="gloo", timeout=strategy.group_timeout)
        self._pinned: BlockingAsyncStager | None = None
        self._outline: Mapping[str, object] = {}

    def start(self, folder: Path, state: dict[str, object]) -> distcore.BackgroundWrite:
        outline = {key: (value.shape, value.dtype) if torch.is_tensor(value) else None for key, value in state.items()}
        if self._is_cuda and outline != self._outline:  # pinning takes far longer than copying, so the memory is reused
            self._pinned = BlockingAsyncStager(cache_staged_state_dict=True)
            self._outline = outline
        future = dcp.async_save(state, storage_writer=_Writer(folder, self._pinned), process_group=self._group)
        assert isinstance(future, Future)
        self._folder = folder
        self._future = future
        return self

    def wait(self) -> list[Path]:
        with translating_errors(f"save {self._folder}"):
            self._future.result()
        return _own_files(self._folder)

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, group=self._group)
        return values


@contextmanager
def translating_errors(action: str) -> Iterator[None]:
    """torch raises its CheckpointException on every rank, but that is not a subclass of Exception."""
    try:
        yield
    except dcp.CheckpointException as error:
        rank, (cause, _) = next(iter(error.failures.items()))
        raise distcore.DistcoreError(f"cannot {action} on rank {rank}: {type(cause).__name__}: {cause}") from error
