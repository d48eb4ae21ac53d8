"""A job with every degree and size worked out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, cast

from distcore.config.batch import BatchConfig
from distcore.config.job import Config, Resources
from distcore.config.mappings import look_up
from distcore.config.parallel import ParallelConfig
from distcore.findings import Finding
from distcore.plan.layout import Layout

if TYPE_CHECKING:
    import typing_extensions

    # The default makes a bare `Plan` valid. Type checkers bundle typing_extensions, so it is no dependency.
    OptionsT = typing_extensions.TypeVar("OptionsT", covariant=True, default=Any)

    class ResolvedParallelConfig(ParallelConfig):
        """How type checkers see a ParallelConfig in which no degree is ``auto``."""

        data_parallel: int
        shard_size: int

else:
    OptionsT = TypeVar("OptionsT", covariant=True)
    ResolvedParallelConfig = ParallelConfig

WorldSource = Literal["launched", "resources", "degrees", "batch", "smallest"]


@dataclass(frozen=True, kw_only=True)
class Plan(Generic[OptionsT]):
    """A job with every ``auto`` worked out. A plugin can write ``Plan[MyOptions]`` to give ``options`` its type."""

    #: The job's description, with the keys that its preset implies.
    config: Config = field(repr=False)
    #: The backend's name, or None if the config names none.
    backend: str | None
    #: The preset that was named, or that the backend chose.
    strategy: str | None
    #: The number of workers.
    world_size: int
    #: What the world size was taken from: ``launched``, ``resources``, ``degrees``, ``batch`` or ``smallest``.
    world_source: WorldSource
    #: A ParallelConfig in which every degree is an ``int``, and none is ``auto``.
    parallel: ResolvedParallelConfig
    #: The batch sizes, with the missing term solved.
    batch: BatchConfig
    #: The nodes, the workers on each, and the kind of device.
    resources: Resources
    #: Which ranks work together, in the backend's own order.
    layout: Layout
    #: The validated ``Options`` of the backend and of every other section that is in use.
    sections: Mapping[str, Any] = field(default_factory=dict, hash=False)
    #: The findings that did not stop the job.
    warnings: tuple[Finding, ...] = ()

    @property
    def precision(self) -> str:
        """``fp32``, ``bf16`` or ``fp16``."""
        return self.config.precision

    @property
    def gradient_clipping(self) -> float | None:
        """The largest global gradient norm; None means no clipping."""
        return self.config.gradient_clipping

    @property
    def collective_timeout(self) -> float | None:
        """The seconds that a collective may wait for the other ranks; None means the backend's default."""
        return self.config.collective_timeout

    @property
    def env(self) -> Mapping[str, str]:
        """Variables for every process."""
        return self.config.env

    @property
    def options(self) -> OptionsT:
        """The backend's own section, as an instance of its ``Options``."""
        return cast(OptionsT, self.sections.get(self.backend or ""))

    @property
    def micro_batches_per_step(self) -> int:
        """The micro-batches of one data rank in a step: ``accumulation`` times ``micro_batch_num``."""
        return (self.batch.accumulation or 1) * self.parallel.micro_batch_num

    def is_set(self, key: str) -> bool:
        """Whether the config or its preset sets a key, rather than leaving it to the default.

        Args:
            key: A dotted key, such as ``batch.micro_size``.
        """
        return look_up(self.config.to_dict(), key) not in (None, "auto")
