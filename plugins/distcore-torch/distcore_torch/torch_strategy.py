"""The ``torch`` backend."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import distcore
from distcore import Finding
from distcore_torch.engine_strategy import EngineStrategy

if TYPE_CHECKING:
    from distcore_torch.engine.base import Backend
    from distcore_torch.options import TorchOptions
    from distcore_torch.strategy.mesh import Mesh


class TorchStrategy(EngineStrategy):
    """``native`` is the job's DeviceMesh, and ``engine`` returns an Engine on torch's own DDP, FSDP2 and pipelines."""

    name = "torch"
    Options = distcore.lazy_options("distcore_torch.options", "TorchOptions")
    plan: distcore.Plan[TorchOptions]
    native: Mesh
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "ddp": {"parallel.zero_stage": 0},
        "zero1": {"parallel.zero_stage": 1},
        "fsdp": {"parallel.zero_stage": 3},
        "fsdp2": {"parallel.zero_stage": 3},
    }
    supports = ("parallel", "batch", "precision", "gradient_clipping", "collective_timeout")
    degrees_without_engine = ()

    @classmethod
    def check(cls, plan: distcore.Plan[TorchOptions]) -> Iterator[Finding]:
        if "torch" not in plan.config.sections:  # reading the options imports pydantic, which slows every launch
            return
        parallel = plan.parallel
        options = plan.options
        if options.cast_parameters and not options.casts_parameters(plan):
            message = f"it has no effect at zero_stage {parallel.zero_stage} in {plan.precision}"
            hint = "use zero_stage 2 or 3 with bf16 or fp16, or remove it"
            yield Finding.warning("unused-setting", "torch.cast_parameters", message, hint)

    @classmethod
    def rehearse(cls, run_script: Callable[[], None], previous: distcore.Rehearsal | None) -> distcore.Rehearsal:
        from distcore_torch.rehearsal.run import rehearse

        return rehearse(cls, run_script, previous)

    def describe(self) -> Mapping[str, Any]:
        plan = self.plan
        parallel = self.plan.parallel
        return {
            "mesh": dict(zip(plan.layout.axes, plan.layout.shape, strict=True)),
            "expert_parallel": parallel.expert_parallel,
            "data_parallel": ("ddp", "zero1", "fsdp2", "fsdp2")[parallel.zero_stage],
            **({"reshard_after_forward": parallel.zero_stage == 3} if parallel.zero_stage > 1 else {}),
            "offload": parallel.offload,
            "micro_batch_num": parallel.micro_batch_num,
            "global_size": plan.batch.global_size,
            "micro_size": plan.batch.micro_size,
            "accumulation": plan.batch.accumulation,
            "precision": plan.precision,
            "gradient_clipping": plan.gradient_clipping,
            "collective_timeout": plan.collective_timeout,
            **plan.options.model_dump(mode="json"),
            "cast_parameters": plan.options.casts_parameters(plan),
        }

    def build_native(self) -> Mesh:
        self.require_setup("native, which is a DeviceMesh,")
        from distcore_torch.strategy.mesh import Mesh

        return Mesh.shared(self.device.type, self.plan)

    def backend_class(self) -> type[Backend]:
        from distcore_torch.engine.torch_backend import TorchBackend

        return TorchBackend

    def teardown(self) -> None:
        vars(self).pop("native", None)  # its groups end with the default group
        super().teardown()
