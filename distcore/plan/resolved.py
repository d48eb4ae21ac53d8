"""A job with every degree and size worked out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from distcore.config.batch import BatchConfig
from distcore.config.job import Config, Resources, look_up
from distcore.config.parallel import ParallelConfig
from distcore.findings import Finding
from distcore.plan.layout import Layout

WorldSource = Literal["launched", "resources", "degrees", "batch", "smallest"]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a Config resolves to. Nothing in ``parallel`` is ``auto``, and ``batch`` is solved."""

    #: The description, with the keys that its preset implies.
    config: Config = field(repr=False)
    backend: str | None
    #: The preset that was named, or that the backend chose.
    strategy: str | None
    world_size: int
    world_source: WorldSource
    parallel: ParallelConfig
    batch: BatchConfig
    resources: Resources
    layout: Layout
    #: The validated ``Options`` of the backend and of every other section that is in use.
    sections: Mapping[str, Any] = field(default_factory=dict, hash=False)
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
    def options(self) -> Any:
        """The backend's own section, as an instance of its ``Options``."""
        return self.sections.get(self.backend or "")

    def is_set(self, key: str) -> bool:
        """Whether the config or its preset gives the dotted ``key``, as against leaving it to the default."""
        return look_up(self.config.to_dict(), key) not in (None, "auto")
