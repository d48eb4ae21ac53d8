"""The ``torch`` backend."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import distcore
from distcore import Finding
from distcore_torch.prepare import EngineStrategy

if TYPE_CHECKING:
    from distcore_torch.engine.base import Engine


class TorchStrategy(EngineStrategy):
    """``native`` is the job's DeviceMesh, and ``prepare`` gives an Engine on torch's own DDP, FSDP2 and pipelines."""

    name = "torch"
    Options = distcore.lazy_options("distcore_torch.options", "TorchOptions")
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "ddp": {"parallel.zero_stage": 0},
        "zero1": {"parallel.zero_stage": 1},
        "fsdp": {"parallel.zero_stage": 3},
    }
    supports = ("parallel", "batch", "precision", "gradient_clipping")

    @classmethod
    def check(cls, plan: distcore.Plan) -> Iterator[Finding]:
        parallel, options = plan.parallel, plan.options
        if options.cast_parameters and (parallel.zero_stage < 2 or plan.precision == "fp32"):
            message = f"it has no effect at zero_stage {parallel.zero_stage} in {plan.precision}"
            hint = "use zero_stage 2 or 3 with bf16 or fp16, or remove it"
            yield Finding.warning("unused-setting", "torch.cast_parameters", message, hint)

    def describe(self) -> Mapping[str, Any]:
        plan, parallel = self.plan, self.plan.parallel
        return {
            "mesh": dict(zip(plan.layout.axes, plan.layout.shape, strict=True)),
            "expert_parallel": parallel.expert_parallel,
            "data_parallel": ("ddp", "zero1", "fsdp2", "fsdp2")[parallel.zero_stage],
            **({"reshard_after_forward": parallel.zero_stage == 3} if parallel.zero_stage > 1 else {}),
            "offload": parallel.offload,
            "micro_batch_num": parallel.micro_batch_num,
            "accumulation": plan.batch.accumulation,
            "precision": plan.precision,
            "gradient_clipping": plan.gradient_clipping,
            **plan.options.model_dump(mode="json"),
        }

    def build_native(self) -> Any:
        if not self.is_set_up:
            raise distcore.LaunchError("a DeviceMesh needs the other ranks; use `native` inside `with strategy:`")
        from distcore_torch.mesh import Mesh

        return Mesh(self.device.type, self.plan)

    def engine_class(self) -> type[Engine]:
        from distcore_torch.engine.torch_engine import TorchEngine

        return TorchEngine

    def teardown(self) -> None:
        vars(self).pop("native", None)  # its groups end with the job
        super().teardown()
