"""What a backend gives to ``distcore rehearse`` and ``distcore verify``."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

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
    #: For ``parallel.context_parallel`` and ``parallel.expert_parallel``, the larger values that the model allows.
    possible_degrees: Mapping[str, Sequence[int]] = field(default_factory=dict)
    #: Warnings about what the figure leaves out.
    findings: Sequence[Finding] = ()
    #: The file and line at which the script was ended, once it had taken enough steps; None if it ran to its end.
    stopped_at: tuple[str, int] | None = None
    #: What the rehearsal of the next pipeline stage needs to know, such as the shapes that it will receive.
    for_next_stage: bytes = b""

    @property
    def peak_bytes(self) -> int:
        """The sum of ``parts``."""
        return sum(self.parts.values())


@dataclass(frozen=True)
class FileFunction:
    """A function that opens a file in native code, and so must be told where the file has been diverted to."""

    #: The module that has it.
    module: str
    #: Its name there, such as ``save`` or ``Writer.__init__``.
    name: str
    #: The parameter that takes the path.
    parameter: str
    #: What it does with the file. ``update`` keeps the content, and ``mode`` means that the next argument says.
    access: Literal["read", "write", "update", "mode"]
    #: The index of that parameter, counting ``self``.
    position: int = 0
    #: Whether some releases of the framework lack it. Any other function that is missing is an error.
    is_optional: bool = False


class Framework(ABC):
    """What ``rehearse`` and ``verify`` need to know about a framework. Making one does not import it."""

    #: The framework's top-level module.
    module: ClassVar[str]
    #: Further modules that most jobs import. ``verify`` imports them once for all of its runs.
    slow_modules: ClassVar[Sequence[str]] = ()
    #: Its functions that open files in native code.
    file_functions: ClassVar[Sequence[FileFunction]] = ()

    def caches(self) -> Mapping[str, str]:
        """The framework's folders of downloads and compiled code, which are not diverted, by their variables.

        Each value is the folder that is used when its variable is not set.
        """
        return {}

    def on_update(self, callback: Callable[[], None]) -> None:  # noqa: B027
        """Call back at each step of any optimizer, so that a script with no Engine is not left to run to its end."""

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seed the global generators. It is called right after the import, and must not start a device."""

    @abstractmethod
    def to_numpy(self, tensor: Any) -> Any:
        """A tensor's values as a NumPy array; in fp32 where NumPy lacks its type."""

    @abstractmethod
    def parameter_names(self, model: Any) -> Collection[str]:
        """The entries of ``engine.full_state()`` that an optimizer could train, as against the buffers."""

    @abstractmethod
    def perturb(self, model: Any, size: float) -> None:
        """In a job of one process, multiply each weight by ``1 + size * noise``, and draw on no global generator."""

    @abstractmethod
    def disable_dropout(self) -> None:
        """Make all dropout do nothing for the rest of this process. It is called right after the import."""
