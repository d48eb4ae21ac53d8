"""What a backend reports after rehearsing one rank of a job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from distcore.findings import Finding
from distcore.plan.resolved import Plan


@dataclass(frozen=True, kw_only=True)
class Rehearsal:
    """The result of ``Strategy.rehearse``. It is pickled, to pass it between processes."""

    #: The plan that the script trained with.
    plan: Plan
    #: The bytes on the device at its peak: parameters, gradients, optimizer, activations and communication.
    parts: Mapping[str, int]
    #: How many times the peak a device should have, since the allocator reserves more than it hands out.
    headroom: float
    #: The samples that the script passed to one step on this rank; None where it runs the passes itself.
    samples: int | None = None
    #: The dotted keys that would turn on recomputation; empty where it is on, or the model has no units.
    recompute_keys: Mapping[str, object] = field(default_factory=dict)
    #: Warnings about what the figure leaves out.
    findings: Sequence[Finding] = ()
    #: What the rehearsal of the next pipeline stage needs to know, such as the shapes that it will receive.
    for_next_stage: bytes = b""

    @property
    def peak_bytes(self) -> int:
        """The sum of ``parts``."""
        return sum(self.parts.values())
