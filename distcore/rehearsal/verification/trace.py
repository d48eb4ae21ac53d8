"""What one run of the script is asked to do, and what it reports. Both are pickled, to pass between processes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from distcore.findings import Finding


class StepKey(NamedTuple):
    """Names a step of a script that may have several Engines."""

    #: The Engines are counted from 0, as they are made.
    engine: int
    number: int

    def __str__(self) -> str:
        return f"step {self.number}" + (f" of Engine {self.engine + 1}" if self.engine else "")


@dataclass(frozen=True, kw_only=True)
class Request:
    """One run of the script."""

    command: Sequence[str]
    #: The folder that holds everything that the runs write.
    scratch: str
    #: The size of the job that is being verified.
    world_size: int
    #: The run ends once an Engine has taken this many steps.
    steps: int
    #: Runs with the same name here see each other's files.
    files: str = ""
    #: Whether one process runs the micro-batches of all of the job's ranks.
    is_one_process: bool = False
    #: The user's checkpoints that the run must not find, so that it starts from the beginning.
    hidden: Sequence[str] = ()
    #: Whether to end the run as soon as it turns out to resume from a checkpoint of the user's.
    ends_if_resumed: bool = False
    #: Whether each rank's generators start from a seed of its own, as they do where the script sets none.
    has_seed_per_rank: bool = False
    has_dropout: bool = True
    #: A folder in which the job's ranks store their micro-batches, and from which one process takes them.
    batches: str | None = None
    #: The relative size of the noise to put on the first weights.
    perturbation: float = 0.0
    #: The step after which every rank gets a stop signal.
    signal_after: StepKey | None = None
    #: The step after which the run ends, if ``steps`` has not ended it before.
    last_step: StepKey | None = None
    is_restart: bool = False


@dataclass(frozen=True)
class Samples:
    """A summary of some samples that adds up to the same, however they are divided among passes and ranks."""

    #: The sum of a checksum of each row of integers, and of each string.
    checksum: int = 0
    #: Fixed projections of the floating-point values, which may have been rounded differently.
    projections: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)
    squares: float = 0.0

    def __add__(self, other: Samples) -> Samples:
        projections = tuple(own + others for own, others in zip(self.projections, other.projections, strict=True))
        return Samples(self.checksum + other.checksum, projections, self.squares + other.squares)


@dataclass(frozen=True)
class Step:
    loss: float
    grad_norm: float
    #: The learning rate once the step is over; NaN where the backend knows none.
    rate: float
    #: Empty where the script runs the passes itself.
    samples: Samples


class Weight(NamedTuple):
    """A tensor of an Engine's state."""

    engine: int
    name: str

    def __str__(self) -> str:
        return self.name + (f" of Engine {self.engine + 1}" if self.engine else "")


#: Each tensor, folded to a short list of numbers.
Weights = dict[Weight, list[float]]


@dataclass
class Trace:
    """What happened in a run: on one rank or, once they are merged, on all."""

    backend: str | None = None
    precision: str = "fp32"
    data_rank: int = 0
    #: Whether the Engine has run every pass, with the random numbers of its micro-batch.
    is_reseeded: bool = True
    #: Where the steps' micro-batches came from, other than an indexed dataset that the Engine has divided.
    sources: set[Literal["stream", "script"]] = field(default_factory=set)
    steps: dict[StepKey, Step] = field(default_factory=dict)
    first_weights: Weights = field(default_factory=dict)
    last_weights: Weights = field(default_factory=dict)
    #: The weights that an optimizer could train. The rest are buffers.
    parameters: set[Weight] = field(default_factory=set)
    #: The paths that an Engine was saved to after a step.
    saved: list[str] = field(default_factory=list)
    #: The paths from which an Engine resumed before the first step.
    resumed: list[str] = field(default_factory=list)
    #: The file and line at which the run was ended; None if the script came to its own end.
    stopped_at: tuple[str, int] | None = None
    failures: list[Finding] = field(default_factory=list)
