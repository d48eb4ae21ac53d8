"""How a model and its optimizer are split over ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, TypeVar

from distcore.config.section import Key, Section
from distcore.config.values import AUTO, POSITIVE, POSITIVE_OR_AUTO, as_boolean, choice, integer
from distcore.findings import Finding

P = TypeVar("P", bound="ParallelConfig")
Degree = int | Literal["auto"]
_OFFLOAD = choice({"none": "no off false", "cpu": "", "nvme": ""})


class ParallelConfig(Section):
    """The ``parallel`` section: how the model and its optimizer are split over the ranks."""

    _prefix = "parallel."

    #: The name of the backend that a subclass is for.
    backend: ClassVar[str | None] = None
    #: How the framework numbers its ranks: the axes from the slowest-varying to the fastest, so that neighbouring
    #: ranks differ on the last one. ``data`` means ``replicate``, then ``shard``. A backend that lets spare ranks
    #: repeat work adds the axis ``repeat``, and warns about that in ``check``.
    axis_order: ClassVar[tuple[str, ...]] = ("pipeline", "replicate", "shard", "context", "model")

    data_parallel = Key[Degree](
        POSITIVE_OR_AUTO, AUTO, "Copies of the model that see different data; auto: as many as the ranks allow."
    )
    model_parallel = Key(POSITIVE, 1, "Ranks that split each layer's tensors.", alias="tensor_parallel")
    pipeline_stage = Key(POSITIVE, 1, "Stages that the layers are split into.", alias="pipeline_parallel")
    context_parallel = Key(POSITIVE, 1, "Ranks that split each sequence.")
    expert_parallel = Key(POSITIVE, 1, "Ranks that split the experts; divides world / pipeline_stage.")
    micro_batch_num = Key(POSITIVE, 1, "Micro-batches in one pipeline pass; default and minimum: pipeline_stage.")
    zero_stage = Key(
        integer(0, 3), 0, "What is sharded: 0 nothing, 1 optimizer state, 2 also gradients, 3 also parameters."
    )
    shard_size = Key[Degree](
        POSITIVE_OR_AUTO, AUTO, "Ranks in one sharding group; auto: all of data_parallel (1 at stage 0)."
    )
    offload = Key(_OFFLOAD, "none", "Where sharded state is kept between uses.")

    @property
    def tensor_parallel(self) -> int:
        """Another name for ``model_parallel``."""
        return self.model_parallel

    @property
    def pipeline_parallel(self) -> int:
        """Another name for ``pipeline_stage``."""
        return self.pipeline_stage

    @property
    def optimizer_shard(self) -> bool:
        """Whether the optimizer's state is sharded. As a key, true means ``zero_stage: 1``."""
        return self.zero_stage > 0

    def check(self, world_size: int) -> Iterable[Finding]:
        """What the backend cannot do with these degrees. None of them is ``auto`` when this is called."""
        return []

    @classmethod
    def _parse(cls: type[P], values: Mapping[str, object]) -> tuple[P, list[Finding]]:
        parallel, findings = super()._parse({key: value for key, value in values.items() if key != "optimizer_shard"})
        if values.get("optimizer_shard") is not None:
            key = "parallel.optimizer_shard"
            try:
                sharded = as_boolean(values["optimizer_shard"])
            except ValueError as error:
                return parallel, [*findings, Finding.error("invalid-value", key, str(error), "or set zero_stage")]
            if parallel._given.get("zero_stage") is None:
                parallel._given["zero_stage"] = int(sharded)
            elif parallel.optimizer_shard != sharded:
                message = f"optimizer_shard is {str(sharded).lower()}, but zero_stage is {parallel.zero_stage}"
                findings.append(Finding.error("conflicting-keys", key, message, "remove optimizer_shard"))
        return parallel, findings

    @classmethod
    def _spellings(cls) -> list[str]:
        return [*super()._spellings(), "optimizer_shard"]

    def _default(self, key: Key[Any]) -> object:
        return self.pipeline_stage if key.name == "micro_batch_num" else key.default

    def _conflicts(self) -> list[Finding]:
        if self.micro_batch_num >= self.pipeline_stage:
            return []
        message = f"{self.micro_batch_num} micro-batches cannot fill {self.pipeline_stage} pipeline stages"
        hint = f"set micro_batch_num to at least {self.pipeline_stage}"
        return [Finding.error("too-few-micro-batches", "parallel.micro_batch_num", message, hint)]
