"""The MindSpore backend."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import distcore
from distcore_mindspore import rules
from distcore_mindspore.cluster.msrun import SIMULATION, Msrun
from distcore_mindspore.keywords import REPLICATED, SHARDED, context_keywords, parallel_mode

if TYPE_CHECKING:
    from mindspore import Tensor, nn
    from mindspore.parallel import Layout
    from mindspore.parallel.auto_parallel import AutoParallel

    from distcore_mindspore.options import MindSporeOptions

T = TypeVar("T")


class MindSporeStrategy(distcore.Strategy):
    """``native`` holds the keywords of ``set_auto_parallel_context``, which ``setup()`` applies."""

    name = "mindspore"
    Options = distcore.lazy_options("distcore_mindspore.options", "MindSporeOptions")
    frameworks = ("mindspore",)
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        **{name: {} for name in ("stand_alone", *REPLICATED, *SHARDED)},
        "ddp": {"parallel.zero_stage": 0},
        "fsdp": {"parallel.zero_stage": 3},
        "fsdp2": {"parallel.zero_stage": 3},
    }
    supports = (
        *(f"parallel.{name}" for name in (*rules.MODEL_DEGREES, "micro_batch_num", "zero_stage", "shard_size")),
        "batch",
        "precision",
        "gradient_clipping",
        "collective_timeout",
    )
    plan: distcore.Plan[MindSporeOptions]

    @classmethod
    def choose_preset(cls, plan: distcore.Plan[MindSporeOptions]) -> str:
        if plan.options.manual_parallel:
            return "stand_alone"
        if plan.options.search_mode:
            return "auto_parallel"
        if plan.parallel.optimizer_shard or any(getattr(plan.parallel, name) > 1 for name in rules.MODEL_DEGREES):
            return "semi_auto_parallel"
        return "data_parallel" if plan.world_size > 1 else "stand_alone"

    @classmethod
    def check(cls, plan: distcore.Plan[MindSporeOptions]) -> Iterable[distcore.Finding]:
        return rules.check(plan)

    @classmethod
    def engine_limits(cls, plan: distcore.Plan[MindSporeOptions]) -> Iterable[distcore.Finding]:
        return rules.engine_limits(plan)

    @classmethod
    def framework(cls) -> distcore.Framework:
        from distcore_mindspore.framework import MindSpore

        return MindSpore()

    @classmethod
    def spare_ports(cls, options: MindSporeOptions, workers: int) -> int:
        return 1

    @classmethod
    def processes(cls, plan: distcore.Plan, environment: distcore.ClusterEnvironment) -> Iterable[distcore.Process]:
        from distcore_mindspore.cluster import membership

        if _needs_cluster(plan):
            return membership.processes(plan, environment)
        return super().processes(plan, environment)

    def variables(self) -> Mapping[str, str]:
        from distcore_mindspore.cluster import membership

        return {**super().variables(), **membership.timeout_variables(self.plan.collective_timeout)}

    def describe(self) -> dict[str, Any]:
        return context_keywords(self.plan, self.environment.global_rank)

    def build_native(self) -> dict[str, Any]:
        keywords = distcore.expand(self.describe())
        if isinstance(keywords.get("dataset_strategy"), list):
            keywords["dataset_strategy"] = tuple(map(tuple, keywords["dataset_strategy"]))
        return keywords

    def setup(self) -> None:
        from distcore_mindspore.cluster import membership
        from distcore_mindspore.runtime import context, device

        if self.environment.role == "scheduler":  # msrun runs the user's script in that role as well
            membership.serve()
        if not self.is_worker:
            raise distcore.LaunchError("MindSpore no longer trains with parameter servers; start workers only")
        self._report([*context.conflicts(self.plan), *device.limits(self.plan)])
        device.select(self.plan, self.environment)
        if _needs_cluster(self.plan) or isinstance(self.environment, Msrun):  # its scheduler waits even for one rank
            self._adopt_rank(membership.join(self.environment, self.join_timeout))
        with ExitStack() as undo:
            undo.enter_context(device.execution_mode(self.plan.options.mode))
            undo.enter_context(context.applied(self.native))
            self._undo = undo.pop_all()

    def teardown(self) -> None:
        from distcore_mindspore.cluster import membership

        membership.leave(0 if self.is_failing else self.join_timeout)
        self._undo.close()

    @classmethod
    def export_save(cls, save: distcore.OpenSave, export: distcore.Export) -> Path:
        from distcore_mindspore.engine import exporting

        return exporting.write_from_save(save, export)

    def broadcast(self, value: T, source: int = 0) -> T:
        if self.plan.world_size == 1 or os.environ.get(SIMULATION):
            return value
        self.require_setup("a collective")
        from distcore_mindspore.cluster import collectives

        source %= self.plan.world_size
        return collectives.broadcast(value, source, is_source=self.environment.global_rank == source)

    def all_gather(self, value: T) -> list[T]:
        if self.plan.world_size == 1:
            return [value]
        self.require_setup("a collective")
        if os.environ.get(SIMULATION):  # the other ranks of a dry run do not exist
            return [value] * self.plan.world_size
        from distcore_mindspore.cluster import collectives

        return collectives.all_gather(value)

    @property
    def layout(self) -> Layout:
        """One stage's ranks as a ``mindspore.parallel.Layout``, for ``.shard()``.

        Its axes are ``data``, ``context`` and ``model``, then ``repeat`` where the degrees do not use every rank.
        """
        with self.importing_framework():
            from mindspore.parallel import Layout

        axes = ("data", "context", "model", *(["repeat"] if self.plan.layout.size("repeat") > 1 else []))
        return Layout(tuple(map(self.plan.layout.size, axes)), axes)

    def engine(
        self,
        model: nn.Cell | Callable[[], nn.Cell],
        make_optimizer: Callable[[nn.Cell], object] | None = None,
        loss_fn: Callable[..., object] | None = None,
        **keywords: object,
    ) -> distcore.Engine[nn.Cell, nn.Cell, Tensor]:
        """The training loop for one process or data parallel. With no optimizer, it is for inference only.

        Args:
            model: A Cell, or a function that makes one.
            make_optimizer: Takes the model, and returns an optimizer or ``(optimizer, scheduler)``.
            loss_fn: Takes the model and a batch's parts, and returns a mean or ``(sum, weight)``.
        """
        unknown = [
            distcore.Finding.error("unsupported-setting", name, "MindSpore's Engine takes no keywords", "remove it")
            for name in keywords
        ]
        self._report([*rules.engine_limits(self.plan), *unknown])
        self.require_setup("engine()")
        from distcore_mindspore.engine.base import MindSporeBackend

        return distcore.Engine(MindSporeBackend(self, loss_fn), model, make_optimizer)

    def prepare(self, model: nn.Cell, optimizer: nn.Cell) -> tuple[nn.TrainOneStepCell, nn.Cell]:
        """A ``TrainOneStepCell`` for ``model``, a cell that returns the mean loss of its inputs; and the optimizer.

        One call of the cell is one update, with the plan's micro-batches, precision and clipping.

        Args:
            model: A Cell that takes a batch and returns its mean loss.
            optimizer: One of ``mindspore.nn``'s optimizers, over the model's parameters.
        """
        self.require_setup("prepare()")
        self._report(list(rules.prepare_limits(self.plan)))
        from distcore_mindspore.cluster import collectives
        from distcore_mindspore.engine.step_cell import build_step

        if parallel_mode(self.plan) in REPLICATED:
            replicated = {name: param for name, param in model.parameters_and_names() if not param.layerwise_parallel}
            collectives.copy_from_main(self, replicated)
        return build_step(self, model, optimizer), optimizer

    def auto_parallel(self, cell: nn.Cell) -> AutoParallel:
        """``cell`` inside a ``mindspore.parallel.AutoParallel`` that has the settings of ``native``."""
        self.require_setup("auto_parallel()")
        from distcore_mindspore.runtime.auto_parallel import wrap

        return wrap(cell, self.native)

    def _report(self, findings: list[distcore.Finding]) -> None:
        for finding in findings:
            if finding.severity == "warning":
                warnings.warn(str(finding), distcore.DistcoreWarning, stacklevel=2)
        if any(finding.severity == "error" for finding in findings):
            raise distcore.ConfigError(findings)

    def _adopt_rank(self, rank: int) -> None:
        """Use the scheduler's rank, since it renumbers workers that have no id, or that a rank table lists."""
        if rank != self.environment.global_rank:
            self.environment = replace(self.environment, global_rank=rank, role_rank=rank)
            self.native["global_rank"] = rank
            os.environ.update(self.environment.variables())


def _needs_cluster(plan: distcore.Plan[MindSporeOptions]) -> bool:
    """Every mode but stand_alone builds communication operators, even for a world of one."""
    return plan.world_size > 1 or plan.strategy != "stand_alone"
