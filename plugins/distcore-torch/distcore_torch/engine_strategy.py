"""The base of every strategy that has an Engine on torch. Like any strategy, it imports no framework."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import distcore
from distcore_torch.strategy.group import ProcessGroupStrategy

if TYPE_CHECKING:
    import torch
    from torch.distributed.tensor.parallel import ParallelStyle

    from distcore_torch.engine.base import Backend, MakeOptimizer
    from distcore_torch.layout.parts import Classes, Layers, ModelSource

    Engine = distcore.Engine[torch.nn.Module, torch.optim.Optimizer, torch.Tensor]

_MAKES_ENGINE = re.compile(r"^[^#\n]*\bstrategy\.engine\(", re.MULTILINE)


class EngineStrategy(ProcessGroupStrategy):
    """A backend that has an Engine."""

    script_watcher = "distcore_torch.watch:TorchWatcher"
    #: The keys of ``parallel`` that only a loop of the script's own can apply.
    degrees_without_engine: ClassVar[tuple[str, ...]] = ("context_parallel", "expert_parallel")

    @classmethod
    def framework(cls) -> distcore.Framework:
        from distcore_torch.framework import Torch

        return Torch()

    @classmethod
    def export_save(cls, save: distcore.OpenSave, export: distcore.Export) -> Path:
        from distcore_torch.checkpoint.export import export_save

        return export_save(save, export)

    @classmethod
    def processes(cls, plan: distcore.Plan, environment: distcore.ClusterEnvironment) -> Iterable[distcore.Process]:
        from distcore_torch.accelerate.overrides import rank_variables

        variables = rank_variables(cls(plan, environment))
        processes = super().processes(plan, environment)
        return [replace(process, env={**variables, **process.env}) for process in processes]

    @classmethod
    def engine_limits(cls, plan: distcore.Plan) -> list[distcore.Finding]:
        hint = "use backend: torch, or write the loop on strategy.native"
        return [
            distcore.Finding.error(
                "unsupported-setting", f"parallel.{key}", f"on {cls.name}, the Engine cannot apply {key}", hint
            )
            for key in cls.degrees_without_engine
            if getattr(plan.parallel, key) > 1
        ]

    @classmethod
    def check_engine_script(cls, plan: distcore.Plan, script: str) -> list[distcore.Finding]:
        """The errors that ``engine`` would raise for the layout, if the file ``script`` makes an Engine."""
        refusals = cls.engine_limits(plan)
        if refusals and Path(script).is_file() and _MAKES_ENGINE.search(Path(script).read_text(errors="replace")):
            return refusals
        return []

    @abstractmethod
    def backend_class(self) -> type[Backend]:
        """Import the class through which an Engine drives the framework."""

    def engine_class(self) -> type[Engine]:
        """The class of what ``engine()`` returns."""
        return distcore.Engine

    def engine(  # type: ignore[override]  # it names the keywords that it takes
        self,
        model: ModelSource,
        make_optimizer: MakeOptimizer | None = None,
        loss_fn: Callable[..., object] | None = None,
        *,
        units: Classes | None = None,
        recompute: bool | Classes = False,
        tensor_plan: Mapping[str, str | ParallelStyle] | None = None,
        stages: Layers | Callable[[Any], Layers] | None = None,
    ) -> Engine:
        """Distribute a model over the ranks as the config says, and return its Engine. It is a collective.

        Args:
            model: A module, or a function that makes one. With a function, not every rank holds the whole model.
            make_optimizer: A function that takes the sharded model and returns an optimizer, or
                ``(optimizer, scheduler)``. Without it, the model is frozen, for inference.
            loss_fn: A function that takes ``(model, *micro_batch)`` and returns a mean, or ``(sum, weight)``.
            units: The module classes to shard one by one, or their names; by default, ``model._no_split_modules``.
            recompute: The classes whose activations are computed again in the backward pass; True means the units.
            tensor_plan: For tensor parallelism, a style for each pattern of submodule names; by default, the
                ``tp_plan`` of a Transformers model.
            stages: For a pipeline, the layers or their names in order, or a function that returns them for a
                model; by default, on the torch backend, the ``pp_plan`` of a Transformers model.
        """
        self.require_setup("an engine")
        refusals = self.engine_limits(self.plan)
        if refusals:
            raise distcore.ConfigError(refusals)
        from distcore_torch.layout.parts import Parts

        with self.importing_framework():
            parts = Parts(units=units, recompute=recompute, tensor_plan=tensor_plan, stages=stages)
            backend = self.backend_class()(self, loss_fn, parts)
            return self.engine_class()(backend, model, make_optimizer)

    prepare = engine
