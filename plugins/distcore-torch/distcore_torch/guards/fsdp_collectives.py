"""Report the collectives that FSDP2 makes. Its hooks for that are public, and the classes that they take are not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, _fully_shard

from distcore_torch import internals
from distcore_torch.guards.step_tape import Collective

Report = Callable[[Collective], None]


class _Reporting:
    """Stands for FSDP2's all-gather or reduce-scatter, and reports each call before it makes it."""

    def __init__(self, default: Any, report: Report) -> None:
        self._default = default
        self._report = report
        self.allocate = default.allocate

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **keywords: Any) -> object:
        again = partial(self._default, **{**keywords, "async_op": False})
        sizes = (output_tensor.numel(), input_tensor.numel())
        self._report(Collective(type(self._default).__name__, sizes, input_tensor.dtype, again))
        return self._default(output_tensor, input_tensor, **keywords)


def report_collectives(units: Sequence[FSDPModule], replicas: dist.ProcessGroup | None, report: Report) -> bool:
    """Have the units report their collectives, and return whether torch and the script's own choices let them.

    ``replicas`` is the group over which hybrid sharding adds up the shards' gradients.
    """
    defaults = getattr(_fully_shard, "_fsdp_collectives", None)
    all_gather = getattr(defaults, "DefaultAllGather", None)
    reduce_scatter = getattr(defaults, "DefaultReduceScatter", None)
    if all_gather is None or reduce_scatter is None:
        return False
    in_use = {type(collective) for unit in units for collective in internals.collectives_of(unit)}
    if not in_use <= {all_gather, reduce_scatter, _Reporting}:
        return False

    def report_all_reduce(gradient: torch.Tensor) -> None:
        report(Collective("all-reduce", (gradient.numel(),), gradient.dtype, partial(dist.all_reduce, group=replicas)))

    gathering: Any = _Reporting(all_gather(), report)
    scattering: Any = _Reporting(reduce_scatter(), report)
    for unit in units:
        try:
            unit.set_custom_all_gather(gathering)
            unit.set_custom_reduce_scatter(scattering)
        except ValueError:  # its parameters are sharded over several meshes
            return False
        if replicas is not None:
            unit.set_all_reduce_hook(report_all_reduce)
    return True
